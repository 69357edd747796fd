"""What each of four ranks does for test_dtensor.py."""

import shutil
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import streamer
from streamer.errors import FormatError, OptionError
from tests.distributed.launch import play
from tests.rigs.tensors import assert_identical

TOKENS = torch.arange(12).view(2, 6)


class Net(nn.Module):
    """Sizes that divide unevenly, one too small to go round, a tie and a buffer."""

    def __init__(self, seed, inner=1004):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(301, 510)
        self.up = nn.Linear(510, inner)
        self.down = nn.Linear(inner, 510)
        self.gate = nn.Linear(510, 1)
        self.head = nn.Linear(510, 301, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(510))

    def forward(self, tokens):
        hidden = self.down(self.up(self.embed(tokens)).relu()) * self.scale
        return self.head(hidden) * self.gate(hidden)


def split(model, mesh):
    return parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def line():
    return init_device_mesh("cpu", (4,))


def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))


def on_meta(**options):
    with torch.device("meta"):
        return Net(0, **options)


def require_loaded(model, expected, forward=True):
    state = model.state_dict()
    assert any(isinstance(tensor, DTensor) for tensor in state.values())
    whole = {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in state.items()}
    assert_identical(whole, expected.state_dict())
    assert model.head.weight is model.embed.weight
    assert all(parameter.requires_grad for parameter in model.parameters())
    if forward:
        with torch.no_grad():
            torch.testing.assert_close(model(TOKENS), expected(TOKENS), rtol=1e-3, atol=1e-3)


def fsdp_in_place(folder, url):
    model = fully_shard(Net(0), mesh=line())
    address = model.up.weight.to_local().data_ptr()
    streamer.load_into(model, f"{url}/fsdp_in_place.safetensors")
    assert model.up.weight.to_local().data_ptr() == address
    require_loaded(model, Net(1))


def fsdp_from_meta(folder, url):
    model = fully_shard(on_meta(), mesh=line())
    streamer.load_into(model, folder / "1.safetensors", group=dist.group.WORLD)
    require_loaded(model, Net(1))


def fsdp_after_a_forward_pass(folder, url):
    model = fully_shard(on_meta(), mesh=line())
    for seed in (1, 2):
        streamer.load_into(model, folder / f"{seed}.safetensors")
        require_loaded(model, Net(seed))


def fsdp_from_a_daemon(folder, url):
    """The first load maps the daemon's memory, which the second must replace and not write."""
    model, client = fully_shard(on_meta(), mesh=line()), streamer.Client(sys.argv[3])
    for seed in (1, 2):
        streamer.load_into(model, folder / f"{seed}.safetensors", via=client)
        require_loaded(model, Net(seed))


def fsdp_with_a_new_dtype(folder, url):
    """The file ties what the module does not, so one is a copy. The last rank's shard is padded."""
    weight, path = torch.arange(1.0, 57).view(7, 8), folder / f"tied-{dist.get_rank()}.pt"
    torch.save({"0.weight": weight, "1.weight": weight}, path)
    layers = [fully_shard(nn.Linear(8, 7, bias=False), mesh=line()) for _ in range(2)]
    streamer.load_into(nn.Sequential(*layers), path, dtype=torch.bfloat16)
    got = {n: layer.weight.full_tensor() for n, layer in enumerate(layers)}
    assert_identical(got, dict.fromkeys(got, weight.bfloat16()))


def tensor_parallel(folder, url):
    model = split(Net(0), line())
    streamer.load_into(model, folder / "1.safetensors")
    require_loaded(model, Net(1))


def tensor_parallel_in_a_group(folder, url):
    model = split(on_meta(), line())
    source = f"{url}/tensor_parallel_in_a_group.safetensors"
    streamer.load_into(model, source, group=dist.group.WORLD)
    require_loaded(model, Net(1))


def two_dimensions(folder, url):
    mesh = grid()
    model = fully_shard(split(on_meta(), mesh["tensor"]), mesh=mesh["data"])
    streamer.load_into(model, f"{url}/two_dimensions.safetensors", group=dist.group.WORLD)
    require_loaded(model, Net(1))


def two_dimensions_unevenly(folder, url):
    """Each rank must end with what torch itself gives it of the same weights."""
    mesh = grid()
    model, expected = (
        fully_shard(split(Net(seed, inner=1006), mesh["tensor"]), mesh=mesh["data"])
        for seed in (0, 3)
    )
    streamer.load_into(model, folder / "uneven.safetensors")
    local = [{n: p.to_local() for n, p in it.named_parameters()} for it in (model, expected)]
    assert_identical(*local)


