"""The half of the daemon's SDK that makes no tensors. `api.client` adds `attach`."""

import asyncio
import base64
import os
import re
import sys
import warnings
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from contextlib import aclosing, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack
from urllib.parse import quote

from streamer.config import Config
from streamer.errors import OptionError, StreamerWarning, error_for
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import Job, open_job
from streamer.runtime.keywords import require_known, shows_keywords
from streamer.runtime.progress import Progress, listener, parse_progress
from streamer.stats import Stats, known_fields
from streamer.urls import SourceArgument, expand_home, parse_source, scheme_of

from .attach import Grant, request_grant
from .daemon_api import MODEL_ID, DaemonApi, NoRouteError, Token
from .status import ModelStatus, Move, status_from_json

if TYPE_CHECKING:
    import torch


T = TypeVar("T")
_Path = str | os.PathLike[str]
_NOTICE_SECONDS = 1.0


class LoadFields(TypedDict, total=False):
    name: str | None
    device: "str | int | torch.device"
    dtype: "str | torch.dtype | None"
    variant: str | None
    include: Iterable[str] | None
    exclude: Iterable[str] | None
    verify: bool
    key: str | bytes | None
    read_timeout: float | None
    retries: int | None
    pin: bool | None
    refresh: bool
    version: int | None
    follow: bool | None
    code: bool | None
    wait: bool
    progress: Progress


class _WaitPrinter:
    """Says above a progress bar why it stands still, once for each wait."""

    def __init__(self, *, enabled: bool) -> None:
        self._enabled, self._said = enabled, ""

    def __call__(self, waiting_for: str | None) -> None:
        cause = re.sub(r"\d+", "", waiting_for or "")  # Without the count of seconds.
        if self._enabled and cause and cause != self._said:
            print(f"the daemon's load is waiting for {waiting_for}", file=sys.stderr)
        self._said = cause


