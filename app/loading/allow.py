"""`--allow` and scoped tokens: the sources that a client may have the daemon read."""

import os
import re
import socket
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from os.path import realpath
from pathlib import PurePath
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from streamer.errors import NotAllowedError, OptionError, quote
from streamer.runtime.guard import Guard
from streamer.sources import is_for_fsspec, is_known, known_schemes, local_path
from streamer.sources.oci.names import split_reference
from streamer.urls import chain_links, origin_of, redact, scheme_of, split_version, without_logins

from ..schema import Reach

_BY_FLAG = "this daemon may read; add it to --allow"
_BY_TOKEN = "this token may read; add it to the token's sources"
_WEB = ("http", "https")
_HUB_SNAPSHOT = re.compile(r"((.*)/models--[^/]+)/snapshots/[^/]+/.+", re.DOTALL)
_HUB_REVISION = re.compile(
    r"((?:datasets|spaces|kernels)/)?([^/@]+)(?:/([^/@]*))?@([^/]*)(.*)", re.DOTALL
)
# IPv6 ranges whose last 32 bits are an IPv4 address: mapped, compatible, translated and NAT64.
_IPV4_IN_IPV6 = [ip_network(f"{n}/96") for n in ("::ffff:0:0", "::", "::ffff:0:0:0", "64:ff9b::")]
# Metadata services that are not on a link-local address: AWS's and Google's IPv6, and Alibaba's.
_METADATA = [ip_network(net) for net in ("fd00:ec2::/32", "fd20:ce::254", "100.100.100.200")]


class _Url(NamedTuple):
    """A URL, split into the parts that are compared with a prefix."""

    scheme: str
    host: str
    """A host, a bucket, or an organisation on the Hub."""
    port: int | None
    segments: tuple[str, ...]
    """The parts of the path, not yet percent-decoded."""
    revision: str | None = None
    """A revision on the Hub, or an object's version on S3."""


class Prefixes:
    """Paths and URLs. `subject` is what an error calls one that makes no sense."""

    def __init__(self, prefixes: Sequence[str], subject: str) -> None:
        local = [p for p in prefixes if scheme_of(p) in (None, "file")]
        self._folders = [_folder_prefix(p, subject) for p in local]
        self._urls = [_url_prefix(p, subject) for p in prefixes if p not in local]
        self.addresses = {_address(p.host) for p in self._urls if p.scheme in _WEB}
        servers = (p for p in prefixes if scheme_of(p) == "oci" or is_for_fsspec(p))
        self.addresses |= {_address(_host_of(p)) for p in servers}

    def spells(self, source: str) -> bool:
        """Whether it is written as under one of them. It follows no link, and so does no I/O."""
        with suppress(OptionError):
            if scheme_of(source) in (None, "file"):
                return _is_under(os.path.normpath(local_path(source)), self._folders)
            return self.has_url(source)
        return False

    def has_url(self, url: str) -> bool:
        parts = _split(url)
        return any(_covers(prefix, parts) for prefix in self._urls)

    def has_any_host(self, scheme: str) -> bool:
        return any(prefix == (scheme, "", None, (), None) for prefix in self._urls)

    def has_file(self, path: str, real: str) -> bool:
        folders = [realpath(folder) for folder in self._folders]
        if _is_under(real, folders):
            return True
        # A snapshot in a Hub cache is links to blobs, which lie beside it or beside its repository.
        parent, name = os.path.split(path)
        link = os.path.join(realpath(parent), name)
        hub = _HUB_SNAPSHOT.fullmatch(link) if _is_under(link, folders) else None
        return bool(hub and _is_under(real, [f"{hub[1]}/blobs", f"{hub[2]}/blobs"]))


