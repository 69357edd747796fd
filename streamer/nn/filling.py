"""Putting each tensor into its module as it arrives."""

import zlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from operator import itemgetter

import torch
from torch import nn

from streamer.devices import HOST
from streamer.devices.copies import Pair, copy_all
from streamer.devices.cuda import synchronize
from streamer.devices.tensors import Batch, is_plain
from streamer.devices.writable import Writable
from streamer.dtypes import after_cast, from_torch
from streamer.errors import FormatError, OptionError, quote
from streamer.formats.pieces import narrow
from streamer.loading.options import Options
from streamer.planning.overlap import overlapping
from streamer.planning.selection import Target
from streamer.transfer.destination import Release
from streamer.units import MiB

from .matching import Match, Slot, replace_each, slots_of
from .state import Weight, converts, identity


@dataclass
class _Assignment:
    """Where one of the checkpoint's tensors goes."""

    name: str
    """The module's name for it, or the checkpoint's for extra state."""
    weight: Weight | None = None
    """`None` for extra state."""
    tied: bool = False
    """The checkpoint has several copies of this weight, which must agree."""
    duplicate: bool = False
    """It is not the first of those copies, so it is only compared."""
    memory: torch.Tensor | None = None
    """The weight's own memory, if that is to be overwritten."""
    direct: bool = False
    """The transfer itself fills `memory`."""


