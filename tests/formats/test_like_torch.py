"""Generated checkpoints, against `torch.load(weights_only=True)`, and look-alikes."""

import collections
import random
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch._weights_only_unpickler import _get_allowed_globals

import streamer
from streamer.errors import FormatError, StreamerWarning
from streamer.units import MiB
from tests.formats.writers import Call, legacy, pickled, with_pickle
from tests.rigs.cgroups import memory_limit
from tests.rigs.tensors import assert_identical, random_tensor

pytestmark = pytest.mark.filterwarnings(
    "ignore:TypedStorage is dep", "ignore:.*(Sparse|quantize|nested tensors)"
)
ONE = torch.ones(1)


def layout(tensor):
    return tensor.storage(), tensor.storage_offset(), tensor.size(), tensor.stride()


def noted(tensor):
    tensor.note = "an attribute"
    return tensor


def from_xla(tensor):
    rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
    return Call(rebuild, tensor, tensor.dtype, "cpu", False)


READABLE = [
    lambda t: t,
    noted,
    from_xla,
    lambda t: t.storage(),
    lambda t: nn.Parameter(t, False),
    lambda t: noted(nn.Parameter(t, False)),
    lambda t: Call(nn.Parameter, t, False),
    lambda t: Call(nn.Parameter, t, False, state=(False, False, collections.OrderedDict())),
    lambda t: Call(nn.Parameter, state=(t.float(), None, None, False, False)),
    lambda t: Call(nn.Parameter, torch.zeros(2), False, state=(t, None, None, False, False)),
    lambda t: Call(nn.Parameter, None, False, state=layout(t.float())),
    lambda t: Call(torch.Tensor, state=layout(t.float())),
    lambda t: Call(torch.DoubleTensor, state=layout(t.double())),
    lambda t: Call(torch.Tensor, state=(t.float().storage(),)),
    lambda t: Call(torch.Tensor, t.float().storage()),
    lambda t: Call(torch.LongTensor),
    lambda t: Call(torch._utils._rebuild_tensor, *layout(t)[:3], list(t.stride())),
]
UNREADABLE = [
    lambda: torch.eye(2).to_sparse(),
    lambda: torch.eye(2).to_sparse_csr(),
    lambda: nn.Parameter(torch.eye(2).to_sparse()),
    lambda: torch.quantize_per_tensor(ONE, 0.1, 0, torch.qint8),
    lambda: torch.quantize_per_channel(ONE, ONE, torch.zeros(1).long(), 0, torch.quint8),
    lambda: noted(torch.ones(2, device="meta")),
    lambda: torch._neg_view(torch.arange(3)),
    lambda: Call(torch.FloatTensor, [1.0, 2.0]),
]
PLAIN = [None, 2**70, "text", b"\xff", bytearray(b"x"), {1}, 1j, torch.Size([2]), torch.qint8]
PLAIN += [torch.device("cpu"), torch.per_tensor_affine, torch.sparse_coo]


def generate(rng, name, unreadable, depth=0):
    """A value for `torch.save`. Adds the names of what cannot be read to `unreadable`."""
    draw = rng.random() if depth else 0
    if draw < 0.3 and depth < 3:
        kind = rng.choice([dict, collections.OrderedDict, collections.Counter, list, tuple])
        paths = {n: f"{name}.{n}".removeprefix(".") for n in range(rng.randint(1, 6))}
        children = {n: generate(rng, path, unreadable, depth + 1) for n, path in paths.items()}
        return kind(children.values() if kind in (list, tuple) else children)
    if draw < 0.4:
        return rng.choice(PLAIN)
    if draw < 0.5:
        unreadable.append(name)
        return rng.choice(UNREADABLE)()
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.int16, torch.bool])
    tensor = random_tensor((rng.randint(2, 4), 3), dtype, rng.randrange(99))
    return rng.choice(READABLE)(rng.choice([tensor, tensor.T, tensor[1:], tensor[1, 1]]))


def flattened(value, name=""):
    if torch.is_storage(value):
        value = torch.empty(0, dtype=value.dtype).set_(value)
    if torch.is_tensor(value):
        yield name, value
    elif isinstance(value, dict | list | tuple):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flattened(child, f"{name}.{key}".removeprefix("."))


@pytest.mark.parametrize("write", [pickled, legacy])
def test_generated_checkpoints(write, path):
    refusals = 0
    for seed in range(60):
        write(generate(random.Random(seed), "", unreadable := []), path)
        expected = dict(flattened(torch.load(path, weights_only=True)))
        for name in unreadable:
            del expected[name]
        assert_identical(streamer.load(path, exclude=unreadable), expected)
        if unreadable:
            refusals += 1
            with pytest.raises(FormatError, match=f"'{unreadable[0]}' is not a dense.*exclude="):
                streamer.load(path, exclude=unreadable[1:])
    assert refusals > 10


def test_nothing_on_torchs_list_is_called_foreign(path):
    for name in _get_allowed_globals():
        module, _, attribute = name.rpartition(".")
        assert streamer.load(with_pickle(f"c{module}\n{attribute}\n.".encode(), path)) == {}


