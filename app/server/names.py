"""The routes that move names, and that tell what a name has and has had."""

import os
from dataclasses import asdict
from functools import partial

from fastapi import FastAPI, Response

from streamer.errors import NotAllowedError, quote
from streamer.protocol.daemon_api import MODEL_ID
from streamer.protocol.status import ModelStatus, Move, status_to_json

from ..loading.moves import give_alias, require_history, resident, roll_back
from ..peers.sending import off_loop
from ..schema import AliasRequest, RollbackRequest
from .events import EventStream, moves_of
from .replies import JsonReply
from .rights import Level
from .services import Services
from .view import Seen


class Encoded(Response):
    media_type = "application/octet-stream"


def add_name_routes(app: FastAPI, services: Services) -> None:
    @app.post("/alias", response_model=ModelStatus)
    async def alias(view: Seen, request: AliasRequest) -> JsonReply:
        """Point a name at the weights and files of another name or of an id, in one step."""
        name = view.rights.own_name(request.name)
        if not view.rights.is_private(name):  # `streamer run` keeps its model under such a name.
            view.rights.require(Level.ADMIN, "alias")
        own = {"name": name, "target": view.own(request.target)}
        moved = await give_alias(services.loader, request.model_copy(update=own), view)
        return JsonReply(status_to_json(view.status(moved)))

    @app.post("/rollback", response_model=ModelStatus)
    async def rollback(view: Seen, request: RollbackRequest) -> JsonReply:
        """Give a name exactly the weights that it had before, or fail."""
        name = view.rights.own_name(request.name)
        # Decide here, or the answer would tell whether another team holds those weights.
        entry = view.history.before(name)
        if entry and not (resident(view, entry) or view.has_sources(entry.info.source)):
            raise NotAllowedError(
                f"the earlier weights of {quote(name)} are no longer resident, and are outside "
                "the sources that this token may read"
            )
        moved = await roll_back(services.loader, name, view.rights.reach)
        return JsonReply(status_to_json(view.status(moved)))

    @app.get("/history/{name:path}", response_model=list[Move])
    async def history(view: Seen, name: str) -> JsonReply:
        """The weights that a name has had, the oldest first."""
        moves = (
            Move(
                id=it.info.id,
                source=view.shown_source(it.info.source),
                version=it.info.version,
                cause=it.cause,
                time=it.time,
                resident=resident(view, it) is not None,
            )
            for it in require_history(view, name)
        )
        return JsonReply(list(map(asdict, moves)))

    # It never ends, which tools that try each route of the schema would not survive.
    @app.get("/watch/{name:path}", include_in_schema=False)
    async def watch(view: Seen, name: str) -> EventStream:
        require_history(view, name)
        return EventStream(moves_of(services, view, name))

    @app.get("/files/{name:path}", response_class=Encoded, status_code=200)
    async def files(view: Seen, name: str) -> Encoded:
        """A name's small files, in the SDK's own encoding. Empty if it has none."""
        while True:
            await (alias := await view.when_admitted(name)).wait_for_files()
            if alias in view.aliases:
                break
        if error := alias.error:
            raise error
        body = b""
        if found := view.files_for(name, alias):
            with view.budget.using(found.allocation) as segment:
                body = await off_loop(partial(os.pread, segment.fd, segment.size, 0))
        return Encoded(body, headers={MODEL_ID: alias.model.id})