class ModuleWriter:
    """One load's writes to a module. What is on `meta` changes only in `finish`."""

    def __init__(
        self, weights: list[Weight], extra_state: Mapping[str, nn.Module], options: Options
    ) -> None:
        self._weights, self._extra_state, self._options = weights, extra_state, options
        self._file, self._found = "", Match({})
        self._assignments: dict[str, _Assignment] = {}
        self._overlapping: set[str] = set()
        self._checksums: dict[Weight | None, tuple[str, int]] = {}
        self._deferred: list[tuple[_Assignment, torch.Tensor]] = []
        self._used_memory: set[Hashable] = set()

    def plan(self, file: str, found: Match) -> list[Target]:
        """Choose what to load from the checkpoint's tensors."""
        self._file, self._found = file, found
        named, writable, targets = found.named, Writable(), []
        for weight in self._weights:
            # A format that keeps ties has several names for the same bytes. Read only the first.
            copies = {named[n].entry._replace(name=""): n for n in weight.names[::-1] if n in named}
            for number, name in enumerate(reversed(copies.values())):
                assignment = _Assignment(name, weight, len(copies) > 1, duplicate=number > 0)
                self._assignments[named[name].entry.name] = assignment
                targets.append(self._target(named[name], weight, assignment, writable))
        if self._options.transform is None:  # A transform is given separate copies of these.
            self._overlapping = overlapping(target.entry for target in targets)
        for name, target in {
            it.target.entry.name: it.target for it in slots_of(found.extra_state)
        }.items():
            self._assignments[name] = _Assignment(name)
            targets.append(target._replace(dtype=target.entry.dtype))
        return targets

    def transform(self, stored: str, tensor: torch.Tensor) -> torch.Tensor:
        """The caller's transform, given the module's names and each tied weight once."""
        assignment = self._assignments[stored]
        self._require_agreement(assignment, tensor)
        assert self._options.transform is not None
        if assignment.duplicate or assignment.weight is None:
            return tensor
        held, dtype = assignment.weight.tensor, tensor.dtype
        result = self._options.transform(assignment.name, tensor)
        if assignment.weight.shard and not is_plain(result):
            raise OptionError(
                f"transform returned a {type(result).__name__} for {quote(assignment.name)}, which "
                "is a DTensor; return a plain tensor, and quantise the model after the load"
            )
        # A subclass may pack its values as it likes.
        if type(result) in (torch.Tensor, nn.Parameter) and (
            result.shape != held.shape
            or (result.dtype == dtype and not converts(from_torch(dtype), held.dtype))
        ):
            raise OptionError(
                f"transform returned {from_torch(result.dtype).name} {list(result.shape)} for "
                f"{quote(assignment.name)}; return the module's {from_torch(held.dtype).name} "
                f"{list(held.shape)}, or a tensor subclass"
            )
        return result

    def deliver(self, batch: Batch, release: Release) -> None:
        writes: list[Pair] = []
        replacements: dict[Weight, torch.Tensor] = {}
        with self._options.caller.adopted():
            while batch:
                self._receive(*batch.pop(), writes, replacements)
            if writes:
                copy_all(writes)
            # Replace after the copies, since FSDP copies a shard's values if it has to pad it.
            while replacements:
                Weight.replace(*replacements.popitem())
            synchronize(map(itemgetter(0), writes))
        writes.clear()
        release()

    def finish(self) -> None:
        """Replace what was on `meta`, then set extra state, and move what was not loaded."""
        extra = {}
        for assignment, tensor in self._deferred:
            if assignment.weight is not None:
                assignment.weight.replace(tensor)
            else:
                extra[assignment.name] = tensor
        for weight, value in self._found.defaults.items():
            if weight.tensor.is_meta:
                weight.replace(value.to(weight.device.name, weight.tensor.dtype))
            else:
                with torch.inference_mode(weight.whole.is_inference()):
                    weight.whole.detach().copy_(value)
        for name, state in self._found.extra_state.items():
            state = replace_each(Slot, lambda slot: extra[slot.target.entry.name], state)
            self._extra_state[name].set_extra_state(state)
        loaded = {assignment.weight for assignment in self._assignments.values()}
        for weight in self._weights:
            if weight not in loaded and str(weight.tensor.device) != weight.device.name:
                weight.replace(weight.tensor.detach().to(weight.device.name))

    def close(self) -> None:
        """Drop the tensors, so that a stored exception's traceback does not keep them alive."""
        self._deferred.clear()
        self._assignments.clear()

    def _target(
        self, target: Target, weight: Weight, assignment: _Assignment, writable: Writable
    ) -> Target:
        entry = narrow(target.entry, weight.shard.box) if weight.shard else target.entry
        tensor, dtype, transform = weight.tensor, target.dtype, self._options.transform
        if converts(entry.dtype, tensor.dtype):  # Otherwise that is the transform's job.
            dtype = after_cast(from_torch(tensor.dtype), self._options.spec.dtype)
        if not is_plain(tensor) and transform is None:
            raise OptionError(
                f"the module's {quote(assignment.name)} is a {type(tensor).__name__} with layout "
                f"{tensor.layout}, which plain values cannot fill; pass a transform that makes one"
            )
        stays = str(tensor.device) == weight.device.name and not assignment.duplicate
        if stays and (dtype is from_torch(tensor.dtype) or transform):
            assignment.memory = memory = writable.alias(tensor)
            if memory is not None and memory.numel() and memory.is_contiguous():
                assignment.direct = entry.view is None and transform is None
        return Target(entry, dtype, weight.device, assignment.memory if assignment.direct else None)

    def _receive(
        self, stored: str, tensor: torch.Tensor, writes: list[Pair], new: dict[Weight, torch.Tensor]
    ) -> None:
        """Keep a tensor for `finish`, or add the copy or the replacement that puts it in."""
        assignment = self._assignments[stored]
        weight, memory, assignment.memory = assignment.weight, assignment.memory, None
        if self._options.transform is None:
            self._require_agreement(assignment, tensor)
        if assignment.duplicate:
            return
        if weight is None:
            self._deferred.append((assignment, tensor))
        elif weight.tensor.is_meta:
            self._deferred.append((assignment, self._unshared(stored, tensor, writes)))
        elif memory is not None and (assignment.direct or _same_kind(memory, tensor)):
            if not assignment.direct:
                writes.append((memory, tensor.detach()))
            # So that autograd and compiled code notice the write.
            torch.autograd.graph.increment_version(weight.whole)
        else:
            new[weight] = self._unshared(stored, tensor, writes)

    def _unshared(self, stored: str, tensor: torch.Tensor, writes: list[Pair]) -> torch.Tensor:
        """The tensor without a transform's graph, or a copy if another weight has its memory."""
        if tensor.grad_fn is not None:
            tensor = tensor.detach()
        if is_plain(tensor):
            overlaps = stored in self._overlapping
            key = tensor.untyped_storage().data_ptr() if overlaps else identity(tensor)
            if key in self._used_memory:
                source, tensor = tensor.detach(), torch.empty_like(tensor)
                writes.append((tensor.detach(), source))
            self._used_memory.add(key)
        return tensor

    def _require_agreement(self, assignment: _Assignment, tensor: torch.Tensor) -> None:
        if not assignment.tied:
            return
        checksum = 0
        for piece in torch.split(tensor.reshape(-1), 4 * MiB):
            checksum = zlib.crc32(HOST.bytes_of(piece.cpu().contiguous()).data, checksum)
        other, expected = self._checksums.setdefault(assignment.weight, (assignment.name, checksum))
        if checksum != expected:
            first, second = sorted([other, assignment.name])
            raise FormatError(
                f"{self._file} has different values for {quote(first)} and {quote(second)}, which "
                "the module ties; untie them, or leave one out with exclude="
            )


def _same_kind(memory: torch.Tensor, tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and is_plain(tensor)
    return plain and (tensor.dtype, tensor.device) == (memory.dtype, memory.device)