class AllowGuard(Guard):
    """Allows what lies under one of `prefixes`, or everything if there are none.

    Either way, a link-local address is allowed only if a prefix spells it out. With `reach`, a
    source must also lie under one of that token's. A source for fsspec always needs a prefix,
    unless `prefixes` is `None`: that is for a process that has no client but its own user.
    """

    def __init__(self, prefixes: Sequence[str] | None, reach: Reach | None = None) -> None:
        allowed = Prefixes(prefixes or (), "--allow")
        self._addresses = allowed.addresses
        self._for_fsspec = None if prefixes is None else allowed
        self._limits: dict[str, Prefixes] = {}
        """By how a refusal ends."""
        if reach:
            self._limits[_BY_TOKEN] = Prefixes(reach.sources, "the token's source")
        if prefixes:
            self._limits[_BY_FLAG] = allowed

    def check_source(self, source: str) -> None:
        """Check a source by its name alone, as for an adopted model, which is not read again."""
        if scheme_of(source) in (None, "file"):
            self.check_path(os.path.join(os.getcwd(), local_path(source)))
        else:
            self.check_url(source, source)

    def check_path(self, path: str) -> None:
        # A refusal names `path`, so as not to reveal where a link leads.
        self._require(path, lambda it: "\0" not in path and it.has_file(path, realpath(path)))

    def check_opened(self, path: str, fd: int) -> None:
        self._require(path, lambda it: it.has_file(path, os.readlink(f"/proc/self/fd/{fd}")))

    def check_url(self, url: str, origin: str) -> None:
        if scheme_of(url) in _WEB:
            host = origin_of(url).host
            self.check_address(host, host)
        if is_for_fsspec(origin) and self._for_fsspec:
            self._check_for_fsspec(origin, self._for_fsspec)
        self._require(origin, lambda it: it.has_url(origin))
        # Skip other schemes, whose endpoints the operator configures or the name itself gives.
        if scheme_of(origin) in _WEB:
            self.check_redirect(url, origin)

    def check_redirect(self, url: str, origin: str) -> None:
        # Follow any redirect from the Hub, since the names of its CDNs change without notice.
        if self._limits and not _is_on_registry(url, origin):
            how = f", to which {quote(redact(origin), 300)} leads,"
            self._require(url, lambda it: it.has_url(url) or _is_on_hub(origin), how)

    def check_address(self, address: str, host: str) -> None:
        ip = _address(address)
        if ip is None or ip in self._addresses:
            return
        if ip.is_link_local or any(ip in network for network in _METADATA):
            raise NotAllowedError(
                f"{quote(host)} is at {ip}, a link-local or metadata address; "
                "to read from it, name that address in --allow"
            )

    def _check_for_fsspec(self, source: str, allowed: Prefixes) -> None:
        """fsspec opens its own files and connections, which no other check sees."""
        shown = quote(redact(source), 300)
        if chain_links(source)[1:]:
            raise NotAllowedError(
                f"{shown} is a chain of fsspec's URLs, which a daemon never reads; name the "
                "store itself, or load it without the daemon"
            )
        if not allowed.has_url(source):
            raise NotAllowedError(
                f"{shown} is read by fsspec, which a daemon uses only where it is told to; add "
                "it to --allow"
            )
        if (host := _host_of(source)) and allowed.has_any_host(scheme_of(source) or ""):
            self.check_address(host, host)
            with suppress(OSError, UnicodeError):  # It may be a bucket's name.
                for *_, address in socket.getaddrinfo(host, None):
                    self.check_address(str(address[0]), host)

    def _require(self, source: str, is_in: Callable[[Prefixes], bool], how: str = "") -> None:
        for ending, prefixes in self._limits.items():
            if not is_in(prefixes):
                shown = quote(redact(source), 300)
                raise NotAllowedError(f"{shown}{how} is outside the sources that {ending}")


def _folder_prefix(prefix: str, subject: str) -> str:
    path = local_path(prefix)
    if not os.path.isabs(path) or "\0" in path:
        raise OptionError(f"{subject} {quote(prefix)} must be an absolute path, or a URL")
    return path


def _url_prefix(prefix: str, subject: str) -> _Url:
    shown = f"{subject} {quote(redact(prefix))}"
    if not is_known(scheme_of(prefix) or ""):
        raise OptionError(f"{shown} has an unknown scheme; use {known_schemes()}")
    if is_for_fsspec(prefix) and (scheme_of(prefix) == "local" or chain_links(prefix)[1:]):
        raise OptionError(f"{shown} could lead to any file; give a plain path, or the store's URL")
    scheme, _, rest = prefix.partition("://")
    parts = _split(f"{scheme}://{rest.rstrip('/')}")
    if parts.scheme == "oci":
        reference, path = split_reference(prefix)
        if path.strip("/"):
            raise OptionError(f"{shown} has a path, but layers are read whole; end it at the tag")
        if not (reference.tag or reference.digest):
            parts = parts._replace(segments=parts.segments[:-1])
    is_named = parts.host or is_for_fsspec(prefix)
    if not is_named or redact(prefix) != prefix or "*" in prefix or ".." in parts.segments:
        raise OptionError(
            f"{shown} must be a host or a bucket and then whole path segments, with no "
            "credentials, query, wildcard or `..`"
        )
    return parts


