"""A DTensor as a load sees it: a box of the whole tensor, held in a plain local one."""

import math
import sys
from typing import TYPE_CHECKING

import torch
from torch import nn

from streamer.errors import OptionError, quote
from streamer.formats.pieces import narrow
from streamer.planning.selection import Target
from streamer.spec import chunk

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Distributed:
    """A module's DTensor, which `path` names in messages."""

    def __init__(self, tensor: "DTensor", path: str) -> None:
        self.whole = tensor
        self._box = _box_of(tensor, path)
        if self.local.shape != tuple(map(len, self._box)):
            raise _unsupported(tensor, path)

    @classmethod
    def of(cls, tensor: torch.Tensor, path: str) -> "Distributed | None":
        # Whoever made one has imported its module, which takes a second.
        module = sys.modules.get("torch.distributed.tensor")
        return cls(tensor, path) if module and isinstance(tensor, module.DTensor) else None

    @property
    def local(self) -> torch.Tensor:
        local: torch.Tensor = self.whole._local_tensor
        # An empty piece has lost its other dimensions, on a rank outside the mesh for one.
        if local.numel() or all(self._box):
            return local
        return local.detach().reshape([len(indices) for indices in self._box])

    def piece_of(self, target: Target) -> Target:
        return target._replace(entry=narrow(target.entry, self._box))

    def wrap(self, local: torch.Tensor) -> torch.Tensor:
        """A tensor like this one, with `local` as this rank's piece."""
        old = self.whole
        new = type(old).from_local(
            local, old.device_mesh, old.placements, shape=old.shape, stride=old.stride()
        )
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, requires_grad=old.requires_grad)  # type: ignore[assignment]
        self.whole = new
        return new


def tell_fsdp(owner: nn.Module) -> None:
    """Call after replacing a module's DTensor, or `fully_shard` would go on using the old one."""
    for hook in owner._load_state_dict_post_hooks.values():
        if getattr(hook, "__module__", "").startswith("torch.distributed."):
            hook(owner, None)


def _box_of(tensor: "DTensor", path: str) -> list[range]:
    mesh, box = tensor.device_mesh, [range(size) for size in tensor.shape]
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return [range(0)] * len(box)
    cuts = []
    for axis, placement in enumerate(tensor.placements):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            cuts.append((getattr(placement, "split_factor", 1), axis, placement.dim % len(box)))  # type: ignore[attr-defined]
        elif not placement.is_replicate():
            raise _unsupported(tensor, path)
    # A strided shard, as FSDP puts over tensor parallelism, cuts what later axes have cut first.
    for factor, axis, dim in sorted(cuts):
        later = [mesh.size(a) for f, a, d in cuts if d == dim and a > axis and f < factor]
        if factor != math.prod(later):
            raise _unsupported(tensor, path)
        box[dim] = chunk(box[dim], coordinate[axis], mesh.size(axis))
    return box


def _unsupported(tensor: "DTensor", path: str) -> OptionError:
    return OptionError(
        f"{quote(path)} has the placements {tensor.placements}, under which this rank's "
        f"{list(tensor._local_tensor.shape)} is not a torch.chunk piece of {list(tensor.shape)}; "
        "load the whole tensor with streamer.load, and use distribute_tensor"
    )
