"""Peer protocol `v2`: telling a peer what this daemon has of a model, and sending it a range."""

import json
import time
from dataclasses import dataclass
from functools import partial

from fastapi import FastAPI, Response
from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from streamer.errors import OptionError

from ..peers import AGE, CHECKSUM, PEER, SHARING_ROUTE, Call, etag_of
from ..peers.files import File, Run
from ..peers.members import address_of
from ..peers.schedule import SENDS_AT_ONCE
from ..peers.sending import Body, off_loop
from ..peers.share import Share, answer
from ..peers.swarm import Swarm
from ..store.budget import Allocation
from ..store.registry import Registry
from .downloads import Download, parse_range, send_body

_STALL_SECONDS = 10.0  # A peer that takes nothing for this long must not keep others waiting.


def add_peer_routes(app: FastAPI, registry: Registry, swarm: Swarm) -> None:
    server = _RangeServer(registry, swarm)

    @app.get(SHARING_ROUTE, include_in_schema=False)
    async def share(model_id: str) -> Download:
        return Download(partial(server.serve, model_id))


@dataclass
class _RangeServer:
    registry: Registry
    swarm: Swarm
    sending: int = 0

    async def serve(self, model_id: str, scope: Scope, receive: Receive, send: Send) -> None:
        asked = Headers(scope=scope)
        if not scope.get("client"):
            raise OptionError("this route is for daemons, which call over TCP")
        try:
            call = Call.model_validate_json(asked.get(PEER, ""))
        except ValidationError:
            raise OptionError(f"this route is for daemons, which send {PEER}") from None
        allocation, share = await self._find(model_id, asked.get("if-match"))
        instance, now = self.swarm.instance, time.monotonic()
        if share and "range" in asked:
            status = share.status(instance, call, now)
        else:
            address = address_of(scope["client"][0], call.port)
            status = answer(instance, share, self.swarm.callers(model_id), call, address, now)
        headers = {PEER: json.dumps(status._asdict(), separators=(",", ":"))}
        span = allocation and parse_range(asked.get("range", ""), allocation.size)
        if not (allocation and share and span and share.offers(span, status)):
            code = 409 if "range" in asked else 200
            return await Response(None, code, headers)(scope, receive, send)
        if self.sending >= SENDS_AT_ONCE:
            return await Response(None, 429, headers)(scope, receive, send)
        self.sending += 1
        try:
            with self.registry.budget.using(allocation) as segment:
                body = Body(segment, File([Run(0, segment.size)]), span, _STALL_SECONDS)
                headers |= {
                    "ETag": share.etag,
                    "Content-Range": f"bytes {span[0]}-{span[-1]}/{segment.size}",
                    AGE: str(share.age_of(span, now)),
                    CHECKSUM: share.checksums.get(span) or await off_loop(body.checksum),
                }
                await send_body(206, headers, body, scope, receive, send)
        finally:
            self.sending -= 1

    async def _find(
        self, model_id: str, etag: str | None
    ) -> tuple[Allocation | None, Share | None]:
        """The copy that has this id and this layout, if it is ready or is being shared."""
        while allocation := self._allocation(model_id):
            if share := self.swarm.shares.get(allocation):
                return (allocation, share) if share.etag == etag else (None, None)
            if not allocation.table:
                break
            # It was loaded without peers. Look again afterwards, since it may be gone by then.
            found = await off_loop(partial(etag_of, model_id, allocation.table))
            self.swarm.shares.setdefault(allocation, Share(found))
        return None, None

    def _allocation(self, model_id: str) -> Allocation | None:
        if (model := self.registry.live(model_id)) is None:
            return self.swarm.deltas.get(model_id)
        return model.loading.allocation if model.loading else model.allocation
