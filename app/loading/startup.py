"""The models that a daemon starts with: those of `--preload`, and those left in `--state-dir`."""

import asyncio
import logging
import time
from collections.abc import Sequence
from functools import partial

from streamer.errors import BudgetError, NotAllowedError, SourceError, StreamerError

from ..logs import event
from ..schema import LoadRequest
from ..store.evictor import Evictor
from ..store.model import Alias
from ..store.state import Adopted, StateDir, discarded
from .allow import AllowGuard
from .loader import Loader

# Values of `Alias.order` below those of requests, so that a late retry takes no client's name.
_ADOPTED, _PRELOADED = -1, 0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0


class Preloads:
    def __init__(self, requests: Sequence[LoadRequest], loader: Loader) -> None:
        self._loader, self._registry = loader, loader.registry
        self._preloads = [(request, asyncio.Event()) for request in requests]

    @property
    def waiting(self) -> int:
        return sum(not served.is_set() for _, served in self._preloads)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as attempts:
            for request, served in self._preloads:
                attempts.create_task(self._load_with_retries(request, served))
            for _, served in self._preloads:
                await served.wait()
            event("ready")

    async def _load_with_retries(self, request: LoadRequest, served: asyncio.Event) -> None:
        """Never give up, since a store may come back, or the file may yet appear."""
        pause, reached, serving_adopted = _FIRST_PAUSE, False, False
        while not self._registry.overtaker(request.name, _PRELOADED):
            if serving_adopted and not self._adopted_for(request):
                break  # A client has replaced or unloaded that name meanwhile.
            try:
                alias = await self._loader.start(request, _PRELOADED)
                reached = True  # If the load fails from here on, the adopted model is out of date.
                await alias.wait_until_ready()
                self._registry.unpin(self._adopted_for(request))
                break
            except BudgetError:
                # Let the next attempt evict the adopted model, to make room for its successor.
                self._registry.unpin(self._adopted_for(request))
                serving_adopted = False
            except StreamerError as error:
                # While the source is unreachable, serve what an earlier daemon loaded from it.
                down = isinstance(error, SourceError) and not isinstance(error, NotAllowedError)
                if down and not (reached or serving_adopted) and self._adopted_for(request):
                    serving_adopted = True
                    event("preload_adopted", logging.WARNING, source=request.redacted)
                    served.set()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        served.set()

    def _adopted_for(self, request: LoadRequest) -> list[Alias]:
        """What an earlier daemon pinned from that source, and no load has confirmed since."""
        adopted = (it for it in self._registry.aliases if it.order == _ADOPTED and it.pinned)
        return [alias for alias in adopted if alias.matches(request)]


async def adopt(
    state: StateDir, evictor: Evictor, guard: AllowGuard, preloads: Sequence[LoadRequest]
) -> None:
    """Take over an earlier daemon's models, and keep the state folder current from here on."""
    registry, budget, started = evictor.registry, evictor.budget, time.perf_counter()
    found, strays = await state.read()
    for adopted in found:
        model, source = adopted.model, adopted.model.info.source
        assert model.allocation is not None
        try:
            for name in [source] if isinstance(source, str) else source:
                guard.check_source(name)
        except NotAllowedError as error:
            discarded(error)
            strays.append(model.allocation)
            continue
        budget.add(model.allocation)
        names = _names_to_adopt(adopted, preloads)
        for name, pinned in names.items():
            registry.add_alias(model, name, _ADOPTED, pinned)
        event("adopted", id=model.id, names=list(names), bytes=model.info.bytes)
    kept = len(registry.models)
    registry.write_state = partial(state.write, preloads)
    registry.save()
    await registry.wait_until_saved()
    for stray in strays:
        budget.add(stray)
        budget.release(stray)
    await budget.wait_until_freed()
    evictor.trim_host()
    seconds = round(time.perf_counter() - started, 4)
    event("state_read", adopted=kept, discarded=len(strays), seconds=seconds)


def _names_to_adopt(adopted: Adopted, preloads: Sequence[LoadRequest]) -> dict[str, bool]:
    """An adopted model's names and pins under this daemon's flags. It keeps its id at least."""
    model, names = adopted.model, {}
    for name, pinned in adopted.names.items():
        if any(map(Alias(name=name, model=model, order=_ADOPTED).matches, preloads)):
            names[name] = pinned
        # Drop a name that is now preloaded from elsewhere, or a client could get its old weights.
        elif all(request.name != name for request in preloads):
            names[name] = pinned and name not in adopted.preloaded
    return names or {model.id: False}
