"""The HTTP API."""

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

from ..loading.loader import Intent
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
from .services import Services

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
    app.add_middleware(AuthMiddleware, services.token)
    answer_errors(app)
    _add_model_routes(app, services)
    add_name_routes(app, services)
    add_publishing_routes(app, services)
    _add_operator_routes(app, services, socket_path)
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

    def status_of(name: str) -> ModelStatus:
        if (follow := registry.follows.get(name)) and not registry.lookup(name):
            return follow.waiting_status()
        return registry.status(registry.find(name))

    @app.post("/load", response_model=ModelStatus, responses={202: {"model": ModelStatus}})
    async def load(
        request: LoadRequest,
        reuse: Annotated[str | None, _REUSE] = None,
        attaching: Annotated[bool, _ATTACHING] = False,
    ) -> JsonReply:
        """Make a model resident: 200 once it is ready, or 202 early with `"wait": false`."""
        if not request.follow:
            alias = await services.loader.start(
                request, None, reuse, intent=Intent(attaching=attaching)
            )
        elif followed := await services.followers.follow(request):
            alias = followed
        else:
            empty = f"{request.summary} has no version yet; the name gets the first that appears"
            waiting = replace(status_of(request.name or ""), warnings=(empty,))
            return JsonReply(status_to_json(waiting), 202)
        if request.wait:
            await alias.wait_until_ready()
        if alias.ended.is_set() and not attaching:
            await alias.wait_until_whole()
        return JsonReply(status_to_json(registry.status(alias)), 200 if request.wait else 202)

    @app.get("/models", response_model=list[ModelStatus])
    async def models() -> JsonReply:
        return JsonReply([status_to_json(registry.status(alias)) for alias in registry.listed()])

    # A name may hold slashes, so a model's own routes come before the model's.
    @app.get("/models/{name:path}/events", response_class=EventStream, status_code=200)
    async def events(name: str) -> EventStream:
        """The model's status as server-sent events, until it is ready or has failed."""
        return EventStream(watchers.follow(registry.latest(name), name))

    add_download_routes(app, registry)
    add_peer_routes(app, registry, services.swarm)

    @app.get("/models/{name:path}", response_model=ModelStatus)
    async def status(name: str) -> JsonReply:
        """One model, by name or by id."""
        return JsonReply(status_to_json(status_of(name)))

    @app.delete("/models/{name:path}")
    async def unload(name: str, force: bool = False) -> dict[str, str | None]:
        """Cancel or unload: 409 while clients are attached, unless forced."""
        alias = await registry.unload(name, force=force)
        return {"id": alias.model.id, "name": alias.name} if alias else {"id": None, "name": name}


def _add_operator_routes(app: FastAPI, services: Services, socket_path: str) -> None:
    @app.get("/healthz")
    async def health() -> Health:
        """Liveness, and where the attach socket is."""
        return Health(
            status="ok",
            version=streamer.__version__,
            protocol=PROTOCOL,
            socket=socket_path,
            instance=services.instance,
        )

    @app.get("/readyz", responses={503: {"model": Failure}})
    async def readiness() -> JsonReply:
        """200 once the preloads are ready, and 503 before."""
        if waiting := len(services.preloads.waiting):
            # This route needs no token, so the message names no source.
            message = f"{waiting} preloads are not ready; see `streamer ls` and the log"
            return refusal(503, "not_ready", message)
        return JsonReply({"status": "ready"})

    @app.get("/activity", response_model=Activity)
    async def activity() -> JsonReply:
        """Why the daemon is not ready, the loads that have no id yet, and recent failures."""
        return JsonReply(asdict(activity_of(services)))

    @app.get("/memory", response_model=Memory)
    async def memory() -> JsonReply:
        """Each tier's budget and use, in bytes of weights and small files."""
        return JsonReply(services.registry.budget.by_tier())

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(render_metrics(services.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", response_class=HTMLResponse)
    async def page() -> Response:
        """The status page."""
        return await status_page()
