"""`load_into`, against `load_state_dict` and on the modules that trip loaders up."""

import gc
import weakref
from itertools import product

import numpy as np
import pytest
import torch
from accelerate import cpu_offload, init_empty_weights
from torch import nn

import streamer
from streamer.errors import OptionError
from tests.rigs.late_device import LateDevice
from tests.rigs.processes import start_daemon
from tests.rigs.tensors import assert_identical, cast, write


class Net(nn.Module):
    def __init__(self, tied=False, width=96):
        super().__init__()
        self.embed = nn.Embedding(500, width)
        self.body = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width))
        self.head = nn.Linear(width, 500, bias=False)
        self.register_buffer("nothing", torch.empty(2, 0))
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)))


def on_meta(make=Net, **arguments):
    with torch.device("meta"):
        return make(**arguments)


def addresses(module):
    return {name: tensor.data_ptr() for name, tensor in module.state_dict().items()}


def snapshot(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def without(state, *names):
    return {name: tensor for name, tensor in state.items() if name not in names}


@pytest.fixture
def state():
    net = Net()
    net(torch.arange(8))  # Gives the batch norm's buffers values of their own.
    return snapshot(net)


@pytest.fixture
def file(state, tmp_path):
    return write(state, tmp_path / "net.safetensors")


def test_meta_adopts(state, file):
    net = on_meta()
    net.head.weight.requires_grad_(False).mark = "kept"
    assert streamer.load_into(net, file) == ([], [])
    assert_identical(net.state_dict(), state)
    assert type(net.embed.weight) is nn.Parameter and net.head.weight.mark == "kept"
    assert net.embed.weight.requires_grad and not net.head.weight.requires_grad
    net(torch.arange(8)).sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("inference", [False, True])
def test_existing_tensors_are_filled_in_place(state, file, dtype, inference):
    with torch.inference_mode(inference):
        net = Net().to(dtype)
    before, weight = addresses(net), net.embed.weight
    streamer.load_into(net, file)
    assert_identical(net.state_dict(), cast(state, dtype))
    assert addresses(net) == before and net.embed.weight is weight


def test_autograd_notices_the_write(file):
    net = Net()
    loss = net(torch.arange(8)).sum()
    streamer.load_into(net, file)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("make", [Net, on_meta])
def test_dtype_overrides_the_modules(state, file, make):
    net = make()
    streamer.load_into(net, file, dtype="float16")
    assert_identical(net.state_dict(), cast(state, torch.float16))


def under_accelerate(**arguments):
    with init_empty_weights():  # Gives each tied name a Parameter of its own.
        return Net(**arguments)


@pytest.mark.parametrize("make", [Net, on_meta, under_accelerate])
@pytest.mark.parametrize(
    "kept", [["embed.weight"], ["head.weight"], ["embed.weight", "head.weight"]]
)
def test_case_10_tied_weights_stay_tied(state, tmp_path, make, kept):
    weight = state["embed.weight"]
    stored = without(state, "embed.weight", "head.weight") | {n: weight.clone() for n in kept}
    net = make(tied=True)
    assert streamer.load_into(net, write(stored, tmp_path / "tied.safetensors")) == ([], [])
    assert net.head.weight is net.embed.weight
    assert_identical(net.state_dict(), state | {"head.weight": weight})


@pytest.mark.parametrize("transform", [None, lambda name, tensor: tensor])
def test_tied_names_with_different_values_are_refused(state, file, transform):
    net = on_meta(tied=True)
    with pytest.raises(
        streamer.FormatError, match=r"different values for 'embed.weight' and 'head"
    ):
        streamer.load_into(net, file, transform=transform)
    assert all(parameter.is_meta for parameter in net.parameters())
    streamer.load_into(net, file, exclude=["embed.*"], transform=transform)
    assert torch.equal(net.embed.weight, state["head.weight"])


def test_differences_are_reported_together_before_any_transfer(state, tmp_path, origin):
    stored = without(state, "body.0.bias") | {
        "stray": torch.ones(1),
        "head.weight": torch.ones(96, 500),
        "body.0.weight": torch.ones(96, 96).to(torch.float8_e4m3fn),
    }
    write(stored, tmp_path / "odd.safetensors")
    net = Net()
    before = snapshot(net)
    with pytest.raises(streamer.FormatError) as caught:
        streamer.load_into(net, f"{origin.url}/odd.safetensors")
    for part in (
        "odd.safetensors",
        "1 missing: 'body.0.bias'",
        "1 unexpected: 'stray'",
        "head.weight is [96, 500], not [500, 96]",
        "body.0.weight is float8_e4m3fn, not float32",
    ):
        assert part in str(caught.value)
    assert [answer.start for answer in origin.answers] == [0]
    with pytest.raises(streamer.FormatError, match="misshapen"):
        streamer.load_into(net, tmp_path / "odd.safetensors", strict=False)
    assert_identical(net.state_dict(), before)


def test_not_strict_returns_the_differences(state, tmp_path):
    stored = without(state, "body.0.bias") | {"stray": torch.ones(1)}
    file, net = write(stored, tmp_path / "odd.safetensors"), Net()
    bias = net.body[0].bias.clone()
    report = streamer.load_into(net, file, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["body.0.bias"], ["stray"])
    assert_identical(net.state_dict(), state | {"body.0.bias": bias})
    with pytest.raises(streamer.FormatError, match=r"'body.0.bias', which would be left on meta"):
        streamer.load_into(on_meta(), file, strict=False)


def test_what_no_checkpoint_holds_must_not_be_on_meta(file):
    net = on_meta()
    net.register_buffer("angles", torch.ones(4, device="meta"), persistent=False)
    net.body.mask = torch.ones(4, device="meta")
    with pytest.raises(OptionError, match=r"'angles', 'body.mask' .* meta.*init_empty_weights"):
        streamer.load_into(net, file)
    net.angles = net.body.mask = torch.ones(4)
    streamer.load_into(net, file, dtype="bfloat16")
    assert net.angles.dtype is torch.float32


def test_loading_where_new_parameters_go_to_meta_is_an_error(file):
    with init_empty_weights(), pytest.raises(OptionError, match="still on meta"):
        streamer.load_into(Net(), file)


def test_rename(state, tmp_path):
    stored = {f"old.{name}": tensor for name, tensor in state.items()} | {"step": torch.ones(1)}
    file = write(stored, tmp_path / "old.safetensors")
    table = {f"old.{name}": name for name in state} | {"step": None}
    for rename in (table, table.get):
        net, seen = on_meta(), {}
        streamer.load_into(net, file, rename=rename, transform=seen.setdefault)
        assert_identical(net.state_dict(), state)
        assert seen.keys() == state.keys()
    with pytest.raises(OptionError, match=r"both .* into 'head.weight'"):
        streamer.load_into(net, file, rename=table | {"step": "head.weight"})


def test_device_map_takes_the_longest_match(state, file):
    first, second = LateDevice("late:0"), LateDevice("late:1")
    net = on_meta()
    streamer.load_into(net, file, device_map={"": "cpu", "body": first, "body.0.weight": second})
    assert_identical(net.state_dict(), state)
    assert second.allocated == state["body.0.weight"].nbytes
    assert 5 * 96 * 4 < first.allocated < second.allocated
    assert first.faults == second.faults == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device_map": {"bod": "cpu"}}, "names 'bod'"),
        ({"device_map": "auto"}, "infer_auto_device_map"),
        ({"device_map": {"body": "disk"}}, "not 'disk'"),
        ({"device_map": {"embed": "cpu", "head": LateDevice()}}, "parts the tied weights"),
        ({"rename": ["a"]}, "a dict or a function"),
        ({"rename": len}, "give a name or None"),
    ],
)
def test_bad_arguments(file, arguments, message):
    with pytest.raises(OptionError, match=message):
        streamer.load_into(on_meta(tied=True), file, **arguments)


