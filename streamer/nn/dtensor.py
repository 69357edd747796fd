"""A DTensor as a load sees it: a box of the whole tensor, held in a plain local one."""

import math
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

from streamer.errors import OptionError, quote
from streamer.spec import chunk

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


@dataclass(eq=False)
class LocalShard:
    """This rank's piece of a module's DTensor."""

    whole: "DTensor"
    box: list[range]

    @property
    def local(self) -> torch.Tensor:
        local: torch.Tensor = self.whole._local_tensor
        # An empty piece may have lost its dimensions, as on a rank outside the mesh.
        if local.numel() or all(self.box):
            return local
        return local.detach().reshape([len(indices) for indices in self.box])

    def wrap(self, local: torch.Tensor) -> torch.Tensor:
        """Replace `whole` by a DTensor like it, with `local` as this rank's piece."""
        old = self.whole
        new = type(old).from_local(
            local, old.device_mesh, old.placements, shape=old.shape, stride=old.stride()
        )
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, requires_grad=old.requires_grad)  # type: ignore[assignment]
        self.whole = new
        return new


def local_shard(tensor: torch.Tensor, path: str) -> LocalShard | None:
    """`None` unless it is a DTensor. `path` names it in errors."""
    # Importing this module takes a second, and there can be no DTensor until it is imported.
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or not isinstance(tensor, module.DTensor):
        return None
    box = _box_of(tensor)
    if box is not None and (shard := LocalShard(tensor, box)).local.shape == tuple(map(len, box)):
        return shard
    raise OptionError(
        f"{quote(path)} has the placements {tensor.placements}, under which this rank's "
        f"{list(tensor._local_tensor.shape)} is not a torch.chunk piece of {list(tensor.shape)}; "
        "load the whole tensor with streamer.load, and use distribute_tensor"
    )


def notify_fsdp(owner: nn.Module) -> None:
    """Call after replacing a module's DTensor, or `fully_shard` would go on using the old one."""
    for hook in owner._load_state_dict_post_hooks.values():
        if getattr(hook, "__module__", "").startswith("torch.distributed."):
            hook(owner, None)


def _box_of(tensor: "DTensor") -> list[range] | None:
    mesh, box = tensor.device_mesh, [range(size) for size in tensor.shape]
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return [range(0)] * len(box)
    cuts = []
    for axis, placement in enumerate(tensor.placements):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            cuts.append((getattr(placement, "split_factor", 1), axis, placement.dim % len(box)))  # type: ignore[attr-defined]
        elif not placement.is_replicate():
            return None
    # A strided shard, as FSDP puts over tensor parallelism, cuts what later axes have cut first.
    for factor, axis, dim in sorted(cuts):
        later = [mesh.size(a) for f, a, d in cuts if d == dim and a > axis and f < factor]
        if factor != math.prod(later):
            return None
        box[dim] = chunk(box[dim], coordinate[axis], mesh.size(axis))
    return box
