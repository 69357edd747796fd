"""The parts that hold models, put together from the settings."""

import logging
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from streamer.config import Config
from streamer.devices import HOST, Device, gpu_count
from streamer.errors import NotAllowedError
from streamer.resident.filling import new_segment
from streamer.resident.segments import Segment
from streamer.units import MiB

from ..loading.allow import AllowGuard
from ..loading.loader import TRANSFERS, Loader
from ..loading.preload import ADOPTED, Preloads, names_to_adopt
from ..logs import event
from ..peers.taking import Peers
from ..schema import LoadRequest
from ..store.budget import Holdings, default_host_budget
from ..store.evictor import Room
from ..store.registry import Registry
from ..store.state import StateDir
from .metrics import Metrics
from .settings import Settings

_WORKING_BYTES = 160 * MiB  # For headers, plans, threads, sockets and the spills of direct reads.


@dataclass(frozen=True)
class Residency:
    holdings: Holdings
    registry: Registry
    loader: Loader
    preloads: Preloads
    metrics: Metrics
    instance: str = field(default_factory=lambda: secrets.token_hex(8))


async def assemble(settings: Settings) -> Residency:
    """Adopts what an earlier daemon left."""
    config, headroom = _staging(settings.config)
    guard = AllowGuard(settings.allow)
    state = StateDir(settings.state_dir.absolute()) if settings.state_dir else None
    holdings = _holdings(settings, headroom, state)

    def segment_on(device: Device, nbytes: int) -> Segment:
        return (
            state.new_segment(nbytes) if state and device.is_host else new_segment(device, nbytes)
        )

    registry = Registry(holdings)
    metrics = Metrics(registry, holdings)
    room = Room(registry, holdings, segment_on)
    if state:
        await _take_over(state, registry, holdings, room, guard, settings.preload)
    peers = Peers(settings.peer, settings.token)
    loader = Loader(
        registry,
        holdings,
        room,
        config=config,
        allow=settings.allow,
        peers=peers,
        max_loads=settings.max_loads,
    )
    preloads = Preloads(settings.preload, loader, registry)
    return Residency(holdings, registry, loader, preloads, metrics)


def _staging(config: Config) -> tuple[Config, int]:
    """How loads run, and the host memory that they may need beside their weights."""
    if gpus := gpu_count():
        # Each GPU keeps its pinned pool between loads.
        return config, max(TRANSFERS, gpus) * config.staging_bytes + _WORKING_BYTES
    # Only casts are staged then, through a quarter of this. A small container needs the rest.
    config = replace(config, staging_bytes=128 * MiB)
    return config, TRANSFERS * config.staging_bytes // 4 + _WORKING_BYTES


def _holdings(settings: Settings, headroom: int, state: StateDir | None) -> Holdings:
    budget = settings.host_memory
    if budget is None:
        budget = default_host_budget(headroom)
    if state:
        budget = min(budget, state.space().total)
    folder_free = (lambda: state.space().free) if state else None
    return Holdings(budget, settings.gpu_memory, lambda: HOST.available() - headroom, folder_free)


async def _take_over(
    state: StateDir,
    registry: Registry,
    holdings: Holdings,
    room: Room,
    guard: AllowGuard,
    preloads: Sequence[LoadRequest],
) -> None:
    started = time.perf_counter()
    found, strays = state.adopt()
    for adopted in found:
        model = adopted.model
        assert model.holding is not None
        if not _is_allowed(model.facts.source, guard):
            strays.append(model.holding)
            continue
        holdings.add(model.holding)
        names = names_to_adopt(adopted, preloads)
        for name, pinned in names.items():
            registry.label(model, name, order=ADOPTED, pin=pinned)
        event("adopted", id=model.id, names=list(names), bytes=model.facts.bytes)
    kept = len(registry.models)
    registry.on_change = partial(state.record, preloads)
    registry.on_change(registry.labels)
    for stray in strays:
        holdings.release(holdings.add(stray))
    await holdings.settle()
    room.trim_host()
    seconds = round(time.perf_counter() - started, 4)
    event("state_read", adopted=kept, discarded=len(strays), seconds=seconds)


def _is_allowed(source: str | list[str], guard: AllowGuard) -> bool:
    try:
        for name in [source] if isinstance(source, str) else source:
            guard.check_source(name)
    except NotAllowedError as error:
        event("state_discarded", logging.WARNING, message=str(error))
        return False
    return True
