"""Finding models by name or id, and waiting for them. Nothing here changes one."""

from collections import Counter
from dataclasses import replace

from streamer.errors import (
    ConflictError,
    OptionError,
    UnknownModelError,
    error_for,
    quote,
    quote_all,
)
from streamer.protocol.status import ModelStatus

from .aliases import Aliases
from .follow import Follow
from .history import History
from .model import Alias, Files, Model, PendingRequest
from .refreshes import Refreshes, family_of


class Catalog:
    """The tables, which `Registry` changes."""

    def __init__(self) -> None:
        self.aliases = Aliases()
        self.refreshes = Refreshes()
        self.history = History()
        self.follows: dict[str, Follow] = {}
        self.writers: dict[str, str] = {}
        """By name: the token of the publisher that has claimed it."""
        self.pending_requests: list[PendingRequest] = []

    @property
    def models(self) -> list[Model]:
        return self.aliases.models

    def listed(self) -> list[Alias]:
        """An id gets a row of its own only if it is pinned, or if its model has no other name."""
        count = self.aliases.count
        names = (it for it in self.aliases if not it.kept)
        return [it for it in names if not it.is_id or it.pinned or count(it.model) == 1]

    def status(self, alias: Alias) -> ModelStatus:
        status, name = alias.status(), alias.name
        kept, follow = self.aliases.kept.get(name), self.follows.get(name)
        if alias.kept or not (kept or follow):
            return status
        following = follow.status(self.aliases.holder(name)) if follow else None
        return replace(status, previous=kept.model.id if kept else None, following=following)

    def is_expected(self, name: str) -> bool:
        """Whether it has weights, or something is under way that may give it some."""
        is_fed = name in self.follows or name in self.writers
        return is_fed or bool(self.lookup(name) or self._pending_for(name))

    def live(self, model_id: str) -> Model | None:
        return next((m for m in self.aliases.models_with_id(model_id) if m.state != "failed"), None)

    def is_movable(self, model: Model) -> bool:
        """Whether it is ready, idle, unpinned, and not the version that a followed name serves."""
        aliases = self.aliases.of(model)
        if not aliases or not model.allocation or any(alias.pinned for alias in aliases):
            return False
        is_followed = any(it.name in self.follows and not it.kept for it in aliases)
        return not (is_followed or model.allocation.in_use)

    def stale_copies(self, model: Model) -> list[Model]:
        """The models of the same files and options, from before the refresh that it follows."""
        if not model.freshness:
            return []
        family = (it for it in self.models if family_of(it.id) == family_of(model.id))
        return [it for it in family if it.freshness < model.freshness and it.state != "failed"]

    def lookup(self, name: str) -> list[Alias]:
        by_id = [it for model in self.aliases.models_with_id(name) for it in self.aliases.of(model)]
        return by_id or self.aliases.named(name)

    def find(self, name: str) -> Alias:
        """By name or by id: the ready alias if there is one, or else the latest."""
        found = self._require(name)
        return max(found, key=lambda it: (it.model.state == "ready", not it.kept, it.order))

    def latest(self, name: str) -> Alias:
        """By name or by id: the latest request's alias, preferring a model that has not failed."""
        alive = self.live(name)
        return max(self._require(name), key=lambda it: (it.model is alive, not it.kept, it.order))

    async def when_admitted(self, name: str) -> Alias:
        """As `find`, once a load that is under way for the name has read its headers."""
        while (follow := self.follows.get(name)) and not self.aliases.holder(name):
            if follow.tried.is_set():
                if follow.error and not self.lookup(name):
                    raise error_for(follow.error.code, follow.error.message)
                break
            await follow.tried.wait()
        while (pending := self._pending_for(name)) and not self.lookup(name):
            await pending[0].ended.wait()
        return self.find(name)

    async def when_ready(self, name: str) -> Alias:
        await self.when_admitted(name)
        while (alias := self.find(name)).model.state != "ready":
            await alias.ended.wait()
            if not self.outlives_alias(name, alias):
                await alias.wait_until_ready()
        return alias

    def outlives_alias(self, name: str, alias: Alias) -> bool:
        """Whether `name` is the id of a model that goes on loading, without this alias."""
        return alias.cancelled and self.live(name) is alias.model

    def files_for(self, name: str, found: Alias) -> Files | None:
        """A name has only its own. An id has those of any name of its model."""
        others = self.aliases.of(found.model) if name == found.model.id else []
        return next((it.files for it in (found, *others) if it.files), None)

    def overtaker(self, name: str | None, order: int) -> str | None:
        """The id of the ready model that a later request has put under a name."""
        later = (it.model for it in self.aliases.named(name) if it.order > order)
        return next((model.id for model in later if model.state == "ready"), None)

    def require_nameable(self, request: PendingRequest, model_id: str) -> None:
        self.require_not_id(request.name, model_id)
        if request.overtaken_by not in (None, model_id):
            raise ConflictError(
                f"a later request has given {quote(request.name)} to the model "
                f"{request.overtaken_by}; load again to take the name back"
            )

    def require_not_id(self, name: str | None, own_id: str | None = None) -> None:
        if name != own_id and self.aliases.models_with_id(name):
            raise OptionError(f"{quote(name)} is another model's id; choose another name")

    def _require_unused(self, name: str, aliases: list[Alias]) -> None:
        # Whoever loaded a model without a name unloads it by id, and may not know of its names.
        pinned = [
            it.name for it in aliases if it.pinned and it.name != name and it.model.used_unnamed
        ]
        if pinned:
            raise ConflictError(
                f"the model {name} is pinned as {quote_all(pinned)}; unload it by that name, "
                "or force it"
            )
        for model, count in Counter(it.model for it in aliases if not it.kept).items():
            if model.clients and count == self.aliases.count(model):
                raise ConflictError(
                    f"{quote(name)} has {model.clients} attached clients; let them drop their "
                    "tensors, or force it (they keep what they have)"
                )

    def _pending_for(self, name: str) -> list[PendingRequest]:
        return [request for request in self.pending_requests if request.name == name]

    def _require(self, name: str) -> list[Alias]:
        if aliases := self.lookup(name):
            return aliases
        raise UnknownModelError(f"no model is called {quote(name)}; see `streamer ls`")
