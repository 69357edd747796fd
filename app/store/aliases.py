"""The daemon's aliases, indexed so that no request has to look through them all."""

from collections.abc import Iterator

from .model import Alias, Model


class Aliases:
    """They stay in the order in which they were added. Every lookup returns a new list."""

    def __init__(self) -> None:
        self._all: dict[Alias, None] = {}
        self._by_model: dict[Model, dict[Alias, None]] = {}
        self._by_name: dict[str, list[Alias]] = {}
        self._by_id: dict[str, list[Model]] = {}

    def __iter__(self) -> Iterator[Alias]:
        return iter(self._all)

    @property
    def models(self) -> list[Model]:
        return list(self._by_model)

    def named(self, name: str | None) -> list[Alias]:
        return list(self._by_name.get(name or "", ()))

    def of(self, model: Model) -> list[Alias]:
        return list(self._by_model.get(model, ()))

    def count(self, model: Model) -> int:
        return len(self._by_model.get(model, ()))

    def models_with_id(self, model_id: str | None) -> list[Model]:
        """At most one of them has not failed."""
        return list(self._by_id.get(model_id or "", ()))

    def add(self, alias: Alias) -> None:
        if alias.model not in self._by_model:
            self._by_id.setdefault(alias.model.id, []).append(alias.model)
        self._all[alias] = self._by_model.setdefault(alias.model, {})[alias] = None
        self._by_name.setdefault(alias.name, []).append(alias)

    def remove(self, alias: Alias) -> None:
        model = alias.model
        del self._all[alias], self._by_model[model][alias]
        self._by_name[alias.name].remove(alias)
        if not self._by_name[alias.name]:
            del self._by_name[alias.name]
        if not self._by_model[model]:
            del self._by_model[model]
            self._by_id[model.id].remove(model)
            if not self._by_id[model.id]:
                del self._by_id[model.id]
