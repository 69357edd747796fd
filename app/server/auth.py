"""What a request must pass before it is routed.

With tokens, a request must carry one, and a scoped one must pass its route's rule. Without any, the
daemon listens only on loopback, and must keep out web pages. A page that rebinds its own host name
shows in the Host header. Otherwise a page can send only requests that need no CORS preflight, and
those cannot be JSON or a DELETE.
"""

import asyncio
import base64
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from streamer.errors import StreamerError, UnauthorizedError
from streamer.units import MiB

from ..peers.sending import EXTENSION
from .replies import refusal, refusal_for, status_page
from .rules import apply_rule
from .services import Services
from .settings import is_loopback
from .view import VIEW, View

_HOST = re.compile(r"(?:\[(.+)\]|([^:]+))(?::\d*)?")
_PROBES = ("/healthz", "/readyz")
_LONGEST_BODY = MiB
_BODY_SECONDS = 30.0


@dataclass
class AuthMiddleware:
    app: ASGIApp
    services: Services
    routes: Sequence[BaseRoute]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _PROBES and scope["method"] in ("GET", "HEAD"):
            return await self.app(scope, receive, send)
        rejection = await self._check(scope)
        if rejection is None and scope["method"] == "POST":
            body = await _read_body(receive)
            if isinstance(body, bytes):
                receive = _replay(body, receive)
            else:
                rejection = body
        if rejection is None and scope[VIEW].rights.reach:
            send = partial(self._send_unless_revoked, scope, send)
        await (rejection or self.app)(scope, receive, send)

    async def _check(self, scope: Scope) -> Response | None:
        """Also gives the request its `VIEW`."""
        headers, keyring = Headers(scope=scope), self.services.keyring
        if keyring.is_open:
            host = _HOST.fullmatch(headers.get("host", ""))
            if host is None or not is_loopback(host[1] or host[2]):
                return refusal(403, "bad_host", "address the daemon as 127.0.0.1 or localhost")
        if (rights := keyring.rights_of(_offered(scope, headers))) is None:
            return await _unauthorized(scope, headers)
        scope[VIEW] = view = View(self.services.registry, rights)
        if rights.reach:
            try:
                apply_rule(self.routes, scope, view)
            except StreamerError as error:
                return refusal_for(error)
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if scope["method"] == "POST" and media_type != "application/json":
            return refusal(415, "bad_content_type", "send Content-Type: application/json")
        return None

    async def _send_unless_revoked(self, scope: Scope, send: Send, message: Message) -> None:
        """A watch and a publisher's claim have no end of their own."""
        if self.services.keyring.still_grants(scope[VIEW].rights):
            return await send(message)
        scope["extensions"][EXTENSION].transport.abort()
        await asyncio.sleep(0)  # So that uvicorn sees the connection go, and expects no more.


def _offered(scope: Scope, headers: Headers) -> str | None:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    # A URL can carry the token as a password. Browsers resend those, so allow it only to download.
    reading = scope["method"] in ("GET", "HEAD") and scope["path"].endswith("/model.safetensors")
    if scheme.lower() == "basic" and reading:
        with suppress(ValueError):
            return base64.b64decode(value).decode().partition(":")[2]
    return value.strip() if scheme.lower() == "bearer" else None


async def _unauthorized(scope: Scope, headers: Headers) -> Response:
    # A browser cannot send the token with a page request. The page holds no data, and asks for it.
    if scope["path"] == "/" and "text/html" in headers.get("accept", ""):
        reply = await status_page(401)
    else:
        reply = refusal(401, UnauthorizedError.code, "send the token, as Authorization: Bearer")
    reply.headers["WWW-Authenticate"] = "Bearer"
    return reply


async def _read_body(receive: Receive) -> bytes | Response:
    body = bytearray()
    with suppress(TimeoutError):
        async with asyncio.timeout(_BODY_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) > _LONGEST_BODY:
                    return refusal(413, "too_large", f"send at most {_LONGEST_BODY} bytes")
                if not message.get("more_body"):
                    return bytes(body)
    return refusal(408, "incomplete", f"send the whole body within {_BODY_SECONDS:g} s")


def _replay(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
