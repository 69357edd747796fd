"""Which of a checkpoint's tensors goes to which weight, by the rules of `load_state_dict`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from streamer.devices.tensors import to_torch
from streamer.dtypes import UINT8, from_torch
from streamer.errors import FormatError, OptionError, quote, quote_all
from streamer.formats.index import Index, TensorEntry
from streamer.formats.pieces import trimmed
from streamer.loading.delivery import chosen_by_options
from streamer.loading.options import Options
from streamer.planning.selection import Target, select

from . import hooks
from .state import Weight, converts, identity

Rename = Mapping[str, str | None] | Callable[[str], str | None]


class Report(NamedTuple):
    """As from `load_state_dict`."""

    missing_keys: list[str]
    """What the module has and the checkpoint lacks."""
    unexpected_keys: list[str]
    """What the checkpoint has and the module lacks, by the checkpoint's names."""


@dataclass
class Match:
    """What the checkpoint gives a module, by the module's names."""

    named: dict[str, Target]
    extra_state: dict[str, Any] = field(default_factory=dict)
    """Plain values, with a `Slot` in place of each tensor."""
    defaults: dict[Weight, torch.Tensor] = field(default_factory=dict)
    """What the module's own code gives to weights that the checkpoint lacks."""
    excused: set[str] = field(default_factory=set)
    """Names that this code does not miss."""
    errors: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor of extra state until it is loaded."""

    target: Target


@dataclass
class Matcher:
    module: nn.Module
    weights: Sequence[Weight]
    extra_state: Mapping[str, nn.Module]
    hooked: Sequence[nn.Module]
    rename: Rename | None
    strict: bool
    optional: Sequence[str]
    options: Options

    def match(self, index: Index) -> tuple[Match, Report, Report]:
        """Raise for every difference that the load cannot go on with, all in one message.

        The reports are those from before and after the module's post-hooks have excused names.
        """
        file, found = index.files[0].name, self._by_name(index)
        code = hooks.homes_of_code(self.hooked)
        lazy = [it for it in self.weights if nn.parameter.is_lazy(it.tensor)]
        # torch's own code leaves a state dict that fits as it is.
        foreign = any(not home.startswith("torch.") for home in code)
        if foreign or lazy or (code and any(self._differences(found).values())):
            found = self._after_hooks(index, found)
        if left := [next(iter(it.owners)) for it in lazy if nn.parameter.is_lazy(it.tensor)]:
            raise OptionError(
                f"{quote(left[0])} is lazy, and {file} gives it no shape; call the module once"
            )
        if index.unreadable:
            held = {name for weight in self.weights for name in weight.names}
            wanted = {target.entry.name for name, target in found.named.items() if name in held}
            wanted |= {slot.target.entry.name for slot in slots_of(found.extra_state)}
            asked = {name: why for name, why in index.unreadable.items() if name in wanted}
            select(replace(index, unreadable=asked), replace(self.options.spec, include=None))
        return found, *self._reports(file, found)

    def _by_name(self, index: Index) -> Match:
        # A tensor that cannot be read takes part by name, and matters only if the module wants it.
        if index.unreadable:
            empty = [TensorEntry(n, UINT8, (0,), index.files[0], 0, 0) for n in index.unreadable]
            index = replace(index, entries=[*index.entries, *empty], unreadable={})
        targets = chosen_by_options(index, self.options)
        found = Match(self._renamed(targets))
        for name in self.extra_state.keys() & found.named.keys():
            found.extra_state[name] = Slot(found.named.pop(name))
        if index.plain_values and self.extra_state:
            self._add_plain_values(index, {it.entry.name: it for it in targets}, found)
        return found

    def _add_plain_values(self, index: Index, targets: dict[str, Target], found: Match) -> None:
        def make(kind: str, *arguments: Any) -> object:
            if kind == "tensor":
                return Slot(targets[arguments[0]])
            if kind == "constant":
                return getattr(torch, *arguments)
            return getattr(torch, kind)(*arguments)

        spec = self.options.spec
        for stored, build in index.plain_values.items():
            included = spec.include is None or _matches(stored, spec.include)
            if stored.endswith("_extra_state") and included and not _matches(stored, spec.exclude):
                name = self._name_for(stored)
                if name is not None and name in self.extra_state:
                    found.extra_state[name] = build(make)
        used = {slot.target.entry.name for slot in slots_of(found.extra_state)}
        found.named = {n: it for n, it in found.named.items() if it.entry.name not in used}

    def _renamed(self, targets: Sequence[Target]) -> dict[str, Target]:
        named: dict[str, Target] = {}
        for target in targets:
            if (name := self._name_for(stored := target.entry.name)) is None:
                continue
            if name in named:
                raise OptionError(
                    f"rename turns both {quote(named[name].entry.name)} and {quote(stored)} into "
                    f"{quote(name)}; map one of them to None"
                )
            named[name] = target
        return named

    def _name_for(self, stored: str) -> str | None:
        rename = self.rename
        name = rename(stored) if callable(rename) else (rename or {}).get(stored, stored)
        if name is not None and not isinstance(name, str):
            raise OptionError(f"rename gave {quote(name)} for {quote(stored)}; give a name or None")
        return name

    def _after_hooks(self, index: Index, found: Match) -> Match:
        """`found`, as the module's own loading code changes it."""
        targets: dict[int, Target] = {}
        alive = []  # So that no other object gets the id of a stand-in that the code drops.

        def stand_in(target: Target) -> torch.Tensor:
            entry = target.entry
            alive.append(torch.empty(entry.shape, dtype=to_torch(entry.dtype), device="meta"))
            targets[id(alive[-1])] = target
            return alive[-1]

        def slot_for(tensor: torch.Tensor) -> object:
            return Slot(targets[id(tensor)]) if id(tensor) in targets else tensor

        paths = {
            n: next(iter(w.owners)) for w in self.weights for n in w.names if n not in w.owners
        }
        state = {name: stand_in(target) for name, target in found.named.items()}
        state |= replace_each(Slot, lambda slot: stand_in(slot.target), found.extra_state)
        try:
            done = hooks.rehearse(self.module, self.weights, state, _versions(index, found.named))
        except hooks.NeedsValues as reason:
            if self.options.transform is not None:
                return found  # The transform does that code's work.
            raise OptionError(
                f"the module's own loading code {reason}, which needs values that are not loaded "
                "yet; use module.load_state_dict(streamer.load(source)), or do that code's work "
                "with rename= and transform="
            ) from None
        for name in done.extra_state.keys() - self.extra_state.keys():  # It saves no extra state.
            done.unexpected[name] = done.extra_state.pop(name)
        named = {n: targets[id(it)] for n, it in done.unexpected.items() if id(it) in targets}
        after = Match(named, replace_each(torch.Tensor, slot_for, done.extra_state))
        used: set[str] = set()
        for weight, sources in done.sources.items():
            stored = [targets[id(it)] for it in sources if id(it) in targets]
            # A name that stays with its tensor comes first, for a transform and for messages.
            names = sorted(weight.names, key=lambda name: found.named.get(name) not in stored)
            for name, target in zip(names, stored, strict=False):
                if target.entry.name in used:  # The code gave one tensor to two weights.
                    entry = target.entry._replace(name=f"{target.entry.name} (as {name})")
                    target = target._replace(entry=entry)
                used.add(target.entry.name)
                named[name] = target
            if not (stored or sources[-1].is_meta) and identity(sources[-1]) != identity(
                weight.whole
            ):
                after.defaults[weight] = sources[-1].detach().clone()
        missing = {*done.missing, *(name for name, path in paths.items() if path in done.missing)}
        after.excused = {n for weight in self.weights for n in weight.names} | set(self.extra_state)
        after.excused -= missing
        after.errors = done.errors
        return after

    def _differences(self, found: Match) -> dict[str, list[str]]:
        named, transform = found.named, self.options.transform
        missing = [name for name in self.extra_state if name not in found.extra_state]
        expected, misshapen, mistyped = set(), [], []
        for weight in self.weights:
            expected.update(weight.names)
            present, tensor = [name for name in weight.names if name in named], weight.whole
            if not present:
                missing += weight.names
            for name in present:
                entry = named[name].entry
                if entry.shape == (1,) and not tensor.dim():  # As torch 0.3 saved its scalars.
                    entry = trimmed(entry)._replace(shape=())
                    named[name] = named[name]._replace(entry=entry)
                if entry.shape != tuple(tensor.shape):
                    misshapen.append(f"{name} is {list(entry.shape)}, not {list(tensor.shape)}")
                elif transform is None and not converts(entry.dtype, tensor.dtype):
                    held = from_torch(tensor.dtype)
                    mistyped.append(f"{name} is {entry.dtype.name}, not {held.name}")
        return {
            "missing": [name for name in missing if name not in found.excused],
            "unexpected": [name for name in named if name not in expected],
            "misshapen": misshapen,
            "of a type that cannot be cast": mistyped,
        }

    def _reports(self, file: str, found: Match) -> tuple[Report, Report]:
        faults = self._differences(found)
        missing, unexpected = faults["missing"], faults["unexpected"]
        if self.strict and unexpected:
            is_obsolete = _obsolete_names(self.module, self.weights)
            unexpected = [name for name in unexpected if not is_obsolete(name)]
        listed = Report(missing, [found.named[name].entry.name for name in unexpected])
        if any(report := Report(*map(list, listed))):
            hooks.run_post_hooks(self.hooked, report)
        for kind, names in zip(("missing", "unexpected"), report, strict=True):
            faults[kind] = [n for n in names if self.strict and not _matches(n, self.optional)]
        fix = "build the module from this checkpoint's config"
        if faults["missing"] or faults["unexpected"]:
            fix += ", map names with rename=, excuse some with optional=, or pass strict=False"
        if faults["missing"]:
            fix += (
                "; if the missing ones should be tied, tie them first, as with model.tie_weights()"
            )
        said = [f"{len(each)} {kind}: {quote_all(each)}" for kind, each in faults.items() if each]
        if said := said or [quote(error, 300) for error in found.errors[:3]]:
            raise FormatError(f"{file} does not fit the module: {'; '.join(said)}; {fix}")
        on_meta = [
            it.names for it in self.weights if it.tensor.is_meta and it not in found.defaults
        ]
        if left := [names[0] for names in on_meta if found.named.keys().isdisjoint(names)]:
            raise FormatError(
                f"{file} lacks {quote_all(left)}, which would be left on meta; give those real "
                "values before the load, or load into a submodule that the checkpoint covers"
            )
        return listed, report


