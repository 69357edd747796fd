"""Learning, from the headers alone, what a module's own loading code does with a checkpoint.

A module may override `_load_from_state_dict`, or have hooks, to rename old keys, drop some, or
give defaults. That code is run on stand-ins, and each copy into a weight is noted but not made.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .state import Weight, identity

# What leaves a tensor's values as they are, or casts them as the load will.
_SAME_VALUES = {"clone", "contiguous", "cpu", "cuda", "data", "detach", "float", "to", "type_as"}
_NO_VALUES = {
    *("shape", "size", "dim", "ndim", "numel", "__len__", "__hash__", "__repr__", "__format__"),
    *("dtype", "is_floating_point", "device", "is_cuda", "layout", "requires_grad"),
}
_COPIES = ("copy_", "module_load")
_NOT_SWAPPED = "streamer fills it later"


class NeedsValues(BaseException):
    """The code computes with a tensor. It is no `Exception`, since torch would catch that."""


@dataclass
class Rehearsal:
    """What the module's code did."""

    sources: defaultdict[Weight, list[torch.Tensor]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """What it copied into each weight: stand-ins, or tensors of its own."""
    extra_state: dict[str, Any] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    unexpected: dict[str, object] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)


def with_loading_code(module: nn.Module) -> list[nn.Module]:
    """The submodules that have an override or hooks, children before their parents."""
    return [
        owner
        for owner in reversed(list(module.modules()))
        if owner._load_state_dict_pre_hooks or owner._load_state_dict_post_hooks or _override(owner)
    ]


def homes_of_code(owners: Sequence[nn.Module]) -> set[str]:
    """The Python modules that define their overrides and pre-hooks."""
    code = [it for m in owners for it in (*_override(m), *m._load_state_dict_pre_hooks.values())]
    return set(map(_home, filter(_matters, code)))


def run_post_hooks(owners: Sequence[nn.Module], keys: object) -> None:
    """They may take names out of `keys`."""
    for owner in owners:
        for hook in filter(_matters, list(owner._load_state_dict_post_hooks.values())):
            hook(owner, keys)


def rehearse(
    module: nn.Module,
    weights: Sequence[Weight],
    state: dict[str, Any],
    versions: Mapping[str, Any],
) -> Rehearsal:
    """`state` holds stand-ins on `meta`. `versions` is a state dict's `_metadata`."""
    result = Rehearsal()

    def load(owner: nn.Module, state: dict[str, Any], prefix: str) -> None:
        unexpected: list[str] = []
        arguments = (dict(versions.get(prefix[:-1], {})), True, result.missing, unexpected)
        with ExitStack() as undo:
            key = f"{prefix}_extra_state"
            vars(owner)["set_extra_state"] = partial(result.extra_state.__setitem__, key)
            undo.callback(vars(owner).pop, "set_extra_state")
            owner._load_from_state_dict(state, prefix, *arguments, result.errors)
        result.unexpected |= {key: state.get(key) for key in unexpected}
        for attribute, held in [*owner._parameters.items(), *owner._buffers.items()]:
            given = state.get(prefix + attribute)
            is_stored = mode.stands_in(given) and prefix + attribute not in unexpected
            if held is not None and is_stored and given.shape != held.shape:  # type: ignore[union-attr]
                mode.note(held, given)  # torch has not copied it, and the caller reports why.
        parts: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in state.items():
            if key.startswith(prefix):
                parts[key[len(prefix) :].partition(".")[0]][key] = value
        for name, child in owner._modules.items():
            if child is not None:
                load(child, parts[name], f"{prefix}{name}.")

    with _keeping_tensors(module), _Noting(weights, state, result) as mode:
        load(module, state, "")
    result.errors = [error for error in result.errors if _NOT_SWAPPED not in error]
    return result


class _Noting(TorchFunctionMode):
    """Notes copies into weights, and stops any use of values that have not been loaded yet."""

    def __init__(self, weights: Sequence[Weight], state: object, result: Rehearsal) -> None:
        super().__init__()
        self._sources = result.sources
        self._stand_ins = {id(it): it for it in tree_leaves(state) if torch.is_tensor(it)}
        self._scalars: list[torch.Tensor] = []  # Kept, so that their ids stay their own.
        self._weights: dict[object, Weight] = {identity(it.whole): it for it in weights}
        self._weights |= {id(getattr(*at)): it for it in weights for at in it.owners.values()}

    def stands_in(self, value: object) -> bool:
        return id(value) in self._stand_ins

    def note(self, held: torch.Tensor, given: Any) -> bool:
        """Returns whether `held` is a weight."""
        given = self._stand_ins.get(id(given), given)
        if (weight := self._weight(held)) and all(it is not given for it in self._sources[weight]):
            self._sources[weight].append(given)
        return weight is not None

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")  # type: ignore[attr-defined]
        if name == "is_meta":  # Every tensor here is about to have values.
            return False
        if name in _NO_VALUES:
            return func(*args, **kwargs or {})
        if name in _COPIES and len(args) > 1 and self.note(*args[:2]):
            if name == "module_load":  # torch would swap the result in.
                raise RuntimeError(_NOT_SWAPPED)
            return args[0]
        if args and self.stands_in(args[0]):
            if name in _SAME_VALUES:
                return args[0]
            if name == "__getitem__" and args[0].shape == (1,) and str(args[1]) == "0":
                self._scalars.append(scalar := args[0][0])
                self._stand_ins[id(scalar)] = self._stand_ins[id(args[0])]
                return scalar
        for value in filter(torch.is_tensor, tree_leaves((args, kwargs))):
            awaited = name not in ("data", "detach") and self._weight(value) in self._sources
            if self.stands_in(value) or awaited:
                raise NeedsValues(f"calls {name}")
        return func(*args, **kwargs or {})

    def _weight(self, tensor: torch.Tensor) -> Weight | None:
        return self._weights.get(id(tensor)) or self._weights.get(identity(tensor))


@contextmanager
def _keeping_tensors(module: nn.Module) -> Iterator[None]:
    """Undo and refuse any assignment of a tensor, which the load would not fill."""
    tables: list[Any] = [t for m in module.modules() for t in (vars(m), m._parameters, m._buffers)]
    copies, assigned = list(map(dict, tables)), []
    try:
        yield
    finally:
        for table, before in zip(tables, copies, strict=True):
            new = [n for n, it in table.items() if torch.is_tensor(it) and it is not before.get(n)]
            if new:
                assigned += new
                table.clear()
                table.update(before)
    if assigned:
        raise NeedsValues(f"assigns {assigned[0]}")


def _override(owner: nn.Module) -> tuple[object, ...]:
    function = type(owner)._load_from_state_dict
    return () if function is nn.Module._load_from_state_dict else (function,)


def _home(function: object) -> str:
    return getattr(function, "__module__", None) or ""


def _matters(function: object) -> bool:
    """The hooks of FSDP and of activation checkpointing do what the load does by itself."""
    return not _home(function).startswith("torch.distributed.")
