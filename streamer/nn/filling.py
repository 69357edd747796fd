"""Putting each tensor into its module as it arrives."""

import zlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from operator import itemgetter

import torch
from torch import nn

from streamer.devices import HOST, Device
from streamer.devices.copies import Pair, copy_all
from streamer.devices.cuda import synchronize
from streamer.devices.tensors import Batch, is_plain
from streamer.devices.writable import Writable
from streamer.dtypes import from_torch
from streamer.errors import FormatError, OptionError, quote
from streamer.loading.options import Options
from streamer.planning.overlap import overlapping
from streamer.planning.selection import Target
from streamer.units import MiB

from .holders import Contents, Holder, identity
from .matching import arriving_dtype, converts


@dataclass
class _Arrival:
    """What to do with one of the checkpoint's tensors."""

    name: str
    holder: Holder | None = None
    """`None` for extra state."""
    memory: torch.Tensor | None = None
    """The holder's own, if that is to be kept."""
    direct: bool = False
    """The transfer itself fills `memory`."""
    tied: bool = False
    """The checkpoint has other copies of it, which must agree."""
    spare: bool = False
    """It is one of those copies."""
    overlaps: bool = False
    """In the checkpoint, it shares bytes with a tensor that the module does not tie to it."""


class Filler:
    """One load's writes to a module. What is on `meta` changes only in `finish`."""

    def __init__(
        self, contents: Contents, devices: Mapping[Holder, Device], options: Options
    ) -> None:
        self._contents = contents
        self._devices = devices
        self._options = options
        self._arrivals: dict[str, _Arrival] = {}
        self._copies: dict[Holder, tuple[str, int]] = {}
        self._adopted: dict[Holder, torch.Tensor] = {}
        self._extra_state: dict[str, torch.Tensor] = {}
        self._given: set[Hashable] = set()
        self._file = ""

    def plan(self, file: str, named: Mapping[str, Target]) -> list[Target]:
        self._file = file
        writable = Writable()
        targets = []
        for holder in self._contents.holders:
            # A format that keeps ties has several names for the same bytes.
            copies = {named[n].entry._replace(name=""): n for n in holder.names[::-1] if n in named}
            for number, name in enumerate(reversed(copies.values())):
                arrival = _Arrival(name, holder, tied=len(copies) > 1, spare=number > 0)
                self._arrivals[named[name].entry.name] = arrival
                targets.append(self._aim(named[name], holder, arrival, writable))
        for stored in overlapping(target.entry for target in targets):
            self._arrivals[stored].overlaps = True
        for name in self._contents.extra_state.keys() & named.keys():
            target = named[name]
            self._arrivals[target.entry.name] = _Arrival(name)
            targets.append(target._replace(dtype=target.entry.dtype))
        return targets

    def transform(self, stored: str, tensor: torch.Tensor) -> torch.Tensor:
        """The caller's transform, given the module's names and each tied weight once."""
        arrival = self._arrivals[stored]
        self._require_agreement(arrival, tensor)
        assert self._options.transform is not None
        if arrival.spare or arrival.holder is None:
            return tensor
        held, dtype = arrival.holder.tensor, tensor.dtype
        result = self._options.transform(arrival.name, tensor)
        if arrival.holder.distributed and not is_plain(result):
            raise OptionError(
                f"transform returned a {type(result).__name__} for {quote(arrival.name)}, which is "
                "a DTensor; return a plain tensor, and quantise the model after the load"
            )
        # A subclass may pack its values as it likes.
        if type(result) in (torch.Tensor, nn.Parameter) and (
            result.shape != held.shape
            or (result.dtype == dtype and not converts(from_torch(dtype), held.dtype))
        ):
            raise OptionError(
                f"transform returned {from_torch(result.dtype).name} {list(result.shape)} for "
                f"{quote(arrival.name)}; return the module's {from_torch(held.dtype).name} "
                f"{list(held.shape)}, or a tensor subclass"
            )
        return result

    def deliver(self, batch: Batch, release: Callable[[], None]) -> None:
        writes: list[Pair] = []
        replacements: dict[Holder, torch.Tensor] = {}
        with self._options.caller.adopted():
            while batch:
                self._receive(*batch.pop(), writes, replacements)
            if writes:
                copy_all(writes)
            # Only now do they hold their values, which FSDP copies if it has to pad a shard.
            while replacements:
                Holder.replace(*replacements.popitem())
            synchronize(map(itemgetter(0), writes))
        writes.clear()
        release()

    def finish(self) -> None:
        for holder, tensor in self._adopted.items():
            holder.replace(tensor)
        for name, tensor in self._extra_state.items():
            self._contents.extra_state[name].set_extra_state(tensor)
        loaded = {arrival.holder for arrival in self._arrivals.values()}
        for holder, device in self._devices.items():
            if holder not in loaded and str(holder.tensor.device) != device.name:
                holder.replace(holder.tensor.detach().to(device.name))

    def discard(self) -> None:
        """Drop the tensors, so that a stored exception's traceback does not keep them alive."""
        self._adopted.clear()
        self._extra_state.clear()
        self._arrivals.clear()

    def _aim(self, target: Target, holder: Holder, arrival: _Arrival, writable: Writable) -> Target:
        if holder.distributed:
            target = holder.distributed.piece_of(target)
        tensor, device, entry = holder.tensor, self._devices[holder], target.entry
        dtype, transform = arriving_dtype(target, holder, self._options), self._options.transform
        if not is_plain(tensor) and transform is None:
            raise OptionError(
                f"the module's {quote(arrival.name)} is a {type(tensor).__name__} with layout "
                f"{tensor.layout}, which plain values cannot fill; pass a transform that makes one"
            )
        stays = str(tensor.device) == device.name and (
            dtype is from_torch(tensor.dtype) or transform
        )
        memory = arrival.memory = writable.alias(tensor) if stays and not arrival.spare else None
        if memory is not None and memory.numel() and memory.is_contiguous():
            arrival.direct = entry.view is None and transform is None
        return target._replace(dtype=dtype, device=device, into=memory if arrival.direct else None)

    def _receive(
        self,
        stored: str,
        tensor: torch.Tensor,
        writes: list[Pair],
        replacements: dict[Holder, torch.Tensor],
    ) -> None:
        """Place a tensor, or add the copy and the replacement that will."""
        arrival = self._arrivals[stored]
        holder, memory, arrival.memory = arrival.holder, arrival.memory, None
        if holder is None:
            self._extra_state[arrival.name] = tensor
            return
        if self._options.transform is None:
            self._require_agreement(arrival, tensor)
        if arrival.spare:
            return
        if holder.tensor.is_meta:
            self._adopted[holder] = self._apart(tensor, arrival, writes)
        elif memory is not None and (arrival.direct or _same_kind(memory, tensor)):
            if not arrival.direct:
                writes.append((memory, tensor.detach()))
            # So that autograd and compiled code notice the write.
            torch.autograd.graph.increment_version(holder.whole)
        else:
            replacements[holder] = self._apart(tensor, arrival, writes)

    def _apart(self, tensor: torch.Tensor, arrival: _Arrival, writes: list[Pair]) -> torch.Tensor:
        """Free of a transform's graph, and of any tie that only the checkpoint has."""
        if tensor.grad_fn is not None:
            tensor = tensor.detach()
        if is_plain(tensor):
            key = tensor.untyped_storage().data_ptr() if arrival.overlaps else identity(tensor)
            if key in self._given:
                source, tensor = tensor.detach(), torch.empty_like(tensor)
                writes.append((tensor.detach(), source))
            self._given.add(key)
        return tensor

    def _require_agreement(self, arrival: _Arrival, tensor: torch.Tensor) -> None:
        if not arrival.tied:
            return
        assert arrival.holder is not None
        checksum = _checksum(tensor)
        other, expected = self._copies.setdefault(arrival.holder, (arrival.name, checksum))
        if checksum != expected:
            first, second = sorted([other, arrival.name])
            raise FormatError(
                f"{self._file} has different values for {quote(first)} and {quote(second)}, which "
                "the module ties; untie them, or leave one out with exclude="
            )


def _same_kind(memory: torch.Tensor, tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and is_plain(tensor)
    return plain and (tensor.dtype, tensor.device) == (memory.dtype, memory.device)


def _checksum(tensor: torch.Tensor) -> int:
    checksum = 0
    for piece in torch.split(tensor.reshape(-1), 4 * MiB):
        checksum = zlib.crc32(HOST.bytes_of(piece.cpu().contiguous()).data, checksum)
    return checksum