def replace_each(kind: type, function: Callable[[Any], object], value: object) -> Any:
    """A copy of nested containers, with `function` applied to everything of this kind in them."""
    # A `torch.Size` would come back as a plain tuple.
    return tree_map_only(kind, function, value, is_leaf=lambda it: type(it) is torch.Size)


def slots_of(extra_state: Mapping[str, object]) -> list[Slot]:
    return [leaf for leaf in tree_leaves(extra_state) if isinstance(leaf, Slot)]


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return name in patterns or any(fnmatchcase(name, pattern) for pattern in patterns)


def _obsolete_names(module: nn.Module, weights: Sequence[Weight]) -> Callable[[str], bool]:
    """Tells the names of buffers that old checkpoints store, and that the module now computes."""

    def ending(path: str) -> tuple[str, ...]:
        return tuple(path.split(".")[-2:])  # A buffer may have moved, as rotary tables did.

    endings = {ending(path) for weight in weights if not weight.names for path in weight.owners}
    # A transformers model lists those that it no longer has at all.
    patterns = [
        pattern
        for owner in module.modules()
        for pattern in getattr(owner, "_keys_to_ignore_on_load_unexpected", None) or ()
    ]
    return lambda name: ending(name) in endings or any(re.search(it, name) for it in patterns)


def _versions(index: Index, named: Mapping[str, Target]) -> dict[str, Any]:
    """The `_metadata` of the checkpoint's state dicts, by the module's names for its parts."""
    stored: dict[str, Any] = {}
    for name, build in index.plain_values.items():
        if name.endswith("_metadata") and isinstance(table := build(lambda *_: None), dict):
            prefix = name.removesuffix("_metadata")
            stored |= {f"{prefix}{path}".removesuffix("."): it for path, it in table.items()}
    versions = dict(stored)
    for name, target in named.items():  # Follow `rename`, from each tensor up through its owners.
        ours, theirs = name.split("."), target.entry.name.split(".")
        pairs = zip(ours[::-1], theirs[::-1], strict=False)
        for cut in range(1, 1 + len(list(takewhile(lambda it: it[0] == it[1], pairs)))):
            versions[".".join(ours[:-cut])] = stored.get(".".join(theirs[:-cut]), {})
    return versions
