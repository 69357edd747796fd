"""Google Cloud Storage's variables, and its credentials from google-auth."""

import json
import math
import os
import ssl
from datetime import UTC
from functools import cache, partial
from typing import Any

from streamer.runtime.job import Job
from streamer.runtime.linux import create_memfd
from streamer.sources.variables import first_set, is_on
from streamer.units import KiB

from .setup import Cloud, Setup, Token

_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_NO_KEY = {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}


def set_up(job: Job, bucket: str) -> Setup:
    options: dict[str, Any] = {}
    if host := os.environ.get("STORAGE_EMULATOR_HOST", "").rstrip("/"):
        options = {"base_url": host if "://" in host else f"http://{host}", "skip_signature": True}
    if key_file := _key_file():
        return Setup(bucket, options | {"service_account": key_file})
    if first_set("GOOGLE_SERVICE_ACCOUNT_KEY"):
        return Setup(bucket, options)
    token = None
    if not (host or is_on("GOOGLE_SKIP_SIGNATURE") or first_set("GOOGLE_BEARER_TOKEN")):
        try:
            token = _default_token()
        except ImportError:
            return Setup(bucket, _without_google_auth())
    return Setup(bucket, options | {"service_account": _empty_key_file(job)}, token)


def _key_file() -> str | None:
    """The key that obstore's variables name. Two of them often hold an account's name instead."""
    if path := first_set("GOOGLE_SERVICE_ACCOUNT_PATH"):
        return path
    path = os.environ.get("GOOGLE_SERVICE_ACCOUNT", "")
    if path.endswith(".json") or _holds_key(path):
        return path
    path = os.environ.get("SERVICE_ACCOUNT", "")
    return path if _holds_key(path) else None


def _holds_key(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return b'"private_key"' in file.read(64 * KiB)


def _empty_key_file(job: Job) -> str:
    """obstore fails on any key file of the environment that it cannot read, unless given one."""
    fd = create_memfd("streamer-gcs")
    job.add_cleanup(partial(os.close, fd))
    os.write(fd, json.dumps(_NO_KEY).encode())
    return f"/proc/self/fd/{fd}"


def _without_google_auth() -> dict[str, Any]:
    """obstore finds the credentials, but must not take an account's name for a key file."""
    default = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS", "")
    misread = first_set("SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT")
    return {"service_account": default} if misread and _holds_key(default) else {}


def _default_token() -> Token:
    """Application Default Credentials."""
    import google.auth
    from google.auth.credentials import with_scopes_if_required
    from google.auth.exceptions import TransportError
    from google.auth.transport.requests import Request

    request = Request()
    # Tokens come through the same proxy as objects do, and with the same trust.
    request.session.verify = ssl.get_default_verify_paths().cafile or True
    if proxy := first_set("GOOGLE_PROXY_URL"):
        request.session.proxies = {"https": proxy}

    @cache
    def find() -> Any:
        # Add the scope afterwards. With one, google-auth also asks a server for the project's id.
        scoped: Any = with_scopes_if_required
        found = scoped(google.auth.default(request=request)[0], [_SCOPE])
        # A service account's key then signs its own tokens, with no request.
        signs = hasattr(found, "with_always_use_jwt_access")
        return found.with_always_use_jwt_access(True) if signs else found

    def fetch() -> tuple[str, float]:
        credentials = find()
        credentials.refresh(request)
        ends = credentials.expiry
        return credentials.token, ends.replace(tzinfo=UTC).timestamp() if ends else math.inf

    def is_transient(error: Exception) -> bool:
        causes = error, error.__cause__
        return any(isinstance(e, TransportError) or getattr(e, "retryable", False) for e in causes)

    return Token(fetch, is_transient)


GCS = Cloud(
    store="GCSStore",
    extra="gcs",
    variables="GOOGLE_",
    advice="GOOGLE_APPLICATION_CREDENTIALS, or GOOGLE_SKIP_SIGNATURE=true for a public bucket",
    set_up=set_up,
)
