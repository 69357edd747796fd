"""The ranks of one replica: sharing a read on each node, and agreeing on what was read."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist
from sglang.srt.runtime_context import get_exec, get_parallel

import streamer

_T = TypeVar("_T")


def are_several() -> bool:
    """Under elastic expert parallelism ranks come and go, so each works alone."""
    return dist.get_world_size() > 1 and not get_exec().moe.elastic_ep_backend


@contextmanager
def node_group(backend: str) -> Iterator[Any]:
    """A group of this node's ranks, for one read. Every rank must call it.

    Each node has its own, since its copy of a local file counts as another version. The group is
    temporary, since NCCL's buffers would otherwise be lost to the KV cache.
    """
    size = dist.get_world_size() // get_parallel().nnodes
    if size <= 1:
        yield None
        return
    group = dist.new_subgroups(size, backend=backend)[0]  # type: ignore[no-untyped-call]
    try:
        yield group
    finally:
        dist.destroy_process_group(group)


def gather(mine: _T, group: Any) -> list[_T]:
    """Every rank's value. With no group, this rank is alone."""
    if group is None:
        return [mine]
    every = [mine] * group.size()
    dist.all_gather_object(every, mine, group)
    return every


def version_of(info: streamer.Inspection) -> str:
    """What ranks compare. It is empty for local files, of which each node may have a copy."""
    if info.version is not None:
        return f"version {info.version}"
    return (info.identity or "") if "://" in info.files[0] or get_parallel().nnodes == 1 else ""
