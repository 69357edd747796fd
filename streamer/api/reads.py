"""What a caller asks of an open checkpoint."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass

import torch

from streamer.devices import Device, DeviceArgument, open_device
from streamer.devices.copies import copy_all
from streamer.devices.cuda import synchronize
from streamer.devices.tensors import Batch, to_torch
from streamer.devices.writable import Writable
from streamer.dtypes import CASTABLE, DType, after_cast, from_torch, parse_cast
from streamer.errors import OptionError, quote, require_type
from streamer.formats.index import TensorEntry
from streamer.formats.pieces import narrow
from streamer.loading.options import Options
from streamer.planning.selection import Target


@dataclass(frozen=True, eq=False)
class Read:
    """One tensor to read from an open checkpoint, or a slice of one.

    Args:
        name: the tensor's name.
        slices: a slice for each leading dimension, as in `tensor[slices]`. Steps are positive.
        into: a tensor of the slice's shape to fill in place. It decides the dtype and the device.
        dtype, device: as for `load`, for this read alone.

    Example:
        >>> checkpoint.read([streamer.Read("w", slices=(slice(0, 8),), into=layer.weight)])
    """

    name: str
    slices: tuple[slice, ...] | None = None
    into: torch.Tensor | None = None
    _: KW_ONLY
    dtype: torch.dtype | str | None = None
    device: "DeviceArgument | None" = None

    def __post_init__(self) -> None:
        require_type(self.into, torch.Tensor, "into must be a tensor")
        if self.into is not None and (self.dtype, self.device) != (None, None):
            raise OptionError("into has a dtype and a device of its own; leave the others out")
        if cast := parse_cast(self.dtype):
            object.__setattr__(self, "dtype", to_torch(cast))


class NumberedName(str):
    """A tensor's name, with the number of its read. Several reads may ask for one tensor."""

    number: int


class ReadBatch:
    """The reads of one call. Make it on the caller's thread, as for `parse_options`."""

    def __init__(
        self, entries: Mapping[str, TensorEntry], reads: Iterable[str | Read], options: Options
    ) -> None:
        if isinstance(reads, str) or not isinstance(reads, Iterable):
            raise OptionError("reads must be a list of names and streamer.Reads, even for one")
        self._options = options
        self._devices = {options.device.name: options.device}
        self._writable = Writable()
        self._into: dict[int, torch.Tensor] = {}
        self.copied: dict[int, torch.Tensor] = {}
        """The memory of each `into` that is not contiguous, which is filled by a copy."""
        self.targets = []
        for number, read in enumerate(reads):
            name = read.name if isinstance(read, Read) else read
            if not isinstance(name, str) or name not in entries:
                raise OptionError(f"the checkpoint has no tensor {quote(name)}; see its info")
            numbered = NumberedName(name)
            numbered.number = number
            self.targets.append(self._target(entries[name]._replace(name=numbered), read, number))

    def finish(self, batch: Batch) -> Batch:
        """Put the caller's own tensor in place of each that was read for one."""
        if not self._into:
            return batch
        numbers = [number_of(name) for name, _ in batch]
        arrived = zip(numbers, batch, strict=True)
        pairs = [(self.copied[n], tensor) for n, (_, tensor) in arrived if n in self.copied]
        with self._options.caller.adopted():
            copy_all(pairs)
            synchronize(memory for memory, _ in pairs)
        for number in self._into.keys() & numbers:
            torch.autograd.graph.increment_version(self._into[number])  # So that autograd notices.
        return [(name, self._into.get(number_of(name), tensor)) for name, tensor in batch]

    def _target(self, entry: TensorEntry, read: str | Read, number: int) -> Target:
        cast, device = self._options.spec.dtype, self._options.device
        if isinstance(read, Read):
            if read.slices is not None or read.into is not None:
                entry = narrow(entry, _box(entry, () if read.slices is None else read.slices))
            if read.into is not None:
                return self._target_into(entry, read.into, number)
            cast = parse_cast(read.dtype) or cast
            device = device if read.device is None else self._open(read.device)
        return Target(entry, after_cast(entry.dtype, cast), device)

    def _target_into(self, entry: TensorEntry, into: torch.Tensor, number: int) -> Target:
        dtype, memory = from_torch(into.dtype), self._writable.alias(into)
        if self._options.transform is not None:
            raise OptionError("into cannot go with transform; copy the result yourself")
        if tuple(into.shape) != entry.shape or not _converts(entry.dtype, dtype):
            raise OptionError(
                f"{quote(entry.name)} is read as {entry.dtype.name} {list(entry.shape)}, which "
                f"cannot fill {dtype.name} {list(into.shape)}; check the slices and into"
            )
        if memory is None:
            raise OptionError(
                f"into cannot be written for {quote(entry.name)}: it is on meta, expanded, not "
                "dense, or read-only or attached memory; give a plain tensor of your own"
            )
        self._into[number] = into
        in_place = memory.is_contiguous() and memory.numel() > 0
        if not in_place:
            self.copied[number] = memory
        return Target(entry, dtype, self._open(into.device), memory if in_place else None)

    def _open(self, argument: DeviceArgument) -> Device:
        """One object for each device, since tensors share a block only if they share that."""
        if (key := str(argument)) not in self._devices:
            device = open_device(argument)
            self._devices[key] = self._devices.setdefault(device.name, device)
        return self._devices[key]


def number_of(name: str) -> int:
    assert isinstance(name, NumberedName)
    return name.number


def _converts(stored: DType, wanted: DType) -> bool:
    return stored is wanted or {stored, wanted} <= CASTABLE


def _box(entry: TensorEntry, slices: tuple[slice, ...]) -> list[range]:
    box = list(map(range, entry.shape))
    try:
        for dim, indices in enumerate(slices):
            box[dim] = range(*slice.indices(indices, entry.shape[dim]))
        valid = all(indices.step > 0 for indices in box)
    except (TypeError, ValueError, IndexError):
        valid = False
    if not valid:
        raise OptionError(
            f"{quote(entry.name)} has the shape {list(entry.shape)}, which {quote(slices)} does "
            "not slice; give a tuple of at most one slice for each dimension, with positive steps"
        )
    return box
