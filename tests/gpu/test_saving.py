import pytest
import torch

import streamer
from tests.rigs.tensors import assert_identical, random_tensor


def on_card():
    base = random_tensor((3000, 2049), torch.float32).cuda()
    waves = torch.randn(300, 500, dtype=torch.complex64, device="cuda")
    return {
        "base": base,
        "tied": base,
        "transposed": base.t(),
        "stepped": base[1::3, 5::2],
        "float8": random_tensor((33, 70), torch.float8_e4m3fn).cuda().t(),
        "conjugate": waves.conj(),
        "parameter": torch.nn.Parameter(torch.ones(5, device="cuda")),
        "empty": torch.empty(0, 3, device="cuda"),
        "host": torch.arange(7),
    }


@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".tensors"])
def test_saving_from_a_card(tmp_path, suffix):
    tensors = on_card()
    streamer.save(tensors, tmp_path / f"m{suffix}")
    expected = {name: tensor.resolve_conj() for name, tensor in tensors.items()}
    assert_identical(streamer.load(tmp_path / f"m{suffix}", verify=True), expected)


def test_saving_waits_for_work_on_another_stream(tmp_path):
    tensor = torch.zeros(1 << 20, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        tensor.fill_(1)
    streamer.save({"a": tensor}, tmp_path / "m.pt")
    assert torch.load(tmp_path / "m.pt")["a"].all()


def test_a_strided_tensor_is_not_copied_whole_on_the_card(tmp_path):
    tensor = torch.ones(8192, 8192, device="cuda").t()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    streamer.save({"a": tensor}, tmp_path / "m.safetensors")
    assert torch.cuda.max_memory_allocated() - before < tensor.nbytes // 4