def test_strided_parameters_and_their_neighbours(state, file):
    net, flat = Net(), torch.zeros(96, 3)
    net.head.weight = nn.Parameter(torch.zeros(96, 500).t())
    net.body[0].bias = nn.Parameter(flat[:, 1])
    before = addresses(net)
    streamer.load_into(net, file)
    assert_identical(net.state_dict(), state)
    assert addresses(net) == before and not flat[:, ::2].any()


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_memory_that_cannot_be_written_is_replaced(state, file, tmp_path):
    (tmp_path / "zeros").write_bytes(bytes(96 * 4))
    net = Net()
    read_only = np.memmap(tmp_path / "zeros", np.float32, "r")
    net.body[0].bias = nn.Parameter(torch.from_numpy(read_only))
    net.body[1].running_mean = torch.zeros(1).expand(96)
    net.head.weight.untyped_storage().resize_(0)
    streamer.load_into(net, file)
    assert_identical(net.state_dict(), state)
    assert not read_only.any()


def test_integers_widen_but_never_narrow(tmp_path):
    module = nn.Module()
    module.register_buffer("ids", torch.zeros(3, dtype=torch.int32))
    ids = torch.tensor([-1, 2, 3])
    streamer.load_into(module, write({"ids": ids.short()}, tmp_path / "a.safetensors"))
    assert_identical(module.state_dict(), {"ids": ids.int()})
    with pytest.raises(streamer.FormatError, match="ids is int64, not int32"):
        streamer.load_into(module, write({"ids": ids}, tmp_path / "b.safetensors"))


