"""The routes that serve a resident model's bytes."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from fastapi import FastAPI, Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from streamer.errors import ConflictError, quote
from streamer.resident.segments import Segment

from ..peers import CHECKSUM, ROUTE, etag_of
from ..peers.files import File, Run, as_safetensors
from ..peers.sending import EXTENSION, Body, off_loop
from ..store.registry import Registry
from .replies import refusal

_RANGE = re.compile(r"bytes=(\d{0,19})-(\d{0,19})", re.ASCII)


@dataclass
class _FileServer:
    """Serves resident models as one kind of file, which is laid out on the first request."""

    registry: Registry
    lay_out: Callable[[bytes, int], File]
    """Takes a segment's table and size."""

    def __post_init__(self) -> None:
        self._files: WeakKeyDictionary[object, tuple[File, str]] = WeakKeyDictionary()
        self._lock = asyncio.Lock()

    async def serve(self, name: str, scope: Scope, receive: Receive, send: Send) -> None:
        model = self.registry.find(name).model
        if model.state == "failed":
            raise ConflictError(f"{quote(name)} failed to load; see its status for the cause")
        if (allocation := model.allocation) is None:
            raise ConflictError(f"{quote(name)} is {model.state}; ask again once it is ready")
        # The reply keeps the memory, but takes no lease, so the model can be unloaded meanwhile.
        with self.registry.budget.using(allocation) as segment:
            async with self._lock:
                if allocation not in self._files:
                    file = await off_loop(partial(self.lay_out, allocation.table, segment.size))
                    etag = await off_loop(partial(etag_of, model.id, allocation.table))
                    self._files[allocation] = file, etag
            await _answer(segment, *self._files[allocation], scope, receive, send)


class Download(Response):
    """Finds its model only when it is sent, so that nothing can unload it in between."""

    media_type = "application/octet-stream"

    def __init__(self, serve: ASGIApp) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(scope, receive, send)


def add_download_routes(app: FastAPI, registry: Registry) -> None:
    files = _FileServer(registry, lambda table, _: as_safetensors(table))
    segments = _FileServer(registry, lambda _, size: File([Run(0, size)]))
    path = "/models/{name:path}/model.safetensors"

    @app.head(path, include_in_schema=False)
    @app.get(path, response_class=Download, status_code=200)
    async def model_file(name: str) -> Download:
        """A ready model as a safetensors file, with ranges and an ETag."""
        return Download(partial(files.serve, name))

    @app.get(ROUTE, include_in_schema=False)
    async def segment(model_id: str) -> Download:
        return Download(partial(segments.serve, model_id))


async def _answer(
    segment: Segment, file: File, etag: str, scope: Scope, receive: Receive, send: Send
) -> None:
    asked = Headers(scope=scope)
    if not {etag, "*"} & {tag.strip() for tag in asked.get("if-match", "*").split(",")}:
        reply = refusal(412, ConflictError.code, "that is now another model; start again")
        return await reply(scope, receive, send)
    unchanged = asked.get("if-range", etag) == etag
    part = parse_range(asked.get("range", ""), file.size) if unchanged else None
    if part is not None and not part:
        reply = refusal(416, "bad_range", f"the file has {file.size} bytes; ask within them")
        reply.headers["Content-Range"] = f"bytes */{file.size}"
        return await reply(scope, receive, send)
    body = Body(segment, file, part or range(file.size))
    headers = {"ETag": etag, "Accept-Ranges": "bytes"}
    if part:
        headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{file.size}"
    if CHECKSUM in asked:
        headers[CHECKSUM] = await off_loop(body.checksum)
    await send_body(206 if part else 200, headers, body, scope, receive, send)


async def send_body(
    status: int, headers: dict[str, str], body: Body, scope: Scope, receive: Receive, send: Send
) -> None:
    headers = headers | {"Content-Length": str(len(body.wanted))}
    head = Response(headers=headers, media_type=Download.media_type)
    await send({"type": "http.response.start", "status": status, "headers": head.raw_headers})
    if scope["method"] == "HEAD" or await scope["extensions"][EXTENSION].send_body(body):
        return await send({"type": "http.response.body"})
    while (await receive())["type"] != "http.disconnect":
        pass


def parse_range(header: str, size: int) -> range | None:
    """`None` for the whole file: HTTP lets a server ignore several ranges, or a senseless one."""
    match = _RANGE.fullmatch(header.strip())
    if match is None or not (match[1] or match[2]):
        return None
    if not match[1]:
        return range(max(0, size - int(match[2])), size)
    if match[2] and int(match[2]) < int(match[1]):
        return None
    return range(int(match[1]), min(int(match[2] or size) + 1, size))
