"""Moving a name to weights that the daemon has, or once had."""

import warnings

from streamer.errors import ConflictError, StreamerWarning, UnknownModelError, quote

from ..schema import AliasRequest, LoadRequest, Reach
from ..store.history import Entry
from ..store.model import Alias, Model
from ..store.registry import Registry
from .loader import Loader
from .requests import Intent


async def give_alias(loader: Loader, request: AliasRequest, targets: Registry) -> Alias:
    """Waits if the target is still loading. `targets` is the registry as the caller sees it."""
    registry, order = loader.registry, loader.next_order()
    while True:
        target = await targets.when_ready(request.target)
        await target.wait_for_files()
        if target in registry.aliases:
            break
    registry.require_not_id(request.name, target.model.id)
    files = targets.files_for(request.target, target)
    alias = registry.add_alias(target.model, request.name, order, cause="alias", files=files)
    if alias not in registry.aliases and not alias.is_id:
        raise ConflictError(f"a later request has moved {quote(request.name)}; ask again")
    alias.warnings = []
    return alias


async def roll_back(loader: Loader, name: str, reach: Reach | None) -> Alias:
    registry = loader.registry
    require_history(registry, name)
    if (entry := registry.history.before(name)) is None:
        raise ConflictError(f"{quote(name)} has no earlier weights; see `streamer history`")
    if model := resident(registry, entry):
        return _roll_back_to(loader, name, entry, model)

    info, gone = entry.info, f"the earlier weights of {quote(name)} are no longer resident, and"
    if info.was_uploaded:
        raise ConflictError(f"{gone} have no origin; publish or load them again")
    if info.weak and entry.digest is None:
        raise ConflictError(f"{gone} their source cannot show that it is unchanged; load it again")
    request = LoadRequest(
        source=info.source, name=name, version=info.version, code=entry.code, **info.options
    )
    alias = await loader.start(request.within(reach), intent=Intent("rollback", exactly=entry))
    await alias.wait_until_ready()
    await alias.wait_until_whole()
    return alias


def require_history(registry: Registry, name: str) -> tuple[Entry, ...]:
    if not (entries := registry.history.of(name)) and not registry.is_expected(name):
        raise UnknownModelError(f"no model is called {quote(name)}; see `streamer ls`")
    return entries


def resident(registry: Registry, entry: Entry) -> Model | None:
    """The ready model with that entry's very bytes."""
    model = registry.live(entry.info.id)
    is_same = model and model.allocation and entry.digest in (None, model.digest)
    return model if is_same else None


def _roll_back_to(loader: Loader, name: str, entry: Entry, model: Model) -> Alias:
    registry = loader.registry
    owned = (it.files for it in registry.aliases.of(model))
    files = next((it for it in owned if it and it.digest == entry.files), None)
    alias = registry.add_alias(model, name, loader.next_order(), cause="rollback", files=files)
    alias.warnings = []
    if entry.files and not files:
        message = f"{quote(name)} has its weights back, but not its config; load its source again"
        alias.warnings.append(message)
        warnings.warn(message, StreamerWarning, stacklevel=1)
    return alias
