"""The scope that each route needs. One that is not listed here needs the daemon's own token."""

from collections.abc import Sequence

from starlette.routing import BaseRoute, Match, Route
from starlette.types import Scope

from ..peers import ROUTE, SHARING_ROUTE
from .rights import Level
from .view import View

RULES: dict[tuple[str, str], Level] = {
    ("GET", "/"): Level.ATTACH,
    ("GET", "/docs"): Level.ATTACH,
    ("GET", "/docs/oauth2-redirect"): Level.ATTACH,
    ("GET", "/openapi.json"): Level.ATTACH,
    ("GET", "/activity"): Level.ATTACH,
    ("GET", "/memory"): Level.ATTACH,
    ("GET", "/metrics"): Level.ATTACH,
    ("GET", "/models"): Level.ATTACH,
    ("GET", "/models/{name}"): Level.ATTACH,
    ("GET", "/models/{name}/events"): Level.ATTACH,
    ("GET", "/models/{name}/model.safetensors"): Level.ATTACH,
    ("GET", "/files/{name}"): Level.ATTACH,
    ("GET", "/history/{name}"): Level.ATTACH,
    ("GET", "/watch/{name}"): Level.ATTACH,
    ("POST", "/load"): Level.LOAD,
    ("DELETE", "/models/{name}"): Level.LOAD,
    ("POST", "/alias"): Level.LOAD,  # For any name but a generated one, its handler asks for more.
    ("POST", "/rollback"): Level.ADMIN,
    ("POST", "/publish/{name}"): Level.ADMIN,
    ("PUT", "/publish/{name}"): Level.ADMIN,
    ("GET", ROUTE): Level.DAEMON,
    ("GET", SHARING_ROUTE): Level.DAEMON,
}
"""`{name}` is checked here. A handler checks the names in its body, and answers from `Seen`."""


def apply_rule(routes: Sequence[BaseRoute], request: Scope, view: View) -> None:
    """Raise unless the token may make this request, and give its path the token's own name."""
    route, parameters = _route_for(routes, request)
    if route is None:
        return  # The router answers 404 or 405.
    method = "GET" if request["method"] == "HEAD" else request["method"]
    path = route.path_format if isinstance(route, Route) else "that route"
    view.rights.require(RULES.get((method, path), Level.DAEMON), f"{method} {path}")
    if (name := parameters.get("name")) is not None:
        takes_ids = method in ("GET", "DELETE")
        own = view.own(name) if takes_ids else view.rights.own_name(name)
        request["path"] = path.replace("{name}", own)


def _route_for(
    routes: Sequence[BaseRoute], request: Scope
) -> tuple[BaseRoute | None, dict[str, str]]:
    for route in routes:
        match, found = route.matches(request)
        if match is Match.FULL:
            return route, found.get("path_params", {})
    return None, {}
