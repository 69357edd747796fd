"""The server's half of an update: have every scheduler stage it, and only then pause them."""

import asyncio
import copy
import json
import time
from collections.abc import Awaitable, Callable
from typing import Any

from sglang.srt.runtime_context import get_memory, get_parallel

from streamer.errors import OptionError, StreamerError, quote

from .hooks import FORMAT, hook

MOVED = "the source changed while the ranks opened it; ask again"
_ATTEMPTS = 3
_POLL_SECONDS = 0.02
_IDLE_SECONDS = 30

_Call = Callable[..., Awaitable[tuple[bool, str, Any]]]


def hook_updates() -> None:
    manager = "managers.tokenizer_manager.TokenizerManager"
    hook(f"{manager}.update_weights_from_disk", _update)
    hook(f"{manager}._wait_for_model_update_from_disk", _once_idle)


async def _update(original: _Call, manager: Any, update: Any, request: Any = None) -> Any:
    # SGLang keeps one reply at a time, and its own lock would stop the requests.
    async with vars(manager).setdefault("streamer_lock", asyncio.Lock()):
        if (update.load_format or manager.config_value("load_format")) != FORMAT:
            return await original(manager, update, request)
        manager.auto_create_handle_loop()
        name = manager.served_model_name
        try:
            version = await _stage(manager, update)
            if update.weight_version is None and version is not None:
                update.weight_version = str(version)
            update.manifest, update.flush_cache = {FORMAT: "commit"}, True
            return await original(manager, update, request)
        except StreamerError as error:
            await _ask(manager, update, "drop")
            return False, f"{error}. The old weights are still served.", 0
        finally:
            # SGLang renames the model after its new path, but reads a colon as naming an adapter.
            if ":" in manager.served_model_name:
                manager.served_model_name = name


async def _stage(manager: Any, update: Any) -> Any:
    """Returns the channel's version that all have staged, if the source has one."""
    version = (update.manifest or {}).get("version")
    if type(version) not in (int, type(None)):
        raise OptionError(f'"version" in the manifest must be a number, not {quote(version)}')
    if get_memory().hicache_storage_backend:
        raise OptionError("--hicache-storage-backend would go on serving the old weights' cache")
    for _ in range(_ATTEMPTS):
        states = await _ask(manager, update, "stage", version=version)
        while not all("staged" in it or "error" in it for it in states):
            await asyncio.sleep(_POLL_SECONDS)
            states = await _ask(manager, update, "poll")
        if errors := {it["error"] for it in states if "error" in it} - {MOVED}:
            raise StreamerError(min(errors))
        if all("staged" in it and it["staged"] == states[0].get("staged") for it in states):
            return states[0]["version"]
    raise StreamerError(MOVED)


async def _once_idle(original: _Call, manager: Any, update: Any) -> Any:
    """No request can start now. Change nothing until the last has ended, and its cache can go."""
    if (update.manifest or {}).get(FORMAT) == "commit":
        end = time.monotonic() + _IDLE_SECONDS
        # An engine that is paused keeps the requests that it has begun.
        stuck = manager.is_pause and not update.abort_all_requests
        while not all(it["idle"] for it in await _ask(manager, update, "poll")):
            if (stuck and await manager.model_update_lock.is_locked()) or time.monotonic() > end:
                raise StreamerError(
                    "requests that began on the old weights are unfinished; let them end, or set "
                    "abort_all_requests"
                )
            await asyncio.sleep(_POLL_SECONDS)
        # Only the first pipeline stage has answered. A flush waits for them all.
        if get_parallel().pp_size > 1 and not (await manager.flush_cache(_IDLE_SECONDS)).success:
            raise StreamerError("a pipeline stage is still busy; ask again")
    return await original(manager, update)


async def _ask(manager: Any, update: Any, step: str, **fields: Any) -> list[dict[str, Any]]:
    """The state of each data-parallel replica, after this step."""
    message = copy.copy(update)
    # A scheduler without our hook refuses this format, and so does not take a step for an update.
    message.load_format, message.manifest = "dummy", {FORMAT: step, **fields}
    _, text, _ = await manager._wait_for_model_update_from_disk(message)
    texts = [reply.message for reply in manager.model_update_tmp] or [text]
    return [json.loads(it) if it.startswith("{") else {"error": it, "idle": True} for it in texts]
