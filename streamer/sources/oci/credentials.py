"""The login that `docker login`, `oras login` or a credential helper has for a registry."""

import base64
import json
import os
import re
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streamer.errors import DeniedError, quote
from streamer.runtime.job import Job
from streamer.sources.http.stalls import TICK
from streamer.urls import without_secrets

from .names import DOCKER_HUB, Reference, server_of

_DOCKER_HUB_KEY = "https://index.docker.io/v1/"
_TOKEN_USER = "<token>"


@dataclass(frozen=True, repr=False)
class Login:
    origin: str
    """Where it was found, for messages."""
    basic: str | None = None
    """`user:password`, in base 64."""
    refresh_token: str | None = None
    registry_token: str | None = None


def find_login(job: Job, reference: Reference) -> Login | None:
    for path in _config_files():
        try:
            config = json.loads(path.read_bytes().strip() or b"{}")
            if login := _in_config(job, config, reference, str(path)):
                return login
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            raise DeniedError(f"{path} cannot be read: {error.strerror}; check it") from None
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise DeniedError(f"{path} is no valid Docker config; log in again") from None
    return None


def _config_files() -> list[Path]:
    """Podman's and Docker's. A variable names the only one to read."""
    if file := os.environ.get("REGISTRY_AUTH_FILE"):
        return [Path(file)]
    if folder := os.environ.get("DOCKER_CONFIG"):
        return [Path(folder, "config.json")]
    files = [Path(os.path.expanduser("~/.docker/config.json"))]
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        files.append(Path(runtime, "containers/auth.json"))
    return files


def _in_config(job: Job, config: Any, reference: Reference, origin: str) -> Login | None:
    helper = _entry_for(config.get("credHelpers"), reference) or config.get("credsStore")
    key = _DOCKER_HUB_KEY if reference.server == DOCKER_HUB else reference.registry
    if helper and (login := _from_helper(job, helper, key)):
        return login
    entry = _entry_for(config.get("auths"), reference) or {}
    basic = None
    if entry.get("auth"):
        basic = base64.b64encode(base64.b64decode(entry["auth"] + "==")).decode()
    elif entry.get("username"):
        basic = _basic(entry["username"], entry.get("password") or "")
    tokens = [str(entry.get(it) or "") or None for it in ("identitytoken", "registrytoken")]
    return Login(origin, basic, *tokens) if basic or any(tokens) else None


def _entry_for(entries: Any, reference: Reference) -> Any:
    """Keys are hosts, URLs or, for Podman, namespaces, of which the longest wins."""
    found = {}
    for key, entry in (entries or {}).items():
        _, scheme, rest = key.rpartition("://")
        host, _, namespace = rest.strip("/").partition("/")
        namespace = "" if scheme or namespace in ("v1", "v2") else namespace
        is_within = not namespace or f"{reference.repository}/".startswith(f"{namespace}/")
        if entry and is_within and server_of(host.lower()) == reference.server:
            found[len(namespace), not scheme] = entry
    return found[max(found)] if found else None


def _from_helper(job: Job, helper: str, key: str) -> Login | None:
    if not re.fullmatch(r"[\w.-]+", helper):
        raise ValueError(helper)
    program = f"docker-credential-{helper}"
    try:
        status, output, errors = _run(job, program, key)
    except OSError as error:
        raise HelperError(f"{program} cannot be run ({error.strerror})") from None
    if status:
        if b"credentials not found" in (said := output + errors).lower():
            return None
        cause = without_secrets(said.decode(errors="replace").strip())
        raise HelperError(f"{program} failed with {quote(cause, 200)}")
    try:
        answer = json.loads(output)
        user, secret = answer["Username"], answer["Secret"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise HelperError(f"{program} gave no valid answer") from None
    if user == _TOKEN_USER:
        return Login(program, refresh_token=str(secret))
    return Login(program, _basic(user, secret)) if secret else None


class HelperError(Exception):
    """A credential helper has failed. A public repository can still be read without it."""


def _run(job: Job, program: str, key: str) -> tuple[int, bytes, bytes]:
    """A helper may wait for a keychain or a network, so it keeps to the timeout and the job."""
    pipe, deadline = subprocess.PIPE, time.monotonic() + job.config.timeout
    with subprocess.Popen([program, "get"], stdin=pipe, stdout=pipe, stderr=pipe) as process:
        try:
            request: bytes | None = key.encode()
            while time.monotonic() < deadline:
                job.raise_if_cancelled()
                with suppress(subprocess.TimeoutExpired):
                    output, errors = process.communicate(request, TICK)
                    return process.returncode, output, errors
                request = None
            raise HelperError(f"{program} gave no answer in {job.config.timeout:g} s")
        finally:
            process.kill()


def _basic(user: str, password: str) -> str:
    return base64.b64encode(f"{user}:{password}".encode(errors="replace")).decode()
