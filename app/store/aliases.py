"""The daemon's aliases, indexed so that no request has to look through them all."""

from collections import Counter
from collections.abc import Iterator, KeysView

from .model import Alias, Model


class Aliases:
    """They stay in the order in which they were added. Every lookup returns a new list.

    One that is `kept` holds its model, but no longer answers to its name or counts as one.
    """

    def __init__(self) -> None:
        self._all: dict[Alias, None] = {}
        self._by_model: dict[Model, dict[Alias, None]] = {}
        self._by_name: dict[str, list[Alias]] = {}
        self._by_id: dict[str, list[Model]] = {}
        self._counts: Counter[Model] = Counter()
        self.kept: dict[str, Alias] = {}

    def __contains__(self, alias: object) -> bool:
        return alias in self._all

    def __iter__(self) -> Iterator[Alias]:
        return iter(self._all)

    @property
    def models(self) -> list[Model]:
        return list(self._by_model)

    @property
    def names(self) -> KeysView[str]:
        return self._by_name.keys()

    def holder(self, name: str) -> Alias | None:
        """The one alias of that name whose model is ready."""
        return next((it for it in self.named(name) if it.model.state == "ready"), None)

    def named(self, name: str | None) -> list[Alias]:
        return list(self._by_name.get(name or "", ()))

    def of(self, model: Model) -> list[Alias]:
        return list(self._by_model.get(model, ()))

    def count(self, model: Model) -> int:
        return self._counts[model]

    def models_with_id(self, model_id: str | None) -> list[Model]:
        """At most one of them has not failed."""
        return list(self._by_id.get(model_id or "", ()))

    def add(self, alias: Alias) -> None:
        if alias.model not in self._by_model:
            self._by_id.setdefault(alias.model.id, []).append(alias.model)
        self._all[alias] = self._by_model.setdefault(alias.model, {})[alias] = None
        if alias.kept:
            self.kept[alias.name] = alias
        else:
            self._by_name.setdefault(alias.name, []).append(alias)
            self._counts[alias.model] += 1

    def keep(self, alias: Alias) -> None:
        self.remove(alias)
        alias.kept, alias.pinned = True, False
        self.add(alias)

    def remove(self, alias: Alias) -> None:
        model = alias.model
        del self._all[alias], self._by_model[model][alias]
        if alias.kept:
            del self.kept[alias.name]
        else:
            self._counts[model] -= 1
            self._by_name[alias.name].remove(alias)
            if not self._by_name[alias.name]:
                del self._by_name[alias.name]
        if not self._by_model[model]:
            del self._by_model[model], self._counts[model]
            self._by_id[model.id].remove(model)
            if not self._by_id[model.id]:
                del self._by_id[model.id]
