"""`--preload`: the models that the daemon must hold before it is ready."""

import asyncio
import logging
from collections.abc import Sequence

from streamer.errors import BudgetError, NotAllowedError, SourceError, StreamerError

from ..logs import event
from ..schema import LoadRequest
from ..store.model import Label
from ..store.registry import Registry
from ..store.state import Adopted
from .loader import Loader

ADOPTED = -1
"""The order of an adopted name: before the preloads and every request."""
_PRELOADED = 0
"""Before every request, so that a late retry takes no name from one."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0


class Preloads:
    def __init__(self, requests: Sequence[LoadRequest], loader: Loader, registry: Registry) -> None:
        self._requests = requests
        self._loader = loader
        self._registry = registry
        self._served = [asyncio.Event() for _ in requests]

    @property
    def waiting(self) -> int:
        return sum(not served.is_set() for served in self._served)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as attempts:
            for request, served in zip(self._requests, self._served, strict=True):
                attempts.create_task(self._insist(request, served))
            for served in self._served:
                await served.wait()
            event("ready")

    async def _insist(self, request: LoadRequest, served: asyncio.Event) -> None:
        """A store may come back and a volume may fill, so never give up."""
        pause, reached, standing_in = _FIRST_PAUSE, False, False
        while not self._registry.overtaker(request.name, _PRELOADED):
            if standing_in and not self._adopted_for(request):
                break  # A request has dealt with that name meanwhile.
            try:
                label = await self._loader.start(request, _PRELOADED)
                reached = True  # Whatever fails now, the adopted model is not the source's latest.
                await label.outcome()
                self._registry.unpin(self._adopted_for(request))
                break
            except BudgetError:
                # Its new version, or its headers, can have the room of the adopted one.
                self._registry.unpin(self._adopted_for(request))
                standing_in = False
            except NotAllowedError:
                pass
            except SourceError:
                # While a source is out of reach, what an earlier daemon had from it will do.
                if not (reached or standing_in) and self._adopted_for(request):
                    standing_in = True
                    event("preload_adopted", logging.WARNING, source=request.shown)
                    served.set()
            except StreamerError:
                pass
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        served.set()

    def _adopted_for(self, request: LoadRequest) -> list[Label]:
        """What an earlier daemon pinned from that source, and no load has confirmed since."""
        return [
            label
            for label in self._registry.labels
            if label.order == ADOPTED and label.pinned and label.answers_to(request)
        ]


def names_to_adopt(adopted: Adopted, requests: Sequence[LoadRequest]) -> dict[str, bool]:
    """An adopted model's names and pins under today's flags. It keeps its id at least."""
    model, names = adopted.model, {}
    for name, pinned in adopted.names.items():
        if any(map(Label(name=name, model=model, order=ADOPTED).answers_to, requests)):
            names[name] = pinned
        # A client that did not wait for readiness must not get the last rollout's weights.
        elif all(request.name != name for request in requests):
            names[name] = pinned and name not in adopted.preloaded
    return names or {model.id: False}
