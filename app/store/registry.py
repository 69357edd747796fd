"""The life of every model and name. Runs on the event loop alone, and never awaits mid-change."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress

from streamer.errors import ConflictError, OptionError, StreamerError, UnknownModelError, quote

from ..logs import event
from .budget import Holding, Holdings
from .model import Enquiry, Label, Model

_FAILURES_KEPT = 100


class Registry:
    """A model stays for as long as a label is on it.

    A name has at most one ready label. New weights take it over only once they are ready.
    """

    def __init__(self, holdings: Holdings) -> None:
        self.on_change: Callable[[list[Label]], None] = lambda _: None
        self._holdings = holdings
        self._labels: list[Label] = []
        self._enquiries: list[Enquiry] = []
        self._unwinding: set[asyncio.Task[None]] = set()

    @property
    def labels(self) -> list[Label]:
        return list(self._labels)

    @property
    def models(self) -> list[Model]:
        return list(dict.fromkeys(label.model for label in self._labels))

    def live(self, model_id: str) -> Model | None:
        return next((m for m in self.models if m.id == model_id and m.state != "failed"), None)

    def movable(self) -> list[Model]:
        """The models that are ready, idle and unpinned, least recently used first."""
        pinned = {label.model for label in self._labels if label.pinned}
        idle = [m for m in self.models if m.holding and not m.holding.in_use and m not in pinned]
        return sorted(idle, key=lambda model: model.last_used)

    def find(self, name: str) -> Label:
        """By name or by id: the ready label if there is one, or else the latest."""
        return max(self._matching(name), key=lambda it: (it.model.state == "ready", it.order))

    def latest(self, name: str) -> Label:
        """By name or by id: the label of the latest request that has not been given up."""
        alive = self.live(name)
        return max(self._matching(name), key=lambda it: (it.model is alive, it.order))

    async def when_ready(self, name: str) -> Label:
        while (enquiries := self._enquiring(name)) and not self._labelled(name):
            await enquiries[0].ended.wait()
        while (label := self.find(name)).model.state != "ready":
            await label.settled.wait()
            if not self._goes_on(name, label):
                await label.outcome()
        return label

    async def follow(self, label: Label, name: str, seconds: float) -> AsyncIterator[Label]:
        """Yield at intervals while the load that `name` asked for runs, and once when it ends."""
        while True:
            if self._goes_on(name, label):
                label = self.latest(name)
            ended = label.settled.is_set()
            yield label
            if ended:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(label.settled.wait(), seconds)

    @contextmanager
    def lease(self, model: Model) -> Iterator[Holding]:
        """Count a client of a ready model. Do not await between finding the model and this."""
        holding = model.holding
        assert holding is not None
        with self._holdings.using(holding):
            model.leases += 1
            try:
                yield holding
            finally:
                model.leases -= 1
                model.last_used = time.monotonic()

    @contextmanager
    def enquiring(self, enquiry: Enquiry) -> Iterator[None]:
        """Meanwhile its name can be waited for and unloaded."""
        enquiry.overtaken_by = self.overtaker(enquiry.name, enquiry.order)
        self._enquiries.append(enquiry)
        try:
            yield
        finally:
            self._enquiries.remove(enquiry)
            enquiry.ended.set()

    def overtaker(self, name: str | None, order: int) -> str | None:
        """The id of the ready model that a later request has put under a name."""
        later = (it.model for it in self._labels if it.name == name and it.order > order)
        return next((model.id for model in later if model.state == "ready"), None)

    def require_nameable(self, enquiry: Enquiry, model_id: str) -> None:
        if enquiry.name in {model.id for model in self.models} - {model_id}:
            raise OptionError(f"{quote(enquiry.name)} is another model's id; choose another name")
        if enquiry.overtaken_by not in (None, model_id):
            raise ConflictError(
                f"a later request has given {quote(enquiry.name)} to the model "
                f"{enquiry.overtaken_by}; load again to take the name back"
            )

    def label(self, model: Model, name: str, order: int, pin: bool | None = None) -> Label:
        """Without `pin`, a name stays as pinned as it was."""
        same_name = [label for label in self._labels if label.name == name]
        label = next((label for label in same_name if label.model is model), None)
        if label is None:
            self._labels.append(label := Label(name=name, model=model, order=order))
        label.order = max(label.order, order)
        label.pinned = any(it.pinned for it in same_name) if pin is None else pin
        model.last_used = time.monotonic()
        self._remove([it for it in same_name if it.model.state == "failed"])
        if model.state == "ready":
            self._take_name(label)
        return label

    def unpin(self, labels: list[Label]) -> None:
        for label in labels:
            label.pinned = False
        self.on_change(self._labels)

    def ready(self, model: Model, holding: Holding) -> None:
        assert model.loading is not None
        model.stats = model.loading.meter.snapshot(done=True)
        model.holding, model.loading, model.last_used = holding, None, time.monotonic()
        labels = self._on(model)
        for label in labels:
            self._take_name(label)
        if not labels:  # Unloaded just as it finished.
            self._holdings.release(holding)

    def failed(self, model: Model, error: StreamerError) -> None:
        assert model.loading is not None
        model.stats = model.loading.meter.snapshot()
        model.error, model.loading = error, None
        for label in self._on(model):
            label.settled.set()
        self._remove([label for label in self._on(model) if not label.polled])
        self._remove([it for it in self._labels if it.model.state == "failed"][:-_FAILURES_KEPT])

    def move(self, model: Model, holding: Holding) -> None:
        """Swap a ready model's weights for a copy in another tier."""
        assert model.holding is not None
        self._holdings.release(model.holding)
        model.holding, model.tier = holding, holding.tier
        self.on_change(self._labels)
        event("demoted", id=model.id, bytes=holding.nbytes)

    def evict(self, model: Model) -> None:
        self._remove(self._on(model), "evicted")

    async def unload(self, name: str, *, force: bool = False) -> Label | None:
        """Take a name off, or every name off an id. Returns once the memory is let go."""
        enquiries = self._enquiring(name)
        labels = self._labelled(name) if enquiries else self._matching(name)
        shown = self.find(name) if labels else None
        for model in {label.model for label in labels}:
            if model.clients and not force and set(self._on(model)) <= set(labels):
                raise ConflictError(
                    f"{quote(name)} has {model.clients} attached clients; let them drop their "
                    "tensors, or force it (they keep what they have)"
                )
        self._remove(labels)
        for enquiry in enquiries:
            self._cancel(enquiry.task)
        await self.settle()
        return shown

    async def settle(self) -> None:
        """Wait for cancelled loads to unwind, and for unloaded memory to be freed."""
        if self._unwinding:
            await asyncio.wait(set(self._unwinding))
        await self._holdings.settle()

    def _enquiring(self, name: str) -> list[Enquiry]:
        return [enquiry for enquiry in self._enquiries if enquiry.name == name]

    def _labelled(self, name: str) -> list[Label]:
        by_id = [label for label in self._labels if label.model.id == name]
        return by_id or [label for label in self._labels if label.name == name]

    def _matching(self, name: str) -> list[Label]:
        if labels := self._labelled(name):
            return labels
        raise UnknownModelError(f"no model is called {quote(name)}; see `streamer ls`")

    def _on(self, model: Model) -> list[Label]:
        return [label for label in self._labels if label.model is model]

    def _goes_on(self, name: str, label: Label) -> bool:
        """One who waits by id is not put off when one of that model's names is cancelled."""
        return label.cancelled and self.live(name) is label.model

    def _take_name(self, label: Label) -> None:
        label.settled.set()
        same_name = [it for it in self._labels if it.name == label.name]
        rivals = [it for it in same_name if it.model.state == "ready"]
        # Earlier requests end here, or one could evict these weights and then take their name.
        rivals += [it for it in same_name if it.model.loading and it.order < label.order]
        for enquiry in self._enquiring(label.name):
            if enquiry.order < label.order:
                enquiry.overtaken_by = label.model.id
        self._remove(sorted(rivals, key=lambda it: it.order)[:-1], "replaced")

    def _remove(self, labels: list[Label], why: str = "unloaded") -> None:
        for label in labels:
            self._labels.remove(label)
            label.cancelled = not label.settled.is_set()
            label.settled.set()
        self.on_change(self._labels)
        for model in {label.model for label in labels} - set(self.models):
            if model.holding is not None:
                self._holdings.release(model.holding)
                event(why, id=model.id, bytes=model.facts.bytes)
            elif model.loading is not None:
                self._cancel(model.loading.task)

    def _cancel(self, task: asyncio.Task[None]) -> None:
        task.cancel()
        self._unwinding.add(task)
        task.add_done_callback(self._unwinding.discard)
