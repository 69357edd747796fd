"""The HTTP API."""

import json
from collections.abc import AsyncIterator

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse, PlainTextResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST

import streamer
from streamer.protocol.attach import PROTOCOL
from streamer.protocol.status import Failure, ModelStatus, status_to_json

from ..peers.serving import add_download_routes
from ..schema import Health, LoadRequest, Memory, Reuse
from .auth import Gate, Token
from .replies import JsonReply, answer_errors, refusal, status_page
from .residency import Residency

_EVENT_SECONDS = 0.1


class EventStream(StreamingResponse):
    media_type = "text/event-stream"


def make_app(residency: Residency, socket_path: str, token: Token | None) -> FastAPI:
    failure = {
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Failure"}}}
    }
    app = FastAPI(
        title="streamer",
        version=streamer.__version__,
        redoc_url=None,
        responses={code: {"description": "Refused", **failure} for code in ("4XX", "5XX")},
    )
    app.add_middleware(Gate, token)
    answer_errors(app)
    _add_model_routes(app, residency)
    _add_operator_routes(app, residency, socket_path)
    return app


def _add_model_routes(app: FastAPI, residency: Residency) -> None:
    registry = residency.registry

    @app.post("/load", response_model=ModelStatus, responses={202: {"model": ModelStatus}})
    async def load(request: LoadRequest, reuse: Reuse = None) -> JsonReply:
        """Make a model resident: 200 once it is ready, or 202 early with `"wait": false`."""
        label = await residency.loader.start(request, reuse=reuse)
        if request.wait:
            await label.outcome()
        return JsonReply(status_to_json(label.status()), 200 if request.wait else 202)

    @app.get("/models", response_model=list[ModelStatus])
    async def models() -> JsonReply:
        return JsonReply([status_to_json(label.status()) for label in registry.labels])

    # A name may hold slashes, so a model's own routes come before the model's.
    @app.get("/models/{name:path}/events", response_class=EventStream, status_code=200)
    async def events(name: str) -> EventStream:
        """The model's status as server-sent events, until it is ready or has failed."""
        labels = registry.follow(registry.latest(name), name, _EVENT_SECONDS)

        async def lines() -> AsyncIterator[str]:
            async for label in labels:
                yield f"data: {json.dumps(status_to_json(label.status()))}\n\n"

        return EventStream(lines(), headers={"Cache-Control": "no-store"})

    add_download_routes(app, registry, residency.holdings)

    @app.get("/models/{name:path}", response_model=ModelStatus)
    async def status(name: str) -> JsonReply:
        """One model, by name or by id."""
        return JsonReply(status_to_json(registry.find(name).status()))

    @app.delete("/models/{name:path}")
    async def unload(name: str, force: bool = False) -> dict[str, str | None]:
        """Cancel or unload: 409 while clients are attached, unless forced."""
        label = await registry.unload(name, force=force)
        return {"id": label.model.id, "name": label.name} if label else {"id": None, "name": name}


def _add_operator_routes(app: FastAPI, residency: Residency, socket_path: str) -> None:
    @app.get("/healthz")
    async def health() -> Health:
        """Liveness, and where the attach socket is."""
        return Health(
            status="ok",
            version=streamer.__version__,
            protocol=PROTOCOL,
            socket=socket_path,
            instance=residency.instance,
        )

    @app.get("/readyz", responses={503: {"model": Failure}})
    async def readiness() -> JsonReply:
        """200 once the preloads are ready, and 503 before."""
        if waiting := residency.preloads.waiting:
            # Anyone may ask, so it names no source.
            message = f"{waiting} preloads are not ready; see `streamer ls` and the log"
            return refusal(503, "not_ready", message)
        return JsonReply({"status": "ready"})

    @app.get("/memory", response_model=Memory)
    async def memory() -> JsonReply:
        """Each tier's budget and use, in bytes of weights."""
        return JsonReply(residency.holdings.by_tier())

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(residency.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", response_class=HTMLResponse)
    async def page() -> Response:
        """The status page."""
        return status_page()