def with_attribute(owner, value):
    owner.hidden = value
    return owner


@pytest.mark.parametrize(
    "hide",
    [
        lambda value: {value},
        lambda value: {value: 0},
        lambda value: with_attribute(collections.OrderedDict(), value),
        lambda value: with_attribute(torch.ones(1), value),
        lambda value: with_attribute(nn.Parameter(torch.ones(1)), value),
    ],
)
@pytest.mark.parametrize(
    "make", [ONE.clone, lambda: ONE.clone().storage(), lambda: ONE.to("meta"), lambda: ONE[:]]
)
def test_what_has_no_name_is_counted(hide, make, path):
    with pytest.warns(StreamerWarning, match="has 1 tensors in .* left out"):
        assert "w" in streamer.load(pickled({"w": ONE, "other": hide(make())}, path))


def test_an_open_checkpoint_refuses_only_a_read_of_what_it_cannot_read(path):
    nested = torch.nested.nested_tensor([ONE, torch.ones(2)])
    with streamer.open(pickled({"w": ONE, "odd": nested, "a": {"b": ONE}, "a.b": ONE}, path)) as it:
        with pytest.raises(FormatError, match=r"'odd' .* nested"):
            it.read(["w", streamer.Read("odd")])
        with pytest.raises(FormatError, match=r"'odd', 'a\.b' by passing exclude="):
            list(it.info.tensors)
        assert it.read(iter(["w"])) == [ONE]


def test_one_ranks_dtensors(path):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        shard = DTensor.from_local(torch.ones(2), DeviceMesh("cpu", [0]), [Shard(0)])
        pickled({"w": ONE, "shard": shard}, path)
    finally:
        torch.distributed.destroy_process_group()
    with pytest.raises(FormatError, match=r"'shard' .* one rank's shard .*full_state_dict=True"):
        streamer.load(path)
    assert_identical(streamer.load(path, exclude=["shard"], verify=True), {"w": ONE})


def test_torchaos_subclasses(path):
    from torchao.quantization import Int8Tensor, PerRow

    pickled({"w": ONE, "q": Int8Tensor.from_hp(torch.ones(2, 2), PerRow())}, path)
    with pytest.raises(FormatError, match=r"'q' .* torchao quantised .*Int8Tensor.*transform="):
        streamer.load(path)
    assert_identical(streamer.load(path, exclude=["q"]), {"w": ONE})


@pytest.mark.parametrize("write", [pickled, legacy])
def test_tensorizers_torch_compat(write, path):
    from tensorizer.torch_compat import tensorizer_saving

    with tensorizer_saving():
        write({"w": ONE}, path)
    with pytest.raises(FormatError, match=r"torch_compat.*\.tensors file.*tensorizer_loading"):
        streamer.load(path)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
@pytest.mark.parametrize(
    ("names", "what"),
    [
        (["metadata.json", "config.json", "model.weights.h5"], "Keras model"),
        (["m/", "m/config.json", "m/model.safetensors"], "model's folder, with 'm/model.safet"),
        (["data", "policy.pth"], "model's folder, with 'policy.pth'; unpack"),
        (["data.pkl", "data/0"], "unpacked and zipped again"),
        (["m/archive_format", "m/data/weights/model.pt"], "torch.export"),
        (["m/.data/extern_modules", "m/model/model.pkl"], "torch.package"),
        (["cat.png"], "zip archive of 'cat.png'"),
    ],
)
def test_other_zips_are_named(names, what, method, path):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name in names:
            archive.writestr(name, b"")
    with pytest.raises(FormatError, match=what) as caught:
        streamer.load(path)
    assert "not a valid" not in str(caught.value)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_is_named(save, tmp_path):
    save(tmp_path / "m.npz", w=np.ones(2))
    with pytest.raises(FormatError, match=r"NumPy archive.*numpy\.load"):
        streamer.load(tmp_path / "m.npz")


IN_LITTLE_MEMORY = """
import sys, streamer
from streamer.errors import BudgetError
from streamer.runtime.capacity import available_memory
calls = streamer.load, streamer.inspect
ballast = b"x" * (available_memory() - (120 << 20))
for call, path in zip(calls * 2, sys.argv[1:], strict=True):
    try:
        call(path)
    except BudgetError:
        print("refused")
"""


def test_a_small_pickle_that_needs_much_memory_is_refused_and_not_killed(tmp_path):
    """With 120 MiB free. The first two files grow by their names, and the third by its opcodes."""
    files = [write([ONE] * 600_000, tmp_path / str(n)) for n, write in enumerate([pickled, legacy])]
    files.append(with_pickle(b"\x80\2" + b"}" * 3_000_000 + b".", tmp_path / "dicts"))
    files.append(pickled([ONE] * 150_000, tmp_path / "fits until it is described"))
    with memory_limit(600 * MiB) as group:
        done = group.python(IN_LITTLE_MEMORY, *files)
    assert done.stdout.split() == ["refused"] * 4, done.stderr
