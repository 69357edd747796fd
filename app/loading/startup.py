"""The models that a daemon starts with: those of its flags, and those left in `--state-dir`."""

import asyncio
import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from streamer.errors import BudgetError, NotAllowedError, SourceError, StreamerError

from ..logs import event
from ..schema import LoadRequest
from ..store.evictor import Evictor
from ..store.follow import Follow
from ..store.model import Alias
from ..store.registry import Registry, log_move
from ..store.state import Adopted, StateDir, discarded
from .allow import AllowGuard
from .loader import Loader

# Values of `Alias.order` below those of requests, so that a late retry takes no client's name.
_ADOPTED, _PRELOADED = -1, 0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0
_LOOK_SECONDS = 0.1


@dataclass
class _Preload:
    request: LoadRequest
    served: asyncio.Event = field(default_factory=asyncio.Event)
    error: str | None = None


class Preloads:
    def __init__(self, requests: Sequence[LoadRequest], loader: Loader) -> None:
        self._loader, self._registry = loader, loader.registry
        self._preloads = [_Preload(request) for request in requests]
        self._slots = asyncio.Semaphore(loader.max_loads)

    @property
    def waiting(self) -> list[tuple[LoadRequest, str | None]]:
        """Those that are not ready, each with the reason why its last attempt failed, if any."""
        return [(it.request, it.error) for it in self._preloads if not it.served.is_set()]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as attempts:
            for preload in self._preloads:
                serve = (
                    self._wait_for_version if preload.request.follow else self._load_with_retries
                )
                attempts.create_task(serve(preload))
            for preload in self._preloads:
                await preload.served.wait()
            event("ready")

    async def _wait_for_version(self, preload: _Preload) -> None:
        """`Followers` does the loading. An adopted version will do once that has tried."""
        name, registry = preload.request.name or "", self._registry
        while (follow := registry.follows.get(name)) and not (
            follow.tried.is_set() and registry.aliases.holder(name)
        ):
            empty = None if follow.newest else "its channel has no version yet"
            preload.error = follow.error.message if follow.error else empty
            await asyncio.sleep(_LOOK_SECONDS)
        if holder := registry.aliases.holder(name):
            await holder.wait_until_whole()
        preload.served.set()

    async def _load_with_retries(self, preload: _Preload) -> None:
        """Never give up, since a store may come back, or the file may yet appear."""
        request, pause, reached, serving_adopted = preload.request, _FIRST_PAUSE, False, False
        while not self._registry.overtaker(request.name, _PRELOADED):
            if serving_adopted and not self._adopted_for(request):
                break  # A client has replaced or unloaded that name meanwhile.
            try:
                async with self._slots:
                    alias = await self._loader.start(request, _PRELOADED)
                    # If the load fails from here on, the adopted model is out of date.
                    reached, preload.error = True, None
                    await alias.wait_until_ready()
                self._registry.unpin(self._adopted_for(request))
                await alias.wait_until_whole()
                break
            except StreamerError as error:
                preload.error = str(error)
                down = isinstance(error, SourceError) and not isinstance(error, NotAllowedError)
                if isinstance(error, BudgetError):
                    # Let the next attempt evict the adopted model, to make room for its successor.
                    self._registry.unpin(self._adopted_for(request))
                    serving_adopted = False
                elif down and not (reached or serving_adopted) and self._adopted_for(request):
                    # While the source is unreachable, serve what an earlier daemon loaded from it.
                    serving_adopted = True
                    event(
                        "preload_adopted",
                        logging.WARNING,
                        name=request.name,
                        source=request.redacted,
                    )
                    preload.served.set()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        preload.served.set()

    def _adopted_for(self, request: LoadRequest) -> list[Alias]:
        """What an earlier daemon pinned from that source, and no load has confirmed since."""
        aliases = self._registry.aliases
        named = aliases.named(request.name) if request.name else aliases
        adopted = (it for it in named if it.order == _ADOPTED and it.pinned)
        return [alias for alias in adopted if alias.matches(request)]


async def adopt(
    state: StateDir, evictor: Evictor, guard: AllowGuard, preloads: Sequence[LoadRequest]
) -> None:
    """Take over an earlier daemon's models, and keep the state folder current from here on."""
    registry, budget, started = evictor.registry, evictor.budget, time.perf_counter()
    found, strays = await state.read()
    registry.refreshes, registry.history = state.refreshes, state.history
    registry.follows = state.follows
    flagged = {request.name: request for request in preloads}
    for name, follow in list(state.follows.items()):
        flag = flagged.get(name)
        if (flag or follow.flagged) and not (flag and flag.follow and _same_source(flag, follow)):
            del state.follows[name]
    for adopted in found:
        model, source = adopted.model, adopted.model.info.source
        assert model.allocation is not None
        try:
            sources = [source] if isinstance(source, str) else source
            for name in () if model.info.was_uploaded else sources:
                guard.check_source(name)
        except NotAllowedError as error:
            discarded(error)
            _log_lost(adopted, ())
            strays.append(model.allocation)
            continue
        budget.add(model.allocation)
        names = _names_to_adopt(adopted, preloads)
        _log_lost(adopted, names)
        previous = [name for name, it in state.kept.items() if it is model]
        if not names and (adopted.names or not previous):
            names = {model.id: False}  # It keeps its id at least.
        for name in [*names, *previous]:
            alias = Alias(name=name, model=model, order=_ADOPTED, pinned=names.get(name, False))
            alias.kept = name not in names
            if (files := state.files.get((model, name))) and not files.owners:
                budget.add(files.allocation)
            registry.give_files(alias, files)
            registry.adopt(alias)
        event("adopted", id=model.id, names=list(names), bytes=model.info.bytes)
    strays += {it.allocation for it in state.files.values() if not it.owners}
    for name in state.kept.keys() - registry.aliases.names:
        registry.drop_previous(name)
    state.files, state.kept, kept = {}, {}, len(registry.models)
    registry.saver.write = partial(state.write, preloads)
    registry.save()
    await registry.wait_until_saved()
    for stray in strays:
        budget.add(stray)
        budget.release(stray)
    await budget.wait_until_freed()
    evictor.trim_host()
    seconds = round(time.perf_counter() - started, 4)
    event("state_read", adopted=kept, discarded=len(strays), seconds=seconds)


def follow_flags(registry: Registry, requests: Sequence[LoadRequest]) -> None:
    """Put the names of `--follow` in the registry. A rollback from before a restart still holds."""
    for request in requests:
        assert request.name is not None
        new = Follow(name=request.name, request=request, order=_PRELOADED)
        follow = registry.follows.setdefault(request.name, new)
        follow.request, follow.flagged = request, True
    registry.save()


def _same_source(flag: LoadRequest, follow: Follow) -> bool:
    return flag.redacted == follow.request.redacted


def _log_lost(adopted: Adopted, kept: Iterable[str]) -> None:
    for name in sorted(adopted.names.keys() - kept):
        log_move(name, adopted.model.id, None, logging.WARNING)


def _names_to_adopt(adopted: Adopted, preloads: Sequence[LoadRequest]) -> dict[str, bool]:
    """An adopted model's names and pins under this daemon's flags."""
    model, names = adopted.model, {}
    for name, pinned in adopted.names.items():
        if any(map(Alias(name=name, model=model, order=_ADOPTED).matches, preloads)):
            names[name] = pinned
        # Drop a name that is now preloaded from elsewhere, or a client could get its old weights.
        elif all(request.name != name for request in preloads):
            names[name] = pinned and name not in adopted.preloaded
    return names
