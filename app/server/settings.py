"""The daemon's settings: flags first, then `STREAMER_*` variables."""

import ipaddress
import json
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from streamer.errors import OptionError, quote
from streamer.protocol.daemon_api import read_tokens
from streamer.units import parse_size
from streamer.urls import expand_home, origin_of, scheme_of

from ..schema import LoadRequest

_DEFAULT_PORT = 8470
# A name ends at the first `=`, unless what comes before is plainly a path or a URL.
_NAMED = re.compile(r"(?![./~]|[^=]*://)([^=]+)=(.+)", re.DOTALL)
_JSON_LIST = re.compile(r'^\[|\[\s*"')


def _size(value: object) -> object:
    return parse_size(value) if isinstance(value, str) else value


def _port(value: object) -> object:
    # Kubernetes sets STREAMER_PORT=tcp://... in every pod that sees a Service named streamer.
    return _DEFAULT_PORT if str(value).startswith("tcp://") else value


def _items(value: Any) -> Any:
    """A variable holds a JSON list, or items between commas or spaces."""
    if not isinstance(value, str):
        return value
    value = value.removeprefix("\ufeff").strip()  # `$(cat file)` keeps a byte-order mark.
    if not _JSON_LIST.search(value):
        return re.findall(r"[^,\s]+", value)
    try:
        return json.loads(value)
    except ValueError as error:
        raise ValueError(f"looks like a JSON list, but is not valid JSON: {error}") from None


def _preload(text: object) -> dict[str, object]:
    if not isinstance(text, str):
        raise ValueError("must be [NAME=]SOURCE")
    named = _NAMED.fullmatch(text)
    name, source = named.groups() if named else (None, text)
    if not scheme_of(source):
        source = os.path.join(os.getcwd(), expand_home(source))
    return {"source": source, "name": name, "pin": True, "wait": False}


def _followed(text: object) -> dict[str, object]:
    if not isinstance(text, str) or not _NAMED.fullmatch(text):
        raise ValueError("must be NAME=CHANNEL")
    return _preload(text) | {"pin": None, "follow": True}


def _peer(url: str) -> str:
    if scheme_of(url) not in ("http", "https") or re.search(r"[@?#]|[^!-~]", url):
        raise ValueError("must be a daemon's URL, such as http://streamer-peers:8470")
    origin_of(url)
    return url


PeerUrl = Annotated[str, AfterValidator(_peer)]
Size = Annotated[int | None, BeforeValidator(_size)]
Preload = Annotated[LoadRequest, BeforeValidator(_preload)]
Followed = Annotated[LoadRequest, BeforeValidator(_followed)]
LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)]


class Settings(BaseModel):
    host: str = "127.0.0.1"
    port: Annotated[int, BeforeValidator(_port)] = Field(_DEFAULT_PORT, ge=0, le=65535)
    socket: Path | None = None
    preload: Annotated[list[Preload], BeforeValidator(_items)] = []
    follow: Annotated[list[Followed], BeforeValidator(_items)] = []
    host_memory: Size = None
    gpu_memory: Size = None
    reserve: Size = None
    cache_dir: Path | None = None
    cache_size: Size = None
    state_dir: Path | None = None
    allow: Annotated[list[str], BeforeValidator(_items)] = []
    peer: Annotated[list[PeerUrl], BeforeValidator(_items)] = []
    token_file: Path | None = None
    tokens_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    peer_ca: Path | None = None
    max_loads: int = Field(64, ge=1)
    log_level: LogLevel = "info"

    @cached_property
    def tokens(self) -> list[str]:
        """Those of `token_file`, at the start."""
        return read_tokens(self.token_file) if self.token_file else []


def read_settings(**flags: Any) -> Settings:
    variables = {name: os.getenv(f"STREAMER_{name.upper()}") for name in Settings.model_fields}
    values = {name: value for name, value in variables.items() if value}
    values |= {name: value for name, value in flags.items() if value is not None}
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        flag = f"--{name.replace('_', '-')} (STREAMER_{name.upper()})"
        raise OptionError(f"{flag}: {problem['msg'].removeprefix('Value error, ')}") from None
    _check_access(settings)
    if settings.cache_size is not None and settings.cache_dir is None:
        raise OptionError("--cache-size bounds --cache-dir; pass that too")
    names = [request.name for request in (*settings.preload, *settings.follow)]
    if twice := [it.name for it in settings.follow if names.count(it.name) > 1]:
        raise OptionError(f"--follow: the name {quote(twice[0])} is given twice; give it once")
    return settings


def _check_access(settings: Settings) -> None:
    if not (settings.tokens or settings.tokens_file or is_loopback(settings.host)):
        raise OptionError(
            f"--host {settings.host} is beyond loopback, so it needs a token; pass --token-file"
        )
    if settings.peer and settings.tokens_file and not settings.tokens:
        raise OptionError("--peer needs --token-file, since no scoped token is a peer's")
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise OptionError("--tls-cert and --tls-key go together; pass both")
    if settings.peer_ca and any(scheme_of(url) == "http" for url in settings.peer):
        raise OptionError("--peer-ca checks no peer at an http:// URL; give --peer as https://")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
