"""`--preload`: the models that the daemon must hold before it is ready."""

import asyncio
import logging
from collections.abc import Sequence

from streamer.errors import BudgetError, NotAllowedError, SourceError, StreamerError

from .loader import Loader
from .logs import event
from .model import Label
from .registry import Registry
from .schema import LoadRequest
from .state import Adopted

ADOPTED = -1
"""The order of an adopted name: before the preloads and every request."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0


class Preloads:
    def __init__(self, requests: Sequence[LoadRequest], loader: Loader, registry: Registry) -> None:
        self._requests = requests
        self._loader = loader
        self._registry = registry
        self.waiting = len(requests)

    async def run(self) -> None:
        await asyncio.gather(*map(self._insist, self._requests))
        event("ready")

    async def _insist(self, request: LoadRequest) -> None:
        """A store may come back and a volume may fill, so never give up."""
        pause = _FIRST_PAUSE
        while True:
            try:
                # Before every request in order, so that a late retry takes no name from one.
                await (await self._loader.start(request, order=0)).outcome()
                self._registry.unpin(self._adopted_for(request))
                break
            except BudgetError:
                # Its new version, or its headers, can have the room of the adopted one.
                self._registry.unpin(self._adopted_for(request))
            except StreamerError as error:
                # While a source is out of reach, what an earlier daemon had from it will do.
                unreached = isinstance(error, SourceError) and not isinstance(
                    error, NotAllowedError
                )
                if unreached and self._adopted_for(request):
                    event("preload_adopted", logging.WARNING, source=request.shown)
                    break
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        self.waiting -= 1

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
