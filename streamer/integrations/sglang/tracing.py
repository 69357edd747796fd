"""Watching a model's `load_weights` through torch's dispatcher, since it reports nothing itself."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

Named = tuple[str, torch.Tensor]
Move = Callable[[torch.Tensor, torch.device], torch.Tensor]

_aten = torch.ops.aten
_FILLS = (_aten.fill_, _aten.zero_)
_OVERWRITES = (*_FILLS, _aten.copy_, _aten.index_put_, _aten.index_copy_)
_KEEPS_ELEMENTS = (_aten._to_copy, _aten.clone)
_TAG = "_streamer_name"


class Span(NamedTuple):
    """The bytes that a tensor covers in its storage: `run` of them, repeated by `steps`."""

    offset: int
    run: int
    steps: tuple[tuple[int, int], ...]
    """A stride and a count for each dimension that is not part of the run."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Span":
        run = size = tensor.element_size()
        steps = []
        for stride, count in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if stride * size == run:
                run *= count
            elif count != 1 and stride:
                steps.append((stride * size, count))
        return cls(int(tensor.storage_offset()) * size, run, tuple(steps))

    def is_covered_by(self, spans: Iterable["Span"]) -> bool:
        """Mark the spans on a map whose cells are as large as they allow."""
        every = [self, *spans]
        cell = math.gcd(*(n for it in every for n in (it.offset, it.run, *dict(it.steps))))
        end = max(it.offset + it.run + sum(s * (n - 1) for s, n in it.steps) for it in every)
        cells = torch.zeros(end // cell, dtype=torch.bool, device="cpu")

        def cells_of(span: Span) -> torch.Tensor:
            strides, counts = zip(*span.steps, (cell, span.run // cell), strict=True)
            return cells.as_strided(counts, [it // cell for it in strides], span.offset // cell)

        for span in every[1:]:
            cells_of(span).fill_(True)
        return bool(cells_of(self).all())


class Uploads(TorchDispatchMode):
    """Sends what the model copies from the host to a GPU through `move`, and so only that part."""

    def __init__(self, move: Move) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._move = move

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten.copy_.default and args[0].is_cuda and torch.is_tensor(args[1]):
            target, source = args[:2]
            if source.is_cpu:
                return target.copy_(self._move(source.contiguous(), target.device))
        return func(*args, **kwargs or {})


class Trace(TorchDispatchMode):
    """Which bytes of a model's parameters were written, and what became of each tensor."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.before = {
            name: (storage_of(it), Span.of(it))
            for name, it in model.named_parameters()
            if not torch.nn.parameter.is_lazy(it) and it.numel()
        }
        self.writes: dict[StorageWeakRef, dict[Span, str | None]] = defaultdict(dict)
        """With the name of the tensor that each write came from, if that is known."""
        self.padding: dict[StorageWeakRef, set[Span]] = defaultdict(set)
        """Those writes that only filled in a constant."""
        self.sizes: dict[str, int] = {}
        self.copied: Counter[str] = Counter()
        """How many elements of each tensor that the model looked at were taken."""
        self.rewritten: set[str] = set()
        """The tensors that the model changed in place."""
        self.latest = ""

    def tag(self, weights: Iterable[Named]) -> Iterator[Named]:
        for name, tensor in weights:
            self.sizes[name], self.latest = tensor.numel(), name
            setattr(tensor, _TAG, name)
            yield name, tensor
            del tensor  # Drop it now, or it would stay alive while the next is awaited.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operation = func(*args, **kwargs or {}), func.overloadpacket
        keeps = func.is_view or operation in _KEEPS_ELEMENTS
        source = None
        for tensor in _tensors(args):
            if (name := getattr(tensor, _TAG, None)) is None:
                continue
            source = self.latest = name
            if keeps:
                self.copied[name] += 0
                for made in _tensors([result]):
                    setattr(made, _TAG, name)
            else:  # What any operation but a copy takes cannot be counted, so it counts as all.
                self.copied[name] += (
                    tensor.numel() if operation is _aten.copy_ else self.sizes[name]
                )
                if tensor is args[0] and func._schema.is_mutable:
                    self.rewritten.add(name)
        overwrites = operation in _OVERWRITES or operation is _aten._foreach_copy_
        for target in _tensors([args[0] if overwrites else (kwargs or {}).get("out")]):
            if target.numel():
                storage, span = storage_of(target), Span.of(target)
                self.writes[storage][span] = source
                if operation in _FILLS and target.numel() > 1:
                    self.padding[storage].add(span)
                else:
                    self.padding[storage].discard(span)
        return result


def storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    """Unlike an address, it is never given to another tensor."""
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]


def _tensors(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