class DaemonClient:
    """The async client, which `BlockingClient` wraps."""

    def __init__(
        self, url: str | None = None, token: Token | None = None, socket: _Path | None = None
    ) -> None:
        self._api = DaemonApi(url, token)
        self._socket = None if socket is None else os.fspath(socket)

    @shows_keywords(LoadFields, wait=True)
    async def load(self, source: SourceArgument, **fields: Unpack[LoadFields]) -> ModelStatus:
        """Make a model resident. The fields are those of `POST /load`, and `progress`.

        Example:
            >>> (await client.load("s3://models/llama/", name="llama", dtype="bf16")).state
            'ready'
        """
        return await self._load(source, fields, attaching=False)

    async def models(self) -> list[ModelStatus]:
        """Every name that the daemon has, with its model's state."""
        if not isinstance(bodies := await self._call("GET", "/models"), list):
            raise self._api.not_a_daemon()
        return [self._status(body) for body in bodies]

    async def status(self, name: str) -> ModelStatus:
        """The state of one model, by its name or its id."""
        return self._status(await self._call("GET", _model_path(name)))

    async def unload(self, name: str, *, force: bool = False) -> None:
        """Cancel or unload. With clients attached it takes `force`; they keep their tensors."""
        await self._call("DELETE", _model_path(name) + ("?force=true" if force else ""))

    async def alias(self, name: str, target: str) -> ModelStatus:
        """Point `name` at the weights and files of `target`, a name or an id, in one step.

        Example:
            >>> await client.alias("prod", "canary")
        """
        _require_text("name", name)
        _require_text("target", target)
        return self._warned(await self._call("POST", "/alias", {"name": name, "target": target}))

    async def history(self, name: str) -> list[Move]:
        """The weights that a name has had, the oldest first."""
        moves = await self._call("GET", _model_path(name, "history"))
        return [Move(**known_fields(Move, it)) for it in moves]

    async def rollback(self, name: str) -> ModelStatus:
        """Give a name exactly the weights that it had before, or fail. Again, to go further."""
        _require_text("name", name)
        return self._warned(await self._call("POST", "/rollback", {"name": name}))

    async def watch(self, name: str) -> AsyncGenerator[ModelStatus, None]:
        """A name's status now, and then each time that it moves.

        Example:
            >>> async for status in client.watch("prod"):
            ...     tensors = await client.attach(status.id)
        """
        async with aclosing(Job(Config())) as job:
            job.add_cleanup((moves := self._moves(job, name)).close)
            while True:
                yield await job.run(next, moves)

    async def close(self) -> None:
        """Attached tensors stay valid. Between calls, a client holds no connection."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _load(
        self,
        source: SourceArgument,
        fields: LoadFields,
        reuse: str | None = None,
        bar: bool = False,
        attaching: bool = True,
    ) -> ModelStatus:
        """`bar` says that the `progress` function feeds a bar, as `progress=True` does.

        `attaching` says that the caller wants only the weights, and not the small files.
        """
        fields = fields.copy()
        progress = parse_progress(fields.pop("progress", None))
        body = _load_body(source, fields)
        query = [f"reuse={reuse}"] * (reuse is not None) + ["attaching=true"] * attaching
        path = f"/load?{'&'.join(query)}".removesuffix("?")
        if not progress:
            status = self._status(await self._call("POST", path, body))
        elif not body.get("wait", True):
            raise OptionError("progress follows a load to its end, so it cannot go with wait=False")
        else:
            explain = _WaitPrinter(enabled=bar or progress is True)
            slow = asyncio.get_running_loop().call_later(_NOTICE_SECONDS, explain, "its headers")
            try:
                begun = self._status(await self._call("POST", path, body | {"wait": False}))
            finally:
                slow.cancel()
            with listener(progress) as report:
                # A followed channel that is still empty has no id, and no load to show.
                status = await self._follow(begun, report, explain) if begun.id else begun
        return _warn_of(status)

    async def _files(self, name: str) -> tuple[str, bytes | None]:
        """The id that a name has now, and its encoded `FolderFiles` if it has any."""
        path = _model_path(name, "files")
        try:
            headers, body = await off_loop(lambda job: self._api.download(job, path))
        except NoRouteError:
            return (await self.status(name)).id, None
        if MODEL_ID not in headers:
            raise self._api.not_a_daemon()
        return headers[MODEL_ID], body or None

    def _moves(self, job: Job, name: str) -> Generator[ModelStatus, None, None]:
        with closing(self._api.events(job, _model_path(name, "watch"))) as events:
            yield from map(self._status, events)

    def _warned(self, body: Any) -> ModelStatus:
        return _warn_of(self._status(body))

    async def _call(self, method: str, path: str, body: object = None) -> Any:
        return await off_loop(lambda job: self._api.call(job, method, path, body))

    async def _follow(
        self,
        status: ModelStatus,
        report: Callable[[Stats], object],
        explain: Callable[[str | None], None] = lambda _: None,
    ) -> ModelStatus:
        async with open_job(Config()) as job:
            # Follow it by id, since a later request may take the name.
            events = self._api.events(job, f"{_model_path(status.id)}/events")
            job.add_cleanup(events.close)
            while True:
                if status.error:
                    raise error_for(status.error.code, status.error.message)
                if status.stats:
                    report(status.stats)
                explain(status.waiting_for)
                if status.state == "ready":
                    return status
                latest = self._status(await job.run(next, events))
                messages = tuple(dict.fromkeys(status.warnings + latest.warnings))
                status = replace(latest, name=status.name, pinned=status.pinned, warnings=messages)

    async def _grant(self, name: str, model_id: str | None) -> Grant:
        return await off_loop(lambda job: self._request_grant(job, name, model_id))

    def _request_grant(
        self, job: Job, name: str, model_id: str | None, early: bool = False
    ) -> Grant:
        _require_text("name", name)
        if model_id is not None:
            _require_text("id", model_id)
        # Several daemons may advertise the same path, so `instance` says which one is meant.
        path, instance = self._socket or self._api.socket, None
        if not path:
            health = self._api.call(job, "GET", "/healthz")
            if not isinstance(health, dict) or not isinstance(health.get("socket"), str):
                raise self._api.not_a_daemon()
            path, instance = health["socket"], health.get("instance")
        request = {"name": name, "id": model_id, "token": self._api.token, "instance": instance}
        return request_grant(job, path, **request, early=early)

    def _status(self, body: Any) -> ModelStatus:
        try:
            return status_from_json(body)
        except (TypeError, AttributeError):
            raise self._api.not_a_daemon() from None


class BlockingClient:
    _async_class: type[DaemonClient] = DaemonClient

    def __init__(
        self, url: str | None = None, token: Token | None = None, socket: _Path | None = None
    ) -> None:
        self._async = self._async_class(url, token, socket)

    @shows_keywords(LoadFields, wait=True)
    def load(self, source: SourceArgument, **fields: Unpack[LoadFields]) -> ModelStatus:
        """Make a model resident. The fields are those of `POST /load`, and `progress`.

        Example:
            >>> client.load("s3://models/llama/", name="llama", dtype="bf16").state
            'ready'
        """
        return run_blocking(self._async.load(source, **fields))

    def models(self) -> list[ModelStatus]:
        """Every name that the daemon has, with its model's state."""
        return run_blocking(self._async.models())

    def status(self, name: str) -> ModelStatus:
        """The state of one model, by its name or its id."""
        return run_blocking(self._async.status(name))

    def unload(self, name: str, *, force: bool = False) -> None:
        """Cancel or unload. With clients attached it takes `force`; they keep their tensors."""
        run_blocking(self._async.unload(name, force=force))

    def alias(self, name: str, target: str) -> ModelStatus:
        """Point `name` at the weights and files of `target`, a name or an id, in one step.

        Example:
            >>> client.alias("prod", "canary")
        """
        return run_blocking(self._async.alias(name, target))

    def history(self, name: str) -> list[Move]:
        """The weights that a name has had, the oldest first."""
        return run_blocking(self._async.history(name))

    def rollback(self, name: str) -> ModelStatus:
        """Give a name exactly the weights that it had before, or fail. Again, to go further."""
        return run_blocking(self._async.rollback(name))

    def watch(self, name: str) -> Generator[ModelStatus, None, None]:
        """A name's status now, and then each time that it moves.

        Example:
            >>> for status in client.watch("prod"):
            ...     tensors = client.attach(status.id)
        """
        with closing(Job(Config())) as job:
            yield from self._async._moves(job, name)

    def close(self) -> None:
        """Attached tensors stay valid. Between calls, a client holds no connection."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


async def off_loop(call: Callable[[Job], T]) -> T:
    async with open_job(Config()) as job:
        return await job.run(call, job)


def _require_text(argument: str, value: object) -> None:
    if not isinstance(value, str):
        raise OptionError(f"{argument} must be a string, not {type(value).__name__}")


def _warn_of(status: ModelStatus) -> ModelStatus:
    for message in status.warnings:
        warnings.warn(message, StreamerWarning, stacklevel=1)
    return status


def _model_path(name: str, route: str = "models") -> str:
    _require_text("name", name)
    return f"/{route}/{quote(name, safe='', errors='replace')}"


def _load_body(source: SourceArgument, fields: LoadFields) -> dict[str, Any]:
    require_known(LoadFields, fields)
    # Make paths absolute, since the daemon has a working folder and a home of its own.
    sources = [
        name if scheme_of(name) else os.path.join(os.getcwd(), expand_home(name))
        for name in parse_source(source)
    ]
    body: dict[str, Any] = {name: value for name, value in fields.items() if value is not None}
    for name in ("refresh", "follow", "code"):
        if body.get(name) is False:
            del body[name]  # An older daemon refuses a field that it does not know.
    body["source"] = sources[0] if len(sources) == 1 else sources
    if isinstance(body.get("device"), int):
        body["device"] = f"cuda:{body['device']}"
    for name in body.keys() & {"device", "dtype"}:
        body[name] = str(body[name])
    for name in body.keys() & {"include", "exclude"}:
        many = isinstance(body[name], Iterable) and not isinstance(body[name], str)
        body[name] = list(body[name]) if many else [body[name]]
    if isinstance(body.get("key"), bytes):
        body["key_base64"] = base64.b64encode(body.pop("key")).decode()
    for name, value in body.items():  # The daemon judges whatever JSON can carry.
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, str | int | float):
                raise OptionError(f"{name} cannot be, or hold, a {type(item).__name__}")
    return body
