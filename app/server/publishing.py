"""The routes by which a `Publisher` sends versions straight into this daemon."""

import asyncio
import json
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Annotated

from fastapi import FastAPI, Header, Query, Request
from starlette.requests import ClientDisconnect

from streamer.devices import HOST
from streamer.errors import ConflictError, SourceError, quote
from streamer.formats.index import Index
from streamer.protocol.status import status_to_json
from streamer.resident.segments import MemfdSegment
from streamer.resolve.channels import index_upload
from streamer.runtime.job import Job
from streamer.sources.local import FileSource
from streamer.spec import LoadSpec
from streamer.units import MiB

from ..loading.held import index_held
from ..loading.requests import Intent
from ..logs import event
from ..schema import LoadRequest, Name
from ..store.budget import Allocation
from .events import EventStream
from .replies import JsonReply
from .services import Services
from .view import Seen

_WRITE_BYTES = 4 * MiB
_SILENT_SECONDS = 60.0
_Writer = Annotated[str, Query(min_length=1, max_length=200)]


def add_publishing_routes(app: FastAPI, services: Services) -> None:
    """Only `Publisher` speaks them, so they are left out of the schema."""
    registry, loader = services.registry, services.loader

    def require_claim(name: str, writer: str) -> None:
        if registry.writers.get(name) != writer:
            raise ConflictError(f"this publisher no longer has {quote(name)}; open another")

    @app.post("/publish/{name:path}", include_in_schema=False)
    async def claim(name: Name, writer: _Writer) -> EventStream:
        """The claim lasts for as long as the connection, so a killed trainer leaves none."""
        registry.require_not_id(name)
        if name in registry.follows:
            raise ConflictError(f"{quote(name)} follows a channel; publish there, or unload it")
        if name in registry.writers:
            raise ConflictError(f"{quote(name)} has another publisher; close that one first")
        registry.writers[name] = writer

        async def lines() -> AsyncGenerator[bytes, None]:
            facts = {"version": registry.history.last_published(name)}
            yield f"data: {json.dumps(facts)}\n\n".encode()
            while await services.pause():
                yield b": alive\n\n"

        return EventStream(lines(), on_end=partial(registry.writers.pop, name))

    @app.put("/publish/{name:path}", include_in_schema=False)
    async def publish(
        view: Seen,
        name: Name,
        writer: _Writer,
        content_length: Annotated[int, Header(gt=0)],
        request: Request,
    ) -> JsonReply:
        require_claim(name, writer)
        order, source = loader.next_order(), f"streamer://{name}"
        spool = Allocation(device=HOST, nbytes=content_length, size=content_length)

        async def find(job: Job, spec: LoadSpec) -> Index:
            require_claim(name, writer)
            assert spool.segment is not None
            job.add_cleanup(partial(os.close, fd := os.dup(spool.segment.fd)))
            body, holder = await job.run(FileSource, fd, source), registry.aliases.holder(name)
            model = holder.model if holder else None
            held = await index_held(job, model.info, model.allocation) if model else None
            version = model.info.version if model else None
            index = await index_upload(job, body, spec, version, held)
            if (index.version or 0) <= (last := registry.history.last_published(name)):
                raise ConflictError(f"{quote(name)} has had version {last}; open another publisher")
            return index

        try:
            async with aclosing(Job(loader.config)) as job:
                await loader.evictor.admit(job, spool, f"an upload to {quote(name)}", name)
                await _receive(job, request, spool)
            # The daemon has the only copy, so it is never evicted.
            fields = {"source": source, "name": name, "pin": True, "code": True}
            load = LoadRequest.model_validate(fields)
            alias = await loader.start(load, order, intent=Intent("publish", find))
            await alias.wait_until_ready()
        finally:
            registry.budget.release(spool)
        await alias.wait_until_whole()
        await registry.budget.wait_until_freed()
        event("published", name=name, id=alias.model.id, bytes=content_length)
        return JsonReply(status_to_json(view.status(alias)))


async def _next_in_time(chunks: AsyncIterator[bytes]) -> bytes:
    async with asyncio.timeout(_SILENT_SECONDS):
        return await anext(chunks)


async def _receive(job: Job, request: Request, spool: Allocation) -> None:
    spool.segment = segment = MemfdSegment(spool.size)
    chunks, batch = request.stream(), bytearray()
    with open(segment.fd, "wb", closefd=False) as file:
        try:
            while chunk := await _next_in_time(chunks):
                batch += chunk
                if len(batch) >= _WRITE_BYTES:
                    await job.run(file.write, batch)
                    batch = bytearray()
        except (ClientDisconnect, TimeoutError):
            raise SourceError("the upload broke off; publish it again") from None
        await job.run(file.write, batch)
    segment.seal(b"")