class Counter(nn.Module):
    count = 0

    def get_extra_state(self):
        return torch.tensor(self.count, dtype=torch.float64)

    def set_extra_state(self, state):
        self.count = state.item()


@pytest.mark.parametrize("shared", [False, True])
def test_extra_state_keeps_its_bits(tmp_path, client, shared):
    saved, loaded = (nn.Sequential(Counter(), nn.Linear(2, 2)) for _ in range(2))
    saved[0].count = 1234.5678
    file = write(saved.state_dict(), tmp_path / "extra.safetensors")
    streamer.load_into(loaded, file, dtype="bfloat16", via=client if shared else None)
    assert loaded[0].count == 1234.5678
    assert_identical(loaded[1].state_dict(), cast(saved[1].state_dict(), torch.bfloat16))


def test_state_dict_hooks(state, file):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    net = on_meta()
    net.body = checkpoint_wrapper(net.body)  # Its paths and its keys differ.
    streamer.load_into(net, file)
    assert_identical(net.state_dict(), state)
    net.register_state_dict_post_hook(lambda _, state, *__: state.update(total=torch.ones(1)))
    with pytest.raises(OptionError, match="computes 'total'"):
        streamer.load_into(net, file)


def test_recurrent_modules_run_on_what_they_adopt(tmp_path):
    saved, loaded = nn.LSTM(8, 8), on_meta(nn.LSTM, input_size=8, hidden_size=8)
    streamer.load_into(loaded, write(snapshot(saved), tmp_path / "lstm.safetensors"))
    inputs = torch.randn(3, 8)
    assert torch.equal(loaded(inputs)[0], saved(inputs)[0])


def test_a_transform_fills_in_place_what_it_leaves_plain(state, file):
    net = Net()
    before = addresses(net)
    streamer.load_into(net, file, transform=lambda name, tensor: tensor * 2)
    assert_identical(net.state_dict(), {name: tensor * 2 for name, tensor in state.items()})
    assert addresses(net) == before
    with pytest.raises(OptionError, match=r"transform returned .* return the module's"):
        streamer.load_into(net, file, transform=lambda name, tensor: tensor.flatten())


def test_a_transform_must_convert_what_cannot_be_cast(tmp_path):
    weight = torch.randn(4, 4).to(torch.float8_e4m3fn)
    file, linear = write({"weight": weight}, tmp_path / "a.safetensors"), nn.Linear(4, 4, False)
    with pytest.raises(OptionError, match="returned float8_e4m3fn"):
        streamer.load_into(linear, file, transform=lambda name, tensor: tensor)
    streamer.load_into(linear, file, transform=lambda name, tensor: tensor.float() * 3)
    assert torch.equal(linear.weight, weight.float() * 3)


def test_a_failed_load_leaves_meta_as_it_was_and_keeps_nothing(file):
    net, arrived = on_meta(), []

    def fail_late(name, tensor):
        if len(arrived) == 5:
            raise ZeroDivisionError
        arrived.append(weakref.ref(tensor))
        return tensor

    with pytest.raises(ZeroDivisionError) as caught:
        streamer.load_into(net, file, transform=fail_late)
    gc.collect()
    assert caught.value and not any(tensor() is not None for tensor in arrived)
    assert all(tensor.is_meta for tensor in net.state_dict().values())


def test_a_torch_file_with_ties_and_views(state, tmp_path):
    state["head.weight"] = state["embed.weight"]
    state["body.0.weight"] = state["body.0.weight"].t()
    torch.save(state, tmp_path / "net.pt")
    for make, tied, dtype in product((Net, on_meta), (False, True), (torch.float32, torch.half)):
        net = make(tied=tied)
        streamer.load_into(net, tmp_path / "net.pt", dtype=dtype)
        assert_identical(net.state_dict(), cast(state, dtype))
        assert (net.head.weight.data_ptr() == net.embed.weight.data_ptr()) == tied


