"""What a caller asks of an open checkpoint."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import cast

import torch

from streamer.devices import Device, DeviceArgument, open_device
from streamer.devices.copies import clone_all, copy_all
from streamer.devices.cuda import synchronize
from streamer.devices.tensors import Batch, to_torch
from streamer.devices.writable import Writable
from streamer.dtypes import CASTABLE, after_cast, from_torch, parse_cast
from streamer.errors import FormatError, OptionError, quote, require_type
from streamer.formats.index import Index, TensorEntry
from streamer.formats.pieces import narrow
from streamer.loading.options import Options
from streamer.planning.overlap import overlapping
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
    device: str | int | torch.device | None = None

    def __post_init__(self) -> None:
        require_type(self.into, torch.Tensor, "into must be a tensor")
        if self.into is not None and (self.dtype, self.device) != (None, None):
            raise OptionError("into has a dtype and a device of its own; leave the others out")
        if dtype := parse_cast(self.dtype):
            object.__setattr__(self, "dtype", to_torch(dtype))


class _NumberedName(str):
    """A tensor's name, with the number of its read. Several reads may ask for one tensor."""

    number: int


class ReadBatch:
    """The reads of one call, by their numbers. Make it on the caller's thread."""

    def __init__(
        self,
        index: Index,
        entries: Mapping[str, TensorEntry],
        reads: Iterable[str | Read],
        options: Options,
    ) -> None:
        if isinstance(reads, str) or not isinstance(reads, Iterable):
            raise OptionError("reads must be a list of names and streamer.Reads, even for one")
        self.options = options
        self._open, self._writable = device_opener(options.device), Writable()
        self._into: dict[int, torch.Tensor] = {}
        self.strided: dict[int, torch.Tensor] = {}
        """The memory of each `into` that the transfer cannot fill itself, so that `finish` does."""
        self.names: list[str] = []
        self.targets: list[Target] = []
        for number, read in enumerate(reads):
            name = read.name if isinstance(read, Read) else read
            if isinstance(name, str) and name in index.unreadable:
                raise FormatError(index.unreadable[name])
            if not isinstance(name, str) or name not in entries:
                raise OptionError(f"the checkpoint has no tensor {quote(name)}; see its info")
            numbered = _NumberedName(name)
            numbered.number = number
            self.names.append(name)
            self.targets.append(self._target(entries[name]._replace(name=numbered), read, number))
        self._repeats = set(self._sharing_memory(options.mmap or index.format == "resident"))

    def require_distinct(self) -> None:
        """A stream yields in no set order, so only the name says which read a tensor answers."""
        for name, targets in self._repeated().items():
            if len({(it.entry, it.dtype, it.device) for it in targets.values()}) > 1:
                raise OptionError(
                    f"a stream could not tell the reads of {quote(name)} apart; use read, or give "
                    "each an into"
                )

    def finish(self, batch: Batch) -> dict[int, torch.Tensor]:
        """What the caller gets for each read in a batch that the transfer has delivered."""
        tensors = {cast(_NumberedName, name).number: tensor for name, tensor in batch}
        pairs = [(self.strided[n], tensor) for n, tensor in tensors.items() if n in self.strided]
        repeats = [number for number in tensors if number in self._repeats]
        # With a transform, delivery has copied the repeated tensors already.
        if pairs or (repeats and not self.options.transform):
            with self.options.caller.adopted():
                copy_all(pairs)
                tensors.update(zip(repeats, clone_all([tensors[n] for n in repeats]), strict=True))
                synchronize(tensors.values())
        for number in self._into.keys() & tensors.keys():
            tensors[number] = self._into[number]
            torch.autograd.graph.increment_version(tensors[number])  # So that autograd notices.
        return tensors

    def _repeated(self) -> dict[str, dict[int, Target]]:
        """By name, the reads of each tensor that several reads without `into` ask for."""
        by_name: defaultdict[str, dict[int, Target]] = defaultdict(dict)
        if len(set(self.names)) < len(self.names):
            for number, (name, target) in enumerate(zip(self.names, self.targets, strict=True)):
                if number not in self._into:
                    by_name[name][number] = target
        return {name: targets for name, targets in by_name.items() if len(targets) > 1}

    def _sharing_memory(self, mapped: bool) -> Iterator[int]:
        """The reads that must get copies, or a write to one would change another of its name."""
        for targets in self._repeated().values():
            if mapped:  # Slices are then views of one mapping.
                numbered = (it.entry._replace(name=str(n)) for n, it in targets.items())
                yield from map(int, overlapping(numbered))
            else:  # The plan gives equal reads the same memory. The last of them keeps it.
                lasts = {(it.entry.offset, it.entry.nbytes): n for n, it in targets.items()}
                yield from targets.keys() - lasts.values()

    def _target(self, entry: TensorEntry, read: str | Read, number: int) -> Target:
        dtype, device = self.options.spec.dtype, self.options.device
        if isinstance(read, Read):
            if read.slices is not None or read.into is not None:
                entry = narrow(entry, _box(entry, () if read.slices is None else read.slices))
            if read.into is not None:
                return self._target_into(entry, read.into, number)
            dtype = parse_cast(read.dtype) or dtype
            device = device if read.device is None else self._open(read.device)
        return Target(entry, after_cast(entry.dtype, dtype), device)

    def _target_into(self, entry: TensorEntry, into: torch.Tensor, number: int) -> Target:
        dtype, memory = from_torch(into.dtype), self._writable.alias(into)
        if self.options.transform is not None:
            raise OptionError("into cannot go with transform; copy the result yourself")
        converts = entry.dtype is dtype or {entry.dtype, dtype} <= CASTABLE
        if tuple(into.shape) != entry.shape or not converts:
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
        if not (memory.is_contiguous() and memory.numel()):
            self.strided[number], memory = memory, None
        return Target(entry, dtype, self._open(into.device), memory)


def device_opener(default: Device) -> Callable[[DeviceArgument], Device]:
    """`open_device`, with one object for each device, since a plan compares them with `is`."""
    opened = {default.name: default}

    def open_once(argument: DeviceArgument) -> Device:
        if (key := str(argument)) not in opened:
            device = open_device(argument)
            opened[key] = opened.setdefault(device.name, device)
        return opened[key]

    return open_once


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
