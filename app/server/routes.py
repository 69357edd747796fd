"""The HTTP API."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Annotated

from fastapi import FastAPI, Query, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import streamer
from streamer.protocol.attach import PROTOCOL
from streamer.protocol.status import Failure, ModelStatus, status_to_json

from ..loading.allow import AllowGuard
from ..loading.requests import Intent
from ..peers.sending import off_loop
from ..schema import LoadRequest
from ..store.registry import Registry
from .activity import Activity, activity_of
from .auth import AuthMiddleware
from .downloads import add_download_routes
from .events import Events, EventStream
from .metrics import render_metrics
from .names import add_name_routes
from .peer_routes import add_peer_routes
from .publishing import add_publishing_routes
from .replies import JsonReply, answer_errors, refusal, status_page
from .rights import Level, Rights
from .services import Services
from .view import Seen, View

_REUSE = Query(description="GPU-<uuid>. If that GPU holds these weights already, use them there.")
_ATTACHING = Query(description="Only the weights are wanted, so do not wait for the small files.")


class TierUse(BaseModel):
    budget: int
    used: int = Field(description="Resident, loading, or unloaded but still held by clients.")


class Memory(BaseModel):
    host: TierUse
    gpu: TierUse | None = Field(description="Over the GPUs that loads have asked for so far.")


class Health(BaseModel):
    status: str
    version: str
    protocol: int
    socket: str
    instance: str = Field(description="Tells this run of this daemon from every other.")


def make_app(services: Services, socket_path: str) -> ASGIApp:
    schema = {"$ref": "#/components/schemas/Failure"}
    refused = {"description": "Refused", "content": {"application/json": {"schema": schema}}}
    app = FastAPI(
        title="streamer",
        version=streamer.__version__,
        redoc_url=None,
        responses={"4XX": refused, "5XX": refused},
    )
    app.add_middleware(AuthMiddleware, services, app.routes)
    answer_errors(app)
    # Routes are tried in order, and every attach asks for `/healthz`.
    _add_operator_routes(app, services, socket_path)
    _add_model_routes(app, services)
    add_name_routes(app, services)
    add_publishing_routes(app, services)
    return partial(_reply_once_saved, app, services.registry)


async def _reply_once_saved(
    app: ASGIApp, registry: Registry, scope: Scope, receive: Receive, send: Send
) -> None:
    """Hold each reply back until `--state-dir` records the changes that it may report."""

    async def send_once_saved(message: Message) -> None:
        await registry.wait_until_saved()
        await send(message)

    await app(scope, receive, send if scope["path"] == "/healthz" else send_once_saved)


def _add_model_routes(app: FastAPI, services: Services) -> None:
    registry, watchers = services.registry, Events(services.registry)

    def status_of(view: View, name: str) -> ModelStatus:
        if (follow := view.follows.get(name)) and not view.lookup(name):
            return view.shown_status(follow.waiting_status())
        return view.status(view.find(name))

    @app.post("/load", response_model=ModelStatus, responses={202: {"model": ModelStatus}})
    async def load(
        view: Seen,
        request: LoadRequest,
        reuse: Annotated[str | None, _REUSE] = None,
        attaching: Annotated[bool, _ATTACHING] = False,
    ) -> JsonReply:
        """Make a model resident: 200 once it is ready, or 202 early with `"wait": false`."""
        request = await _as_allowed(request, view.rights, services.loader.allow)
        if not request.follow:
            alias = await services.loader.start(
                request, None, reuse, intent=Intent(attaching=attaching)
            )
        elif followed := await services.followers.follow(request):
            alias = followed
        else:
            empty = f"{request.summary} has no version yet; the name gets the first that appears"
            waiting = replace(status_of(view, request.name or ""), warnings=(empty,))
            return JsonReply(status_to_json(waiting), 202)
        if request.wait:
            await alias.wait_until_ready()
        if alias.ended.is_set() and not attaching:
            await alias.wait_until_whole()
        return JsonReply(status_to_json(view.status(alias)), 200 if request.wait else 202)

    @app.get("/models", response_model=list[ModelStatus])
    async def models(view: Seen) -> JsonReply:
        return JsonReply([status_to_json(view.status(alias)) for alias in view.listed()])

    # A name may hold slashes, so a model's own routes come before the model's.
    @app.get("/models/{name:path}/events", response_class=EventStream, status_code=200)
    async def events(view: Seen, name: str) -> EventStream:
        """The model's status as server-sent events, until it is ready or has failed."""
        return EventStream(watchers.follow(view, view.latest(name), name))

    add_download_routes(app, registry)
    add_peer_routes(app, registry, services.swarm)

    @app.get("/models/{name:path}", response_model=ModelStatus)
    async def status(view: Seen, name: str) -> JsonReply:
        """One model, by name or by id."""
        return JsonReply(status_to_json(status_of(view, name)))

    @app.delete("/models/{name:path}")
    async def unload(view: Seen, name: str, force: bool = False) -> dict[str, str | None]:
        """Cancel or unload: 409 while clients are attached, unless forced."""
        alias = await view.unload(name, force=force)
        return {"id": alias.model.id, "name": alias.name} if alias else {"id": None, "name": name}


async def _as_allowed(
    request: LoadRequest, rights: Rights, allow: Sequence[str] | None
) -> LoadRequest:
    """The request within a scoped token's names and sources."""
    if rights.reach is None:
        return request
    if request.pin is not None:
        rights.require(Level.ADMIN, "pin")
    if request.refresh:  # It moves every name of those files, whoever has them.
        rights.require(Level.DAEMON, "refresh")
    name, guard = request.name and rights.own_name(request.name), AllowGuard(allow, rights.reach)
    # Refuse now, since the loader's first answers depend on whether it holds the source.
    await off_loop(lambda: list(map(guard.check_source, request.sources)))
    return request.model_copy(update={"name": name}).within(rights.reach)


def _add_operator_routes(app: FastAPI, services: Services, socket_path: str) -> None:
    alive = Health(
        status="ok",
        version=streamer.__version__,
        protocol=PROTOCOL,
        socket=socket_path,
        instance=services.instance,
    ).model_dump()

    @app.get("/healthz", response_model=Health)
    async def health() -> JsonReply:
        """Liveness, and where the attach socket is."""
        return JsonReply(alive)

    @app.get("/readyz", responses={503: {"model": Failure}})
    async def readiness() -> JsonReply:
        """200 once the preloads are ready, and 503 before."""
        if waiting := len(services.preloads.waiting):
            # This route needs no token, so the message names no source.
            message = f"{waiting} preloads are not ready; see `streamer ls` and the log"
            return refusal(503, "not_ready", message)
        return JsonReply({"status": "ready"})

    @app.get("/activity", response_model=Activity)
    async def activity(view: Seen) -> JsonReply:
        """Why the daemon is not ready, the loads that have no id yet, and recent failures."""
        return JsonReply(asdict(activity_of(services, view)))

    @app.get("/memory", response_model=Memory)
    async def memory(view: Seen) -> JsonReply:
        """Each tier's budget and use, in bytes of weights and small files."""
        return JsonReply(view.memory())

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics(view: Seen) -> Response:
        """For Prometheus."""
        return Response(render_metrics(view), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", response_class=HTMLResponse)
    async def page() -> Response:
        """The status page."""
        return await status_page()
