"""Requests to one repository of a registry: TLS or not, the token flow, and what errors mean."""

import hashlib
import ipaddress
import json
import os
import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlencode
from urllib.request import parse_http_list, parse_keqv_list

from streamer.errors import (
    DeniedError,
    IntegrityError,
    NotFoundError,
    OptionError,
    SourceError,
    quote,
)
from streamer.runtime.job import Job
from streamer.sources.http.endpoint import Endpoint, RejectedError, map_status
from streamer.sources.http.retry import retry
from streamer.sources.http.stalls import StallDetector, TransientError
from streamer.sources.http.transport import Reply
from streamer.units import KiB, MiB
from streamer.urls import Origin, origin_of, redact, without_secrets

from .credentials import HelperError, Login, find_login
from .manifest import MAX_MANIFEST_BYTES, MEDIA_TYPES
from .names import DIGEST, Reference

PLAIN_HTTP = "STREAMER_OCI_PLAIN_HTTP"

_LONGEST_TOKEN_REPLY = MiB
_LONGEST_ERROR = 64 * KiB


class Registry:
    """What a job and its children know of one repository's server."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self.authorization: str | None = None
        self.login: Login | None = None
        self._lock = threading.Lock()
        self._helper_failure = ""
        server = f"http://{reference.server}"
        self.scheme = "http" if _may_be_plain(server) else "https"
        self.is_scheme_known = not _is_loopback(origin_of(server).host)

    def url(self, path: str) -> str:
        server, repository = self.reference.server, self.reference.remote_repository
        return f"{self.scheme}://{server}/v2/{repository}/{path}"

    def hosts(self, url: str) -> bool:
        return origin_of(url) == origin_of(self.url(""))

    def blob(self, job: Job, name: str, digest: str) -> Endpoint:
        return _RegistryEndpoint(job, name, self.url(f"blobs/{digest}"), registry=self)

    def manifest(self, job: Job, version: str) -> tuple[str, bytes]:
        """The digest and the bytes of the manifest that a tag or a digest names."""
        return retry(job, self.reference.name, partial(self._manifest_by_any_scheme, job, version))

    def authorize(self, job: Job, challenges: list[str], refused: str | None) -> bool:
        """Answer a 401. False if another request has done so since `refused` was sent."""
        with self._lock:
            if self.authorization != refused:
                return False
            # Look each time, since a helper's password can expire during a load too.
            try:
                self.login, self._helper_failure = find_login(job, self.reference), ""
            except HelperError as error:
                self.login, self._helper_failure = None, str(error)
            if (bearer := parse_challenge(challenges, "bearer")) is not None:
                self.authorization = f"Bearer {self._token(job, bearer)}"
            elif (
                self.login and self.login.basic and parse_challenge(challenges, "basic") is not None
            ):
                self.authorization = f"Basic {self.login.basic}"
            else:
                raise self.denial(self.reference.name, "HTTP 401")
            return True

    def denial(self, name: str, status: str) -> DeniedError:
        if self.login:
            fix = f"check its name, and that the login in {self.login.origin} may read it"
        elif self._helper_failure:
            fix = f"there is no login, since {self._helper_failure}"
        else:
            fix = f"check its name, or log in with `docker login {self.reference.registry}`"
        return DeniedError(f"access to {name} was denied ({status}); {fix}")

    def _manifest_by_any_scheme(
        self, job: Job, version: str, detector: StallDetector
    ) -> tuple[str, bytes]:
        """A loopback registry may speak either. The request that finds out has no credentials."""
        try:
            return self._manifest(job, version, detector)
        except (RejectedError, TransientError) as error:
            if self.scheme == "https" and "WRONG_VERSION_NUMBER" in str(error):
                raise SourceError(
                    f"{self.reference.registry} does not speak TLS; to read it over plain HTTP, "
                    f"set {PLAIN_HTTP}={self.reference.registry}"
                ) from None
            if self.is_scheme_known:
                raise
            self.scheme = "https"
            try:
                return self._manifest(job, version, detector)
            except TransientError:
                if self.is_scheme_known:
                    raise
                raise error from None
            finally:
                self.scheme = "https" if self.is_scheme_known else "http"

    def _manifest(self, job: Job, version: str, detector: StallDetector) -> tuple[str, bytes]:
        name, url = self.reference.name, self.url(f"manifests/{version}")
        endpoint = _RegistryEndpoint(job, name, url, registry=self)
        with endpoint.request({"Accept": ", ".join(MEDIA_TYPES)}, detector) as reply:
            data = reply.body(MAX_MANIFEST_BYTES + 1)
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        claimed = version if ":" in version else reply.headers.get("Docker-Content-Digest", "")
        is_whole = len(data) <= MAX_MANIFEST_BYTES  # The parser refuses a longer one.
        if is_whole and DIGEST.fullmatch(claimed) and claimed != digest:
            raise IntegrityError(
                f"the manifest of {name} should have the digest {claimed}, but has {digest}; "
                "check the registry",
                source=name,
            )
        return digest, data

    def _token(self, job: Job, challenge: Mapping[str, str]) -> str:
        login, name = self.login, self.reference.name
        if login and login.registry_token:
            return login.registry_token
        realm = self._checked_realm(job, challenge.get("realm", ""))
        own = f"repository:{self.reference.remote_repository}:pull"
        scopes = list(dict.fromkeys([own, *challenge.get("scope", "").split()]))
        query = [("service", challenge["service"])] if "service" in challenge else []
        endpoint = _TokenEndpoint(job, name, realm, registry=self)
        headers = {}
        if login and login.refresh_token:
            query += [("grant_type", "refresh_token"), ("refresh_token", login.refresh_token)]
            query += [("client_id", "tensor-streamer"), ("scope", " ".join(scopes))]
            endpoint.method, endpoint.body = "POST", urlencode(query).encode()
            headers["Content-Type"] = "application/x-www-form-urlencoded"
        else:
            query += [("scope", scope) for scope in scopes]
            endpoint.url += ("&" if "?" in realm else "?") + urlencode(query)
        with endpoint.request(headers, StallDetector(job)) as reply:
            data = reply.body(_LONGEST_TOKEN_REPLY)
        with suppress(ValueError, AttributeError, RecursionError):
            answer = json.loads(data)
            token = answer.get("token") or answer.get("access_token")
            if isinstance(token, str) and re.fullmatch(r"[!-~]+", token):
                return token
        raise SourceError(f"{quote(redact(realm))} gave no token for {name}; check the registry")

    def _checked_realm(self, job: Job, realm: str) -> str:
        """The registry says where the login is to go, so that counts as a redirect."""
        name = self.reference.name
        try:
            is_secure = origin_of(realm).scheme == "https"
        except OptionError:
            raise SourceError(
                f"the registry of {name} names no valid URL for its tokens; fix the registry"
            ) from None
        if not (is_secure or (self.scheme == "http" and _may_be_plain(realm))):
            raise SourceError(
                f"the registry of {name} has its tokens at {quote(redact(realm))}, without TLS; "
                f"fix the registry or, if it has no TLS either, add that host to {PLAIN_HTTP}"
            )
        job.guard.check_redirect(realm, name)
        return realm.partition("#")[0]


class _ChallengeError(Exception):
    def __init__(self, challenges: list[str], refused: str | None, status: str) -> None:
        self.challenges, self.refused, self.status = challenges, refused, status


@dataclass(repr=False, kw_only=True)
class _Endpoint(Endpoint):
    immutable = True
    registry: Registry

    def may_use_proxy(self, origin: Origin) -> bool:
        """As with Docker. Through a proxy, a login would leave the host without TLS."""
        return not _is_loopback(origin.host)


class _RegistryEndpoint(_Endpoint):
    """Only the registry itself gets the token, and only it may ask for one."""

    def address(self) -> tuple[str, Mapping[str, str]]:
        authorization = self.registry.authorization
        return self.url, {"Authorization": authorization} if authorization else {}

    def request(self, headers: Mapping[str, str], detector: StallDetector) -> Reply:
        own = None
        while True:
            try:
                return super().request(headers, detector)
            except _ChallengeError as error:
                if own and error.refused == own:
                    raise self.registry.denial(self.name, error.status) from None
                is_first = own is None
                if self.registry.authorize(self.job, error.challenges, error.refused):
                    own = self.registry.authorization
                elif not is_first or error.refused == self.registry.authorization:
                    raise TransientError(
                        error.status, final_error=self.registry.denial(self.name, error.status)
                    ) from None

    def is_final(self, reply: Reply) -> bool:
        # A server that speaks TLS answers a plain request with 400, or hangs up.
        self.registry.is_scheme_known |= reply.status != 400
        return super().is_final(reply)

    def map_error(self, reply: Reply) -> Exception:
        detail, sent = _detail(reply), reply.sent.get("Authorization")
        status, is_home = f"HTTP {reply.status} {detail}".rstrip(), self.registry.hosts(reply.url)
        if reply.status == 401 and is_home:
            return _ChallengeError(reply.headers.get_all("WWW-Authenticate", []), sent, status)
        if reply.status == 403 and is_home:
            return self.registry.denial(self.name, status)
        kind, _, version = self.url.rpartition("/")
        if reply.status in (404, 410) and kind.endswith("/manifests"):
            return NotFoundError(
                f"{self.name} does not exist ({status}); check its repository and its tag"
            )
        if reply.status in (404, 410):  # No `NotFoundError`, which would pass for an absent file.
            return SourceError(
                f"the registry lacks the blob {version} of {self.name} ({status}); push it again"
            )
        return map_status(self.name, reply, detail)


class _TokenEndpoint(_Endpoint):
    def address(self) -> tuple[str, Mapping[str, str]]:
        login = self.registry.login
        sends_basic = login and login.basic and self.body is None
        return self.url, {"Authorization": f"Basic {login.basic}"} if login and sends_basic else {}

    def map_error(self, reply: Reply) -> Exception:
        status = f"HTTP {reply.status} from {origin_of(reply.url).authority}, which has its tokens"
        if reply.status in (400, 401, 403):
            return self.registry.denial(self.name, status)
        error = map_status(self.name, reply)
        if isinstance(error, TransientError):
            return error
        return SourceError(f"there is no token for {self.name} ({status}); check the registry")


def parse_challenge(challenges: list[str], scheme: str) -> dict[str, str] | None:
    """One scheme's parameters in `WWW-Authenticate` headers, each of which may have several."""
    found: list[str] | None = None
    for item in parse_http_list(", ".join(challenges)):
        if start := re.fullmatch(r"([\w-]+)(?:\s+([^=\s].*))?", item, re.DOTALL):
            if found is not None:
                break
            found, item = [] if start[1].lower() == scheme else None, start[2] or ""
        if found is not None and (pair := re.fullmatch(r"([\w-]+)\s*=\s*(\S.*)", item)):
            found.append(f"{pair[1].lower()}={pair[2]}")
    return None if found is None else parse_keqv_list(found)


def _detail(reply: Reply) -> str:
    """The registry's own words. Reading them also keeps the connection."""
    with suppress(ValueError, LookupError, TypeError, RecursionError, TransientError):
        error = json.loads(reply.body(_LONGEST_ERROR))["errors"][0]
        secret = reply.sent.get("Authorization", "").partition(" ")[2]
        return quote(without_secrets(f"{error['code']}: {error['message']}", secret), 200)
    return ""


def _may_be_plain(url: str) -> bool:
    origin = origin_of(url)
    listed = os.environ.get(PLAIN_HTTP, "").lower().replace(",", " ").split()
    names = {origin.authority, origin.authority.removesuffix(":80")}
    return _is_loopback(origin.host) or not names.isdisjoint(listed)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
