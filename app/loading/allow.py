"""`--allow`: the sources that a client may have the daemon read."""

import os
import re
import socket
from collections.abc import Iterable, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from pathlib import PurePath
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from streamer.errors import NotAllowedError, OptionError, quote
from streamer.runtime.guard import Guard
from streamer.sources import SCHEMES, local_path
from streamer.urls import origin_of, redact, scheme_of, split_version

_WEB = ("http", "https")
_STORES = tuple(scheme for scheme in SCHEMES if scheme not in _WEB)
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


class AllowGuard(Guard):
    """Allows what lies under one of `prefixes`, or everything if there are none.

    Either way, a link-local address is allowed only if a prefix spells it out.
    """

    def __init__(self, prefixes: Sequence[str]) -> None:
        self._restricted = bool(prefixes)
        self._folders = [_folder_prefix(p) for p in prefixes if scheme_of(p) in (None, "file")]
        self._urls = [_url_prefix(p) for p in prefixes if scheme_of(p) not in (None, "file")]
        self._addresses = {_address(p.host) for p in self._urls if p.scheme in _WEB}

    def check_source(self, source: str) -> None:
        """Check a source by its name alone, as for an adopted model, which is not read again."""
        if scheme_of(source) in (None, "file"):
            self.check_path(os.path.join(os.getcwd(), local_path(source)))
        else:
            self.check_url(source, source)

    def check_path(self, path: str) -> None:
        if self._restricted:
            if "\0" in path:
                raise _refusal(path)
            self._check_file(path, os.path.realpath(path))

    def check_opened(self, path: str, fd: int) -> None:
        if self._restricted:
            self._check_file(path, os.readlink(f"/proc/self/fd/{fd}"))

    def check_url(self, url: str, origin: str) -> None:
        if scheme_of(url) in _WEB:
            host = origin_of(url).host
            self.check_address(host, host)
        if not self._restricted:
            return
        if not self._allows(origin):
            raise _refusal(origin)
        # Skip other schemes, whose endpoints the operator configures and no client can choose.
        if scheme_of(origin) in _WEB:
            self.check_redirect(url, origin)

    def check_redirect(self, url: str, origin: str) -> None:
        # Follow any redirect from the Hub, since the names of its CDNs change without notice.
        if self._restricted and not (self._allows(url) or _is_on_hub(origin)):
            raise _refusal(url, f", to which {quote(redact(origin), 300)} leads,")

    def check_address(self, address: str, host: str) -> None:
        ip = _address(address)
        if ip is None or ip in self._addresses:
            return
        if ip.is_link_local or any(ip in network for network in _METADATA):
            raise NotAllowedError(
                f"{quote(host)} is at {ip}, a link-local or metadata address; "
                "to read from it, name that address in --allow"
            )

    def _allows(self, url: str) -> bool:
        parts = _split(url)
        return any(_covers(prefix, parts) for prefix in self._urls)

    def _check_file(self, path: str, real: str) -> None:
        folders = [os.path.realpath(folder) for folder in self._folders]
        if _is_under(real, folders):
            return
        # A snapshot in a Hub cache is links to blobs, which lie beside it or beside its repository.
        parent, name = os.path.split(path)
        link = os.path.join(os.path.realpath(parent), name)
        hub = _HUB_SNAPSHOT.fullmatch(link) if _is_under(link, folders) else None
        if not (hub and _is_under(real, [f"{hub[1]}/blobs", f"{hub[2]}/blobs"])):
            raise _refusal(path)  # Name `path`, so as not to reveal where a link leads.


def _refusal(source: str, how: str = "") -> NotAllowedError:
    return NotAllowedError(
        f"{quote(redact(source), 300)}{how} is outside the sources that this daemon may read; "
        "add it to --allow"
    )


def _folder_prefix(prefix: str) -> str:
    path = local_path(prefix)
    if not os.path.isabs(path) or "\0" in path:
        raise OptionError(f"--allow {quote(prefix)} must be an absolute path, or a URL")
    return path


def _url_prefix(prefix: str) -> _Url:
    shown = f"--allow {quote(redact(prefix))}"
    if scheme_of(prefix) not in (*_WEB, *_STORES):
        raise OptionError(f"{shown} has an unknown scheme; use {', '.join(_WEB + _STORES)} or file")
    parts = _split(prefix.rstrip("/") if prefix.partition("://")[2].strip("/") else prefix)
    if not parts.host or redact(prefix) != prefix or "*" in prefix or ".." in parts.segments:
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