def _is_under(path: str, folders: Iterable[str]) -> bool:
    return any(PurePath(path).is_relative_to(folder) for folder in folders)


def _split(url: str) -> _Url:
    scheme = scheme_of(url) or ""
    if scheme in _WEB:
        _, host, port = origin_of(url)
        return _Url(scheme, host, port, tuple(urlsplit(url).path.split("/")[1:]))
    if scheme == "oci":
        reference, path = split_reference(url)
        version = f":{reference.digest or reference.tag or 'latest'}"  # No repository has a `:`.
        repository = filter(None, reference.repository.split("/"))
        return _Url(scheme, reference.server, None, (*repository, version, *path.split("/")[1:]))
    url = without_logins(url) if is_for_fsspec(url) else url
    url, revision = split_version(url) if scheme == "s3" else (url, None)
    body = url.partition("://")[2]
    if scheme == "hf":
        body = body.removeprefix("models/")
        if match := _HUB_REVISION.fullmatch(body):
            kind, owner, name, revision, path = match.groups("")
            body = f"{kind}{owner}/{name}{path}"  # So `gpt2@main/a` is not the repository `gpt2/a`.
    host, *segments = body.split("/")
    return _Url(scheme, host, None, tuple(segments), revision or None)


def _covers(prefix: _Url, parts: _Url) -> bool:
    depth = len(prefix.segments)
    decode = unquote if parts.scheme in _WEB else str
    if not (prefix.host or prefix.segments):  # A whole scheme of fsspec's.
        return prefix.scheme == parts.scheme
    return (
        prefix[:3] == parts[:3]
        and prefix.revision in (None, parts.revision)
        and list(map(decode, prefix.segments)) == list(map(decode, parts.segments[:depth]))
        and not _climbs_out(parts.segments[depth:])
        and ".." not in re.split(r"[/\\]", unquote(parts.revision or ""))
    )


def _climbs_out(segments: Sequence[str]) -> bool:
    """Whether any server might read this relative path as leaving its folder.

    Servers differ on what they decode, how often, and on `\\` and `;`. So a segment counts as a
    step down only if it is one however it is read, and as many steps up as it might be.
    """
    depth = 0
    for segment in segments:
        decoded = unquote(unquote(unquote(segment)))
        pieces = [piece.partition(";")[0].strip() for piece in re.split(r"[/\\]", decoded)]
        depth += -pieces.count("..") or any(piece not in ("", ".") for piece in pieces)
        if depth < 0:
            return True
    return False


def _is_on_hub(source: str) -> bool:
    if scheme_of(source) not in _WEB:
        return scheme_of(source) == "hf"
    hub = _split((os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/"))
    parts = _split(source)
    return _covers(hub, parts) and "resolve" in parts.segments


def _is_on_registry(url: str, source: str) -> bool:
    """Whether a registry leads to itself, as many do for their tokens."""
    if scheme_of(source) != "oci":
        return False
    server = split_reference(source)[0].server
    return origin_of(url) == origin_of(f"{scheme_of(url)}://{server}")


def _host_of(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{url.partition('://')[2]}").hostname or ""
    return ""


def _address(host: str) -> IPv4Address | IPv6Address | None:
    """The address that `host` spells, in any form that a resolver accepts. `None` for a name."""
    host = host.strip("[]").partition("%")[0].removesuffix(".")
    try:
        ip = ip_address(host if ":" in host else socket.inet_aton(host))
    except (OSError, ValueError):
        return None
    if isinstance(ip, IPv4Address):
        return ip
    embeds_ipv4 = any(ip in network for network in _IPV4_IN_IPV6)
    return IPv4Address(ip.packed[-4:]) if embeds_ipv4 else ip.sixtofour or ip
