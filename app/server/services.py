"""The parts that the daemon's two servers share, built from the settings."""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from streamer.config import Config
from streamer.devices import estimate_gpu_count
from streamer.units import MiB

from ..loading.allow import AllowGuard
from ..loading.following import Followers
from ..loading.limits import MAX_TRANSFERS
from ..loading.loader import Loader
from ..loading.startup import Preloads, adopt, follow_flags
from ..peers.members import Members
from ..peers.swarm import Swarm
from ..store.budget import MemoryBudget, default_host_budget
from ..store.evictor import Evictor
from ..store.registry import Registry
from ..store.state import StateDir
from .settings import Settings
from .tokens import Keyring

_ALIVE_SECONDS = 2.0
_WORKING_BYTES = 160 * MiB  # For headers, plans, threads, sockets and the buffers of direct reads.
_TORCH_BYTES = 512 * MiB  # What importing a CUDA build of torch adds to the process.


@dataclass(frozen=True)
class Services:
    registry: Registry
    loader: Loader
    preloads: Preloads
    swarm: Swarm
    keyring: Keyring
    instance: str = field(default_factory=lambda: secrets.token_hex(8))
    stopping: asyncio.Event = field(default_factory=asyncio.Event)

    @cached_property
    def followers(self) -> Followers:
        return Followers(self.loader)

    async def pause(self) -> bool:
        """Wait until a quiet stream should show that it is alive. False if it should end."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_ALIVE_SECONDS):
                await self.stopping.wait()
        return not self.stopping.is_set()


async def build_services(settings: Settings, keyring: Keyring) -> Services:
    """Also adopts the models that an earlier daemon left."""
    gpus, guard = estimate_gpu_count(), AllowGuard(settings.allow)
    staging, headroom = _staging_and_headroom(gpus)
    state = StateDir(settings.state_dir.absolute()) if settings.state_dir else None
    limit = settings.host_memory
    if limit is None:
        limit = default_host_budget(headroom + (_TORCH_BYTES if gpus else 0))
    if state:
        limit = min(limit, state.capacity())
    folder_free, reserve = state.free if state else None, min(settings.reserve or 0, limit)
    budget = MemoryBudget(limit, settings.gpu_memory, headroom, folder_free, reserve)
    evictor = Evictor(Registry(budget), state)
    flags = [*settings.preload, *settings.follow]
    if state:
        await adopt(state, evictor, guard, flags)
    follow_flags(evictor.registry, settings.follow)
    config = Config(
        staging_bytes=staging, cache_dir=settings.cache_dir, cache_bytes=settings.cache_size
    )
    ca_file = str(settings.peer_ca) if settings.peer_ca else None
    swarm = Swarm(Members(settings.peer), keyring.own_token, ca_file)
    peers = swarm if settings.peer else None
    loader = Loader(evictor, config, settings.allow, peers, settings.max_loads)
    return Services(evictor.registry, loader, Preloads(flags, loader), swarm, keyring)


def _staging_and_headroom(gpus: int) -> tuple[int, int]:
    """The size of a load's staging pool, and the host memory that loads need besides weights."""
    if gpus:
        staging = Config().staging_bytes  # Each GPU keeps a pinned pool of this size between loads.
        return staging, max(MAX_TRANSFERS, gpus) * staging + _WORKING_BYTES
    # Without a GPU only casts are staged, through a quarter of the pool. Keep the pool small, to
    # leave a small container's memory to the weights.
    staging = 128 * MiB
    return staging, MAX_TRANSFERS * staging // 4 + _WORKING_BYTES
