"""`from_pretrained` builds a model from one version and with all its scales, or says why not."""

import itertools
import runpy
import shutil
import sys

import pytest
import torch
import transformers

import streamer
from streamer import TensorInfo
from streamer.errors import FormatError, IntegrityError
from streamer.integrations.transformers.scales import unscaled_weights
from tests.integrations.reference import edit_config, edit_weights, load_reference, save_tiny
from tests.rigs.processes import ROOT, start_daemon
from tests.rigs.tensors import assert_identical, write

DOWN = "model.layers.1.mlp.down_proj.weight"
EXPERT = "model.layers.0.block_sparse_moe.experts.{}.w2.weight"
REPO = "hf://org/repo"


def in_fp8(folder):
    changes = {}
    for name, weight in streamer.load(folder, include=["*_proj.weight", "*.w?.weight"]).items():
        changes[name] = (weight * 64).to(torch.float8_e4m3fn)
        changes[f"{name}_scale_inv"] = torch.rand([size // 32 for size in weight.shape]) / 32
    edit_weights(folder, changes)
    fp8 = {"quant_method": "fp8", "weight_block_size": [32, 32], "dequantize": True}
    edit_config(folder, quantization_config=fp8)
    return folder


@pytest.mark.parametrize(
    ("family", "weights"),
    [("Llama", [DOWN]), ("Mixtral", [EXPERT.format(1)]), ("Mixtral", [*map(EXPERT.format, "01")])],
)
def test_a_missing_scale_is_refused(tmp_path, family, weights):
    folder = in_fp8(save_tiny(tmp_path, family, num_local_experts=2))
    model = streamer.from_pretrained(folder)
    assert_identical(model.state_dict(), load_reference(folder).state_dict())
    edit_weights(folder, {f"{name}_scale_inv": None for name in weights})
    with pytest.raises(FormatError, match=f"no scale for '{weights[0]}'"):
        streamer.from_pretrained(folder, strict=False)


def test_a_scale_under_another_name_is_refused(tmp_path):
    folder = in_fp8(save_tiny(tmp_path))
    edit_weights(folder, {f"{DOWN}_scale_inv": None, f"{DOWN}_scale": torch.ones(2, 3)})
    with pytest.raises(FormatError, match=f"does not apply: '{DOWN}_scale'"):
        streamer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("weight", "dtype", "scale"),
    [
        ("fc.weight", torch.int8, "fc.SCB"),
        ("fc.weight", torch.uint8, "fc.weight.absmax"),
        ("fc.qweight", torch.int32, "fc.scales"),
        ("fc.weight_packed", torch.int32, "fc.weight_scale"),
        ("fc.shard_0.weight", torch.float8_e4m3fn, "fc.weight_scale"),
        ("fc.down_proj_blocks", torch.uint8, "fc.down_proj_scales"),
        ("fc.down_proj", torch.float8_e4m3fn, "fc.down_proj_scale_inv"),
    ],
)
def test_the_scales_of_each_kind_of_quantiser(weight, dtype, scale):
    def unscaled(*others):
        dtypes = {weight: dtype} | dict.fromkeys(others, torch.float32)
        infos = [TensorInfo(name=n, dtype=it, shape=(2, 2), bytes=0) for n, it in dtypes.items()]
        return unscaled_weights({info.name: info for info in infos})

    assert unscaled(scale) == []
    assert unscaled("fc.input_scale", "fc.qzeros", f"other.{scale}") == [weight]


def test_optional_excuses_only_what_it_names(tmp_path):
    edit_weights(save_tiny(tmp_path), {"model.norm.weight": None})
    assert not streamer.from_pretrained(tmp_path, optional=["*.norm.*"]).model.norm.weight.is_meta
    edit_weights(tmp_path, {DOWN: None})
    with pytest.raises(FormatError, match=f"1 missing: '{DOWN}'.*optional="):
        streamer.from_pretrained(tmp_path, optional=["*.norm.*"])


def test_a_lora_that_does_not_say_what_its_base_is(tmp_path, origin):
    lora = {f"base_model.model.{DOWN}".replace("weight", "lora_A.weight"): torch.ones(2, 96)}
    folder = write(lora, tmp_path / "lora" / "adapter_model.safetensors").parent
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    for source in (folder, f"{origin.url}/lora"):
        with pytest.raises(streamer.OptionError, match=r"base model None.*base="):
            streamer.from_pretrained(source)
    (folder / "adapter_config.json").unlink()
    shutil.copy(save_tiny(tmp_path / "base") / "config.json", folder)
    with pytest.raises(FormatError, match=r"PEFT.*adapter_config.json"):
        streamer.from_pretrained(folder, strict=False)


def test_the_example_takes_the_buffers_that_gpt2_once_stored(tmp_path, monkeypatch):
    config = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=1, vocab_size=50257)
    (saved := transformers.GPT2LMHeadModel(config)).save_pretrained(tmp_path)
    edit_weights(tmp_path, {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4)})
    characters = {it: n for n, it in enumerate(sorted(set("TheĠcapitalĠofĠFranceĠis")))}
    transformers.GPT2Tokenizer(vocab=characters, merges=[]).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", [script := str(ROOT / "examples/load_into.py"), str(tmp_path)])
    assert_identical(runpy.run_path(script)["model"].state_dict(), saved.state_dict())