def replicated_and_sharded(folder, url):
    model = fully_shard(Net(0), mesh=grid())
    streamer.load_into(model, folder / "1.safetensors", group=dist.group.WORLD)
    require_loaded(model, Net(1))


def outside_the_mesh(folder, url):
    model = split(Net(0), DeviceMesh("cpu", [0, 1]))
    streamer.load_into(model, folder / "1.safetensors", group=dist.group.WORLD)
    if dist.get_rank() < 2:
        require_loaded(model, Net(1))


def what_does_not_fit_is_refused(folder, url):
    with pytest.raises(FormatError, match=r"up.weight is \[1006, 510\], not \[1004, 510\]"):
        streamer.load_into(split(Net(0), line()), folder / "uneven.safetensors")
    model = Net(0)
    model.scale = DTensor.from_local(model.scale, line(), [Partial()])
    with pytest.raises(OptionError, match="'scale' has the placements"):
        streamer.load_into(model, folder / "1.safetensors")
    with pytest.raises(OptionError, match="which is a DTensor"):
        streamer.load_into(
            split(Net(0), line()),
            folder / "1.safetensors",
            transform=lambda name, tensor: tensor.to_sparse() if name == "up.weight" else tensor,
        )


def a_rank_that_fails_before_its_load_tells_the_others(folder, url):
    model, group = nn.LazyLinear(1) if dist.get_rank() == 1 else Net(0), dist.group.WORLD
    with pytest.raises(OptionError, match="is lazy"):
        streamer.load_into(model, folder / "1.safetensors", group=group)
    streamer.load_into(model := Net(0), folder / "1.safetensors", group=group)
    assert_identical(model.state_dict(), Net(1).state_dict())


def without_prefix(name):
    return name.removeprefix("model.")


def saved_by_three_and_loaded_by_two_or_four(folder, url):
    """`async_save` of FSDP's model and its optimiser, as torchtitan does."""
    group, mesh = dist.new_group([0, 1, 2]), DeviceMesh("cpu", [0, 1, 2])
    if dist.get_rank() < 3:
        model = fully_shard(Net(1), mesh=mesh)
        moments = {name: {"exp_avg": it.detach() + 1} for name, it in model.named_parameters()}
        state = {"model": model.state_dict(), "optimizer": {"state": moments, "lr": 0.1}}
        dcp.async_save(state, checkpoint_id=folder / "three", process_group=group).result()
    dist.barrier()
    options = {"include": ["model.*"], "rename": without_prefix}
    for name, together in {"alone": None, "together": dist.group.WORLD}.items():
        if dist.get_rank() == 0:
            shutil.copytree(folder / "three", folder / name)
        dist.barrier()
        model = fully_shard(on_meta(), mesh=line())
        streamer.load_into(model, f"{url}/{name}/", group=together, **options)
        require_loaded(model, Net(1), forward=False)
    pair = DeviceMesh("cpu", [0, 1])
    if dist.get_rank() < 2:
        streamer.load_into(model := split(Net(0), pair), folder / "three", **options)
        require_loaded(model, Net(1), forward=False)


def saved_in_two_dimensions(folder, url):
    mesh, group = grid(), dist.group.WORLD
    state = fully_shard(split(Net(2), mesh["tensor"]), mesh=mesh["data"]).state_dict()
    dcp.save(state, checkpoint_id=folder / "grid")
    assert_identical(streamer.load(folder / "grid", group=group, verify=True), Net(2).state_dict())
    streamer.load_into(model := split(on_meta(), line()), folder / "grid", group=group)
    require_loaded(model, Net(2), forward=False)


COUNTED = [fsdp_in_place, tensor_parallel_in_a_group, two_dimensions]
SCENARIOS = [
    *COUNTED,
    fsdp_from_meta,
    fsdp_after_a_forward_pass,
    fsdp_from_a_daemon,
    fsdp_with_a_new_dtype,
    tensor_parallel,
    two_dimensions_unevenly,
    replicated_and_sharded,
    outside_the_mesh,
    saved_by_three_and_loaded_by_two_or_four,
    saved_in_two_dimensions,
    what_does_not_fit_is_refused,
    a_rank_that_fails_before_its_load_tells_the_others,
]

if __name__ == "__main__":
    play(SCENARIOS)
