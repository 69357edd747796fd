"""Parsing URLs without breaking their signatures or showing their secrets."""

import base64
import os
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from .errors import OptionError

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]*)://")
_ACCESS_POINT = re.compile(
    r"(arn:[\w:-]+:(?:outpost/[\w-]+/)?accesspoint/[\w.-]+)(?:/(.*))?", re.DOTALL
)
_VERSION = re.compile(r"(.*)\?versionId=([\w.~%+=-]+)", re.DOTALL | re.ASCII)
# In these URLs, a plain word before `@` is a container, and no secret.
_CONTAINER = re.compile(r"(abfss?|wasbs?)://[\w$-]+@[^@/?#]+(?![^/?#])[^?#]*", re.IGNORECASE)
_LINK = re.compile(
    r"::(?![0-9a-fA-F:.]*\])"
)  # Between the URLs of a chain, and in no IPv6 address.
# In the URLs of our own sources, `::` is part of a key.
_CHAIN = re.compile(r"(?i)(?!(https?|file|s3|gs|az|hf|oci|abfss?|wasbs?|streamer):)[\w+.-]+://.*::")
_LOGIN = re.compile(r"((?:^|::)[\w+.-]+://)([^/]*)@")
_DEFAULT_PORTS = {"http": 80, "https": 443}
_PRINTABLE = "".join(map(chr, range(0x21, 0x7F)))
# The signatures of S3, GCS, CloudFront and Azure, and what each signer adds beside its own.
_SIGNING = {
    "x-amz-signature": r"x-amz-[\w-]+",
    "x-goog-signature": r"x-goog-[\w-]+",
    "signature": "awsaccesskeyid|x-amz-security-token|googleaccessid|expires|policy|key-pair-id",
    "sig": "se|st|sp|sv|sr|spr|skoid|sktid|skt|ske|sks|skv",
}


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @property
    def default_port(self) -> int:
        return _DEFAULT_PORTS[self.scheme]

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def expand_home(path: str) -> str:
    try:
        return os.path.expanduser(path)
    except ValueError:  # An impossible user name. Opening the path will report it.
        return path


def scheme_of(source: str) -> str | None:
    match = _URL.match(source)
    return match[1].lower() if match else None


def redact(source: str) -> str:
    """A source without the parts of a URL that may hold a secret."""
    if scheme_of(source) in (None, "file"):
        return source
    if in_container := _CONTAINER.match(source):
        return in_container[0]
    scheme, _, rest = source.partition("://")
    if scheme.lower() == "hf" and re.match(r"(?!hf_)[\w.-]+@", rest):  # As in `hf://gpt2@main`.
        return re.split("[?#]", source)[0]
    shown = without_logins(f"{scheme}://{re.split('[?#]', rest)[0]}")
    version = split_version(source)[1] if scheme.lower() == "s3" else None
    return f"{shown}?versionId={version}" if version else shown


def join(folder: str, path: str) -> str:
    """The source for `path` within a folder. A web URL keeps its query, which may be its token."""
    if scheme_of(folder) == "oci" and not re.search(r"://[^/]*/.*[:@]", folder):
        folder = f"{folder.rstrip('/')}:latest"  # Only a tag tells a path from the repository.
    elif _CHAIN.match(folder):
        folder = "/".join(split_store(folder))
    if scheme_of(folder) not in ("http", "https", "file"):
        return f"{folder.rstrip('/')}/{path}"
    base, mark, query = folder.partition("?")
    return f"{base.rstrip('/')}/{quote(path, errors='surrogateescape')}{mark}{query}"


def without_logins(url: str) -> str:
    """A URL, or a chain of them, without any `user:password@`."""
    return _LOGIN.sub(r"\1", url)


def logins_in(url: str) -> list[str]:
    return [login for _, login in _LOGIN.findall(url)]


def chain_links(url: str) -> list[str]:
    """The URLs in one of fsspec's chains, as in `zip://model::sftp://host/models.zip`."""
    return _LINK.split(url)


def split_store(url: str) -> tuple[str, str]:
    """The root and the key of a URL for fsspec. With `/` between them, they are such a URL too.

    A chain has its key at the start, so that moves: `zip://a::b.zip` becomes `zip://::b.zip!/a`.
    """
    first, *inner = chain_links(url)
    scheme, _, rest = first.partition("://")
    if not inner:
        host, _, key = rest.partition("/")
        return f"{scheme.lower()}://{host}", key
    archive, _, more = f"{'::'.join(inner)}/".partition("!/")
    return f"{scheme.lower()}://::{archive.rstrip('/')}!", f"{rest}/{more}".strip("/")


def without_secrets(text: str, *secrets: str) -> str:
    """A server's or a library's text without `secrets`, or any word long enough to be one."""
    for secret in filter(None, secrets):
        text = text.replace(secret, "...")
    return re.sub(r"://[^\s/]*@|[\w+/=%.-]{32,}", "...", text)


def split_bucket(url: str) -> tuple[str, str]:
    """The bucket and the key of an `s3://` URL. An access point's ARN counts as a bucket."""
    rest = url.partition("://")[2]
    if match := _ACCESS_POINT.fullmatch(rest):
        return match[1], match[2] or ""
    bucket, _, key = rest.partition("/")
    return bucket, key


def split_version(key: str) -> tuple[str, str | None]:
    """An S3 key or URL without its `?versionId=`, and that version, still percent-encoded."""
    match = _VERSION.fullmatch(key)
    return (match[1], match[2]) if match else (key, None)


def unsigned(url: str) -> str:
    """A URL without its signature, to identify its file. It may still hold secrets: hash it."""
    query = url.partition("#")[0].partition("?")[2].split("&")
    # Drop a parameter such as `policy` only beside its signature: alone, it may select the file.
    for signature in _SIGNING.keys() & {pair.partition("=")[0].lower() for pair in query}:
        signing = re.compile(f"({signature}|{_SIGNING[signature]})=", re.IGNORECASE)
        query = [pair for pair in query if not signing.match(pair)]
    return f"{redact(url)}?{'&'.join(query)}"


def origin_of(url: str) -> Origin:
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna").decode()
        if parts.scheme in _DEFAULT_PORTS and re.fullmatch(r"[\w.:%-]+", host):
            return Origin(parts.scheme, host, parts.port or _DEFAULT_PORTS[parts.scheme])
    except ValueError:
        pass
    # A password with a bare `/`, `?` or `#` in it is one way to get here.
    shown = "the source" if "@" in url else repr(redact(url))
    fix = "check its host and port, and percent-encode any password"
    if scheme_of(url) is None:
        fix = "start it with http:// or https://"
    raise OptionError(f"{shown} is not a valid HTTP URL; {fix}")


def basic_credentials(url: str) -> str | None:
    """The value of an authorization header for the URL's `user:password@`."""
    parts = urlsplit(url)
    if parts.username is None:
        return None
    pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    return f"Basic {base64.b64encode(pair.encode(errors='replace')).decode()}"


def request_target(url: str) -> str:
    """The path and query, byte for byte, but for spaces and letters that HTTP cannot carry."""
    parts = urlsplit(url)
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return quote(target, safe=_PRINTABLE, errors="replace")


SourceArgument = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def parse_source(source: SourceArgument) -> list[str]:
    single = isinstance(source, str | bytes | os.PathLike) or not isinstance(source, Iterable)
    try:
        names = [os.fsdecode(item) for item in ([source] if single else source)]  # type: ignore
    except TypeError:
        names = []
    if not names or not all(names):
        raise OptionError("source must be a path, a URL or a list of them, and not empty")
    return names