def save_version(folder, number):
    """Its config and its weights each tell which version they are of."""
    save_tiny(folder, rms_norm_eps=float(number), num_hidden_layers=1)
    edit_weights(folder, {"model.norm.weight": torch.full((64,), float(number))})


def version_of(model):
    assert model.config.rms_norm_eps == model.model.norm.weight[0]
    return model.config.rms_norm_eps


@pytest.fixture
def commits(hub):
    for number in (1, 2):
        save_version(hub.commit(str(number)), number)
    hub.refs["main"] = hub.refs["1"]
    return hub


def test_a_branch_that_moves_at_every_request(commits):
    turns = itertools.cycle([commits.refs["2"], commits.refs["1"]])
    commits.api.meddle = lambda a: "/revision/" in a.path and commits.refs.update(main=next(turns))
    assert [version_of(streamer.from_pretrained(REPO)) for _ in range(2)] == [1, 2]


def test_a_branch_that_moves_under_a_daemon_or_a_cache(commits, tmp_path):
    commits.api.meddle = lambda answer: commits.refs.update(main=commits.refs["2"])
    config = streamer.Config(cache_dir=tmp_path / "cache")
    assert version_of(streamer.from_pretrained(REPO, config=config)) == 2
    commits.refs["main"] = commits.refs["1"]
    with start_daemon(tmp_path) as daemon:
        client = streamer.Client(daemon.url)
        assert version_of(streamer.from_pretrained(REPO, via=client)) == 2
        assert [it.id for it in client.models()] == [client.load(REPO, device="cpu").id]


@pytest.mark.parametrize("versions", ["2", "212"])
def test_a_folder_that_is_replaced_before_its_weights_are_opened(
    origin, tmp_path, monkeypatch, versions
):
    for number in (1, 2):
        save_version(tmp_path / str(number), number)
    (link := tmp_path / "model").symlink_to("1")
    waiting, real_open = list(versions), streamer.open

    def open_after_a_change(**options):
        if waiting:
            link.unlink()
            link.symlink_to(waiting.pop(0))
        return real_open(**options)

    monkeypatch.setattr(streamer, "open", open_after_a_change)
    if len(versions) == 1:
        assert version_of(streamer.from_pretrained(f"{origin.url}/model")) == 2
    else:
        with pytest.raises(IntegrityError, match="changed as it was being loaded"):
            streamer.from_pretrained(f"{origin.url}/model")


@pytest.mark.parametrize("moves_before", ["open", "model_folder"])
def test_a_name_that_moves_during_the_load(client, tmp_path, monkeypatch, moves_before):
    for number in (1, 2):
        save_version(tmp_path / str(number), number)
        client.load(tmp_path / str(number), name=f"v{number}", device="cpu")
    client.alias("prod", "v1")
    real = getattr(streamer, moves_before)

    def after_a_move(*given, **named):
        client.alias("prod", "v2")
        return real(*given, **named)

    monkeypatch.setattr(streamer, moves_before, after_a_move)
    model = streamer.from_pretrained("streamer://prod", via=client)
    assert version_of(model) == (2 if moves_before == "open" else 1)


@pytest.mark.parametrize("is_remote", [False, True])
def test_each_version_of_a_channel_has_its_own_config(tmp_path, origin, is_remote):
    numbers = []
    for number in (1, 2):
        save_version(tmp_path / "saved", number)
        tensors = streamer.load(tmp_path / "saved")
        with streamer.Publisher(tmp_path / "channel", files=tmp_path / "saved") as publisher:
            numbers.append(publisher.publish(tensors))
    channel = f"{origin.url}/channel" if is_remote else tmp_path / "channel"
    assert version_of(streamer.from_pretrained(channel)) == 2
    assert [version_of(streamer.from_pretrained(channel, version=n)) for n in numbers] == [1, 2]