@pytest.mark.parametrize("make", [Net, on_meta])
@pytest.mark.parametrize("mmap", [False, True])
def test_a_transform_may_work_in_place_on_what_the_file_ties(state, tmp_path, make, mmap):
    state["head.weight"] = state["embed.weight"]
    torch.save(state, tmp_path / "net.pt")
    net = make()
    streamer.load_into(net, tmp_path / "net.pt", transform=lambda _, t: t.mul_(2), mmap=mmap)
    assert_identical(net.state_dict(), {name: tensor * 2 for name, tensor in state.items()})


@pytest.mark.parametrize("make", [Net, on_meta])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_transform_that_uses_a_parameter_leaves_no_graph(state, file, make, mode):
    net, two = make(), nn.Parameter(torch.tensor(2.0))
    with mode():
        streamer.load_into(net, file, transform=lambda _, t: (t * two).to(t.dtype))
    assert_identical(net.state_dict(), {name: tensor * 2 for name, tensor in state.items()})
    assert not any(buffer.requires_grad for buffer in net.buffers())
    net(torch.arange(8)).sum().backward()
    assert two.grad is None and net.embed.weight.grad is not None


def test_an_include_that_matches_nothing_is_an_error_even_if_not_strict(file):
    with pytest.raises(OptionError, match="matches no tensor"):
        streamer.load_into(Net(), file, include=[], strict=False)


def mapping_of(tensor):
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, stop = (int(end, 16) for end in line.split()[0].split("-"))
            if start <= tensor.data_ptr() < stop:
                return line


def test_mmap_adopts_the_page_cache(state, file):
    net = on_meta()
    streamer.load_into(net, file, mmap=True)
    assert_identical(net.state_dict(), state)
    assert file.name in mapping_of(net.embed.weight)


def test_via_adopts_the_daemons_memory_and_never_writes_to_it(state, file, client, tmp_path):
    net, filled = on_meta(), Net()
    streamer.load_into(net, file, via=client)
    assert all("memfd:" in mapping_of(parameter) for parameter in net.parameters())
    before = addresses(filled)
    streamer.load_into(filled, file, via=client)
    assert addresses(filled) == before
    assert_identical(filled.state_dict(), state)

    attached, newer = net.state_dict(), snapshot(Net())
    streamer.load_into(net, write(newer, tmp_path / "newer.safetensors"), via=client)
    assert_identical(net.state_dict(), newer)
    assert all("memfd:" in mapping_of(parameter) for parameter in net.parameters())
    assert_identical(attached, state)


def test_a_model_that_the_daemon_keeps_in_a_file_is_not_written_to_either(state, file, tmp_path):
    net = on_meta()
    with start_daemon(tmp_path, "--state-dir", tmp_path / "state") as daemon:
        streamer.load_into(net, file, via=streamer.Client(daemon.url))
    attached, newer = net.state_dict(), snapshot(Net())
    assert str(tmp_path / "state") in mapping_of(net.embed.weight)
    streamer.load_into(net, write(newer, tmp_path / "newer.safetensors"))
    assert_identical(net.state_dict(), newer)
    assert_identical(attached, state)


def test_an_offloaded_module_is_refused(tmp_path):
    model = cpu_offload(Net(), execution_device="cpu")
    with pytest.raises(OptionError, match="accelerate offloads"):
        streamer.load_into(model, write(Net().state_dict(), tmp_path / "m.safetensors"))


@pytest.mark.parametrize("second", [lambda w: w[:4].t(), lambda w: w[2:]])
def test_views_that_overlap_in_the_file_are_apart_in_the_module(tmp_path, second):
    def pair():
        return nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))

    model, whole, fresh = on_meta(pair), torch.randn(6, 4), pair().state_dict()
    torch.save(views := {"0.weight": whole[:4], "1.weight": second(whole)}, tmp_path / "m.pt")
    streamer.load_into(model, tmp_path / "m.pt")
    assert_identical(model.state_dict(), views)
    streamer.load_into(model, write(fresh, tmp_path / "m.safetensors"))
    assert_identical(model.state_dict(), fresh)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module(tmp_path):
    model, expected = torch.jit.script(nn.Linear(4, 3)), nn.Linear(4, 3).state_dict()
    streamer.load_into(model, write(expected, tmp_path / "m.safetensors"))
    assert_identical(model.state_dict(), expected)
