"""Distributed checkpoints from torch's own planner and writers, with every rank in this process."""

import math
import pickle
from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.rigs.tensors import random_tensor

MESHES = [(1,), (2,), (3,), (4,), (5,), (2, 2), (3, 2), (2, 3)]
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool]


class Cut:
    """A tensor to save as a DTensor. For each dimension of the mesh: the one it cuts, or `None`."""

    def __init__(self, whole, *dims, strided=False):
        self.whole, self.strided = whole, strided
        self.placements = [Replicate() if dim is None else Shard(dim) for dim in dims]

    def on(self, mesh):
        whole, placements = self.whole, self.placements
        shape, corner = compute_local_shape_and_global_offset(whole.shape, mesh, placements)
        local = whole[tuple(slice(at, at + n) for at, n in zip(corner, shape, strict=True))]
        if self.strided:  # The same values, with the dimensions stored in reverse.
            order = list(range(local.dim()))[::-1]
            local = local.permute(order).contiguous().permute(order)
        return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def rows(tensors):
    """As FSDP cuts them."""
    return {name: Cut(it, 0) if it.dim() else it for name, it in tensors.items()}


def wholes(state, prefix=""):
    """The tensors that a state holds, under torch's flattened names."""
    found = {}
    for key, value in state.items() if isinstance(state, dict) else enumerate(state):
        if isinstance(value, dict | list):
            found |= wholes(value, f"{prefix}{key}.")
        elif isinstance(value, Cut | torch.Tensor):
            found[f"{prefix}{key}"] = getattr(value, "whole", value)
    return found


def random_state(rng, mesh, flat=False):
    """Uneven and empty pieces, replicas and scalars. Unless `flat`, strides and nesting too."""
    state = {"plain": torch.arange(6.0).view(3, 2).half(), "scalar": torch.tensor(2.5)}
    for number in range(8):
        shape = [rng.choice([1, 2, 3, 4, 7, 12, 33]) for _ in range(rng.randint(1, 3))]
        whole = random_tensor(shape, rng.choice(DTYPES), rng.randrange(1 << 30))
        whole = whole.nan_to_num()  # A cast need not keep the bits of a NaN.
        dims = [rng.choice([None, 0, *range(len(shape))]) for _ in mesh]
        state[f"t{number}"] = Cut(whole, *dims, strided=not flat and rng.random() < 0.3)
    if flat:
        return state
    return {"model": state, "ema": [state["t0"]], "none": torch.empty(0, 3), "step": 7, "é": "text"}


@contextmanager
def as_rank(rank, mesh):
    """Its mesh, in a process group whose collectives do nothing."""
    dist.init_process_group("fake", rank=rank, world_size=math.prod(mesh), store=FakeStore())
    try:
        yield DeviceMesh("cpu", torch.arange(math.prod(mesh)).view(mesh))
    finally:
        dist.destroy_process_group()


def placed(state, mesh):
    if isinstance(state, dict):
        return {key: placed(value, mesh) for key, value in state.items()}
    if isinstance(state, list):
        return [placed(value, mesh) for value in state]
    return state.on(mesh) if isinstance(state, Cut) else state


def save(state, mesh, folder, writer=dcp.FileSystemWriter, **options):
    """The steps of `dcp.save`, with lists in place of its collectives."""
    ranks = range(math.prod(mesh))
    planners = [dcp.DefaultSavePlanner() for _ in ranks]
    writers, plans = [writer(str(folder), **options) for _ in ranks], []
    for rank, planner, own in zip(ranks, planners, writers, strict=True):
        own.sync_files = False
        with as_rank(rank, mesh) as device_mesh:
            planner.set_up_planner(placed(state, device_mesh), is_coordinator=not rank)
            own.set_up_storage_writer(not rank)
            plans.append(own.prepare_local_plan(planner.create_local_plan()))
    plans, metadata = planners[0].create_global_plan(plans)
    each = zip(writers, planners, writers[0].prepare_global_plan(plans), strict=True)
    results = [own.write_data(it.finish_plan(plan), it).wait() for own, it, plan in each]
    writers[0].finish(metadata, results)
    return folder


def save_rank_files(state, mesh, folder, **options):
    return save(state, mesh, folder, dcp.HuggingFaceStorageWriter, save_distributed=True, **options)


def save_apart(state_of, mesh, folder):
    """With `use_collectives=False`. `state_of` gives a rank's state."""
    for rank in range(math.prod(mesh)):
        with as_rank(rank, mesh) as device_mesh:
            writer = dcp.FileSystemWriter(folder, sync_files=False)
            state = placed(state_of(rank), device_mesh)
            dcp.save(state, storage_writer=writer, use_collectives=False)
    return folder


def torch_load(reader):
    """Every tensor, as `dcp.load` gives it to one process."""
    described = reader.read_metadata().state_dict_metadata
    state = {
        name: torch.empty(it.size, dtype=it.properties.dtype)
        for name, it in described.items()
        if isinstance(it, dcp.TensorStorageMetadata)
    }
    dcp.load(state, storage_reader=reader)
    return state


@contextmanager
def edited(folder):
    """The metadata, which is then written back."""
    metadata = dcp.FileSystemReader(folder).read_metadata()
    yield metadata
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def with_zstd():
    from torch.distributed.checkpoint._extension import ZStandard

    return {"_extensions": [ZStandard()]}


def seed_checkpoint(kind, folder):
    """The file to mutate in a small checkpoint, and its tensors. Shared with fuzz/."""
    base = torch.arange(20.0).view(5, 4)
    state = {"w": Cut(base, 0), "é": Cut(base[:1].bfloat16(), 0), "n": torch.tensor(3)}
    if kind == "rank-file":
        return max(save_rank_files(state, (2,), folder).iterdir()), wholes(state)
    state |= {"in": {"t": Cut(base, 1, strided=True)}, "step": 7}
    save(state, (2,), folder, **with_zstd() if kind == "zstd" else {})
    return folder / (".metadata" if kind == "metadata" else "__1_0.distcp"), wholes(state)
