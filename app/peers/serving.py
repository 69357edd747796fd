"""The routes that serve a resident model's bytes."""

import asyncio
import re
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

from fastapi import FastAPI, Response
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from streamer.errors import ConflictError, quote
from streamer.resident.segments import Segment

from ..server.replies import refusal
from ..store.budget import Holdings
from ..store.model import Model
from ..store.registry import Registry
from .body import Body
from .files import File, Run, as_safetensors
from .protocol import CHECKSUM, ROUTE, etag_of
from .sending import EXTENSION, off_loop

_RANGE = re.compile(r"bytes=(\d{0,19})-(\d{0,19})", re.ASCII)

_Describe = Callable[[bytes, int], File]
"""Given a segment's table and size."""


class _Shelf:
    """The resident models as one kind of file, each described when it is first asked for."""

    def __init__(self, registry: Registry, holdings: Holdings, describe: _Describe) -> None:
        self._registry = registry
        self._holdings = holdings
        self._describe = describe
        self._files: WeakKeyDictionary[object, tuple[File, str]] = WeakKeyDictionary()
        self._turn = asyncio.Lock()

    async def serve(self, name: str, scope: Scope, receive: Receive, send: Send) -> None:
        model = self._registry.find(name).model
        if model.holding is None:
            if model.state == "failed":
                raise ConflictError(f"{quote(name)} failed to load; see its status for the cause")
            raise ConflictError(f"{quote(name)} is {model.state}; ask again once it is ready")
        # The reply keeps the memory, but is no client: the model can be unloaded meanwhile.
        with self._holdings.using(holding := model.holding) as segment:
            async with self._turn:
                if holding not in self._files:
                    describe = partial(self._file, model, holding.table, segment.size)
                    self._files[holding] = await off_loop(describe)
            await _answer(segment, *self._files[holding], scope, receive, send)

    def _file(self, model: Model, table: bytes, size: int) -> tuple[File, str]:
        return self._describe(table, size), etag_of(model.id, table)


class Download(Response):
    """Finds its model only when it is sent, so that nothing can unload it in between."""

    media_type = "application/octet-stream"

    def __init__(self, shelf: _Shelf, name: str) -> None:
        super().__init__()
        self._serve = partial(shelf.serve, name)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(scope, receive, send)


def add_download_routes(app: FastAPI, registry: Registry, holdings: Holdings) -> None:
    files = _Shelf(registry, holdings, lambda table, _: as_safetensors(table))
    segments = _Shelf(registry, holdings, lambda _, size: File([Run(0, size)]))
    path = "/models/{name:path}/model.safetensors"

    @app.head(path, include_in_schema=False)
    @app.get(path, response_class=Download, status_code=200)
    async def model_file(name: str) -> Download:
        """A ready model as a safetensors file, with ranges and an ETag."""
        return Download(files, name)

    @app.get(ROUTE, include_in_schema=False)
    async def segment(model_id: str) -> Download:
        return Download(segments, model_id)


async def _answer(
    segment: Segment, file: File, etag: str, scope: Scope, receive: Receive, send: Send
) -> None:
    asked = Headers(scope=scope)
    if not {etag, "*"} & {tag.strip() for tag in asked.get("if-match", "*").split(",")}:
        reply = refusal(412, ConflictError.code, "that is now another model; start again")
        return await reply(scope, receive, send)
    part = (
        _range(asked.get("range", ""), file.size) if asked.get("if-range", etag) == etag else None
    )
    if part is not None and not part:
        reply = refusal(416, "bad_range", f"the file has {file.size} bytes; ask within them")
        reply.headers["Content-Range"] = f"bytes */{file.size}"
        return await reply(scope, receive, send)
    body = Body(segment, file, part or range(file.size))
    headers = {"Content-Length": str(body.nbytes), "ETag": etag, "Accept-Ranges": "bytes"}
    if part:
        headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{file.size}"
    if CHECKSUM in asked:
        headers[CHECKSUM] = await off_loop(body.checksum)
    head = Response(None, 206 if part else 200, headers, Download.media_type)
    await send(
        {"type": "http.response.start", "status": head.status_code, "headers": head.raw_headers}
    )
    if scope["method"] == "HEAD" or await scope["extensions"][EXTENSION].send_body(body):
        return await send({"type": "http.response.body"})
    while (await receive())["type"] != "http.disconnect":
        pass


def _range(header: str, size: int) -> range | None:
    """`None` for the whole file: HTTP lets a server ignore several ranges, or a senseless one."""
    match = _RANGE.fullmatch(header.strip())
    if match is None or not (match[1] or match[2]):
        return None
    if not match[1]:
        return range(max(0, size - int(match[2])), size)
    if match[2] and int(match[2]) < int(match[1]):
        return None
    return range(int(match[1]), min(int(match[2] or size) + 1, size))
