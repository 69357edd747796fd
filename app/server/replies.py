"""HTTP replies. An error's body is `{code, message}`."""

import json
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiofiles
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, Response
from starlette.exceptions import HTTPException

from streamer import errors

from .view import VIEW

_STATUSES: dict[type[errors.StreamerError], int] = {
    errors.OptionError: 422,
    errors.FormatError: 422,
    errors.IntegrityError: 422,
    errors.DeviceError: 422,
    errors.NotFoundError: 404,
    errors.UnknownModelError: 404,
    errors.DeniedError: 403,
    errors.NotAllowedError: 403,
    errors.UnauthorizedError: 401,
    errors.ForbiddenError: 403,
    errors.ConflictError: 409,
    errors.BusyError: 429,
    errors.SourceError: 502,
    errors.UnreachableError: 503,
    errors.BudgetError: 507,
}


class JsonReply(JSONResponse):
    def render(self, content: Any) -> bytes:
        # Keep ASCII escapes, which can carry even a file name that is not valid Unicode.
        return json.dumps(content).encode()


def refusal(status: int, code: str, message: str) -> JsonReply:
    headers = {"Retry-After": "1"} if status == 429 else None
    return JsonReply({"code": code, "message": message}, status, headers)


def refusal_for(error: errors.StreamerError) -> JsonReply:
    status = next((_STATUSES[kind] for kind in type(error).mro() if kind in _STATUSES), 500)
    return refusal(status, error.code, str(error))


async def status_page(status: int = 200) -> Response:
    async with aiofiles.open(Path(__file__).with_name("status_page.html"), "rb") as file:
        page = await file.read()
    return HTMLResponse(page, status, {"Content-Security-Policy": "frame-ancestors 'none'"})


def answer_errors(app: FastAPI) -> None:
    @app.exception_handler(errors.StreamerError)
    async def failed(request: Request, error: errors.StreamerError) -> JsonReply:
        return refusal_for(request.scope[VIEW].shown_error(error))

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> JsonReply:
        # Name the fields but not their values, since one may be a key or a signed URL.
        problems = [
            f"{_field(it['loc'])}: {it['msg'].removeprefix('Value error, ')}"
            for it in error.errors()[:5]
        ]
        return refusal(422, errors.OptionError.code, "; ".join(problems))

    @app.exception_handler(HTTPException)
    async def unrouted(_: Request, error: HTTPException) -> JsonReply:
        reply = refusal(error.status_code, HTTPStatus(error.status_code).name.lower(), error.detail)
        reply.headers.update(error.headers or {})
        return reply


def _field(location: tuple[str | int, ...]) -> str:
    named = [part for part in location[:2] if isinstance(part, str)]
    return errors.quote(named[-1])
