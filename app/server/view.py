"""The registry as one token sees it."""

from dataclasses import replace
from typing import Annotated, TypeVar

from fastapi import Depends, Request

from streamer.errors import BudgetError, ConflictError, StreamerError, error_for, quote
from streamer.protocol.status import Failure, Following, ModelStatus

from ..store.model import Alias, Files, Model, NamesOthers
from ..store.registry import Registry
from .rights import ID, Rights

Sources = TypeVar("Sources", bound=str | list[str])

VIEW = "streamer.view"
"""Its key in a request's ASGI scope."""
_HIDDEN = "(hidden)"
_NO_ROOM = "the daemon has no room for it; unload a model, load less, or ask for a larger budget"


class View(Registry):
    """Shares the registry's tables, but finds only the token's names, and the ids of their models.

    Teams that load the same files share one model. So whatever belongs to a model, and not to one
    of its names, goes through the `shown` methods. Use it to look and to unload, and not to load.
    """

    def __init__(self, registry: Registry, rights: Rights) -> None:
        vars(self).update(vars(registry))
        self.rights, self._whole = rights, registry

    def own(self, name_or_id: str) -> str:
        """As `Rights.own_name`. Another's id gets the same error as one that nothing has."""
        if self.rights.has_all_names or not ID.fullmatch(name_or_id):
            return self.rights.own_name(name_or_id)
        if not self.rights.has_name(name_or_id):
            self._require(name_or_id)
        return name_or_id

    @property
    def models(self) -> list[Model]:
        return [it for it in self._whole.models if self._aliases_of(it)]

    def lookup(self, name: str) -> list[Alias]:
        return [it for it in self._whole.lookup(name) if self.rights.has_name(it.name)]

    def listed(self) -> list[Alias]:
        return [it for it in self._whole.listed() if self.rights.has_name(it.name)]

    def live(self, model_id: str) -> Model | None:
        model = self._whole.live(model_id)
        return model if model and self._aliases_of(model) else None

    def files_for(self, name: str, found: Alias) -> Files | None:
        others = self._aliases_of(found.model) if name == found.model.id else []
        return next((it.files for it in (found, *others) if it.files), None)

    def status(self, alias: Alias) -> ModelStatus:
        return self.shown_status(self._whole.status(alias))

    def memory(self) -> dict[str, dict[str, int] | None]:
        """As `MemoryBudget.by_tier`, but only the token's own weights count as used."""
        tiers = self.budget.by_tier()
        for tier, use in () if self.rights.has_all_names else tiers.items():
            if use:
                held = (it for it in self.models if it.tier == tier and not it.error)
                use["used"] = sum(it.info.bytes for it in held)
                use.pop("reserve", None)  # Its changes would show the others' loads.
        return tiers

    def following(self) -> dict[str, Following]:
        return {
            name: self.shown_following(follow.status(self.aliases.holder(name)))
            for name, follow in self.follows.items()
            if self.rights.has_name(name)
        }

    def clients_of(self, model: Model) -> int:
        if self.rights.has_all_names:
            return model.clients
        return sum(it.leases for it in self._aliases_of(model))

    def has_sources(self, source: str | list[str]) -> bool:
        return all(map(self._has_source, [source] if isinstance(source, str) else source))

    def shown_status(self, status: ModelStatus) -> ModelStatus:
        if self.rights.reach is None:
            return status
        model = self.live(status.id)
        return replace(
            status,
            source=self.shown_source(status.source),
            clients=self.clients_of(model) if model else 0,
            warnings=tuple(it for it in status.warnings if not isinstance(it, NamesOthers)),
            error=status.error and self.shown_failure(status.error),
            following=status.following and self.shown_following(status.following),
        )

    def shown_source(self, source: Sources) -> Sources | str:
        """A model has the source of whoever loaded it first, which may be a folder of their own."""
        return source if self.has_sources(source) else _HIDDEN

    def shown_following(self, following: Following) -> Following:
        error = following.error and self.shown_failure(following.error)
        return replace(following, channel=self.shown_source(following.channel), error=error)

    def shown_failure(self, failure: Failure) -> Failure:
        """A refusal for lack of room says how much the other names hold."""
        is_telling = failure.code == BudgetError.code and not self.rights.has_all_names
        return replace(failure, message=_NO_ROOM) if is_telling else failure

    def shown_error(self, error: StreamerError) -> StreamerError:
        failure = Failure(code=error.code, message=str(error))
        return error_for(failure.code, self.shown_failure(failure).message)

    def _has_source(self, source: str) -> bool:
        if source.startswith("streamer://"):
            return self.rights.has_name(source.removeprefix("streamer://"))
        return self.rights.has_source(source)

    def _aliases_of(self, model: Model) -> list[Alias]:
        return [it for it in self.aliases.of(model) if self.rights.has_name(it.name)]

    def _require_unused(self, name: str, aliases: list[Alias]) -> None:
        """The answer must not depend on other names, or on their clients."""
        if self.rights.has_all_names:
            return super()._require_unused(name, aliases)
        for model in {it.model for it in aliases if not it.kept}:
            is_last = all(it in aliases or it.kept for it in self._aliases_of(model))
            if is_last and (clients := self.clients_of(model)):
                raise ConflictError(
                    f"{quote(name)} has {clients} attached clients; let them drop their tensors, "
                    "or force it (they keep what they have)"
                )


async def _view_of(request: Request) -> View:
    view: View = request.scope[VIEW]
    return view


Seen = Annotated[View, Depends(_view_of)]
"""A handler's parameter, through which it must look at the models."""
