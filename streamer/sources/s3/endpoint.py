"""Requesting one S3 URL: what is sent with it, and what S3's refusals mean."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote as escape

from streamer.errors import DeniedError, SourceError
from streamer.runtime.job import Job
from streamer.sources.http.endpoint import Endpoint, map_status
from streamer.sources.http.retry import retry_after
from streamer.sources.http.stalls import StallDetector, TransientError
from streamer.sources.http.transport import Reply
from streamer.units import KiB, MiB

from .bucket import Bucket
from .protocol import describe, identity_of, parse_error, parse_result, query_for, word
from .settings import CUSTOMER_KEY, customer_key

_LONGEST_RESULT = 8 * MiB
_WRONG_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
# Stores other than AWS report an expired session as an unknown one.
_UNKNOWN = ("InvalidToken", "InvalidTokenId", "InvalidAccessKeyId")
_TOKEN, _SESSION_TOKEN = "X-Amz-Security-Token", "x-amz-s3session-token"
_SSE_C = "x-amz-server-side-encryption-customer"


class _AskAgain(TransientError):
    """The reply showed how to ask: in another region, or with the object's key."""


class S3Endpoint(Endpoint):
    def __init__(self, job: Job, name: str, bucket: Bucket, key: str, query: str = "") -> None:
        super().__init__(job, name, name, bucket.settings.ca_bundle)
        self._bucket = bucket
        self._target = f"/{escape(key, errors='surrogateescape')}" + (query and f"?{query}")
        payer = {"x-amz-request-payer": "requester"}
        self._headers = payer if bucket.settings.requester_pays else {}

    @property
    def identity(self) -> str:
        return identity_of(self._bucket.settings, self._bucket.address) + self._target

    def address(self) -> tuple[str, Mapping[str, str]]:
        address = self._bucket.address
        url = address.url + self._target
        return url, self._bucket.sign(address, url, self._headers)

    def request(self, headers: Mapping[str, str], detector: StallDetector) -> Reply:
        self._open_session(detector)
        for _ in range(2):  # Learning the region, or of a key, is not counted as a failure.
            with suppress(_AskAgain):
                return super().request(headers, detector)
        return super().request(headers, detector)

    def fetch(self, detector: StallDetector) -> bytes:
        """Make one attempt at the whole of a small reply."""
        with self.request({}, detector) as reply:
            return reply.body(_LONGEST_RESULT)

    def redirect(self, reply: Reply) -> str | None:
        # Another region needs another signature, which `map_error` arranges.
        return None if reply.headers["x-amz-bucket-region"] else super().redirect(reply)

    def map_error(self, reply: Reply) -> Exception:
        error = parse_error(reply.status, reply.body(64 * KiB))
        code = word(error.get("Code"))
        region = word(reply.headers["x-amz-bucket-region"] or error.get("Region"))
        if region and (reply.status in (301, 302, 307) or code in _WRONG_REGION):
            self._bucket.region = region
            return _AskAgain(f"the bucket is in the region {region}")
        secrets = [reply.sent.get(name, "") for name in (_TOKEN, _SESSION_TOKEN, f"{_SSE_C}-key")]
        detail = describe(error, *secrets)
        cause = f"HTTP {reply.status} {detail}"
        if code in ("RequestTimeout", "SlowDown"):
            after = retry_after(reply.headers["Retry-After"])
            return TransientError(cause, after, throttled=code == "SlowDown")
        if code in _EXPIRED or code in _UNKNOWN:
            return self._refused(reply, cause, expired=code in _EXPIRED)
        if code == "InvalidRequest" and "Encryption" in detail and not secrets[-1]:
            return self._add_customer_key(cause)
        if reply.status == 403:
            detail += self._hint()
        return map_status(self.name, reply, detail)

    def _open_session(self, detector: StallDetector) -> None:
        """A directory bucket's session is asked for as a part of this attempt, and its retries."""
        bucket = self._bucket

        def create() -> dict[str, Any]:
            query = query_for("CreateSession", {"Bucket": bucket.name})
            endpoint = _SessionEndpoint(self.job, self.name, bucket, "", query)
            return parse_result("CreateSession", endpoint.fetch(detector))

        if bucket.address.needs_session and bucket.credentials is not None:
            bucket.keep_session(create)

    def _add_customer_key(self, cause: str) -> Exception:
        """Send the key only once S3 asks for it, since it refuses one for any other object."""
        if (key := customer_key(self._bucket.address.url)) is None:
            return DeniedError(
                f"{self.name} is encrypted with a customer's key ({cause}); set {CUSTOMER_KEY}"
            )
        names = f"{_SSE_C}-algorithm", f"{_SSE_C}-key", f"{_SSE_C}-key-MD5"
        self._headers = self._headers | dict(zip(names, ("AES256", *key), strict=True))
        return _AskAgain(cause)

    def _refused(self, reply: Reply, cause: str, *, expired: bool) -> Exception:
        denied = DeniedError(f"access to {self.name} was denied ({cause}); renew the credentials")
        if token := reply.sent.get(_SESSION_TOKEN):
            self._bucket.end_session(token)
            return TransientError(cause, final_error=denied)
        token = reply.sent.get(_TOKEN)
        # Retry an expired token even with no new one yet, since its rotation may be late.
        if token and (self._bucket.renew(token) or expired):
            return TransientError(cause, final_error=denied)
        return denied

    def _hint(self) -> str:
        if self._bucket.settings.unsigned:
            return ", and AWS_NO_SIGN_REQUEST is set"
        return ", and no AWS credentials were found" if self._bucket.credentials is None else ""


class _SessionEndpoint(S3Endpoint):
    """`CreateSession`, which is signed with the user's own credentials."""

    def address(self) -> tuple[str, Mapping[str, str]]:
        address = self._bucket.address._replace(signer="s3v4")
        url = address.url + self._target
        return url, self._bucket.sign(address, url, {})

    def _open_session(self, detector: StallDetector) -> None:
        pass


class VersionEndpoint(S3Endpoint):
    """One version of an object."""

    def __init__(self, job: Job, name: str, bucket: Bucket, key: str, version: str) -> None:
        super().__init__(job, name, bucket, key, f"versionId={escape(version, safe='')}")
        self._version = version

    def request(self, headers: Mapping[str, str], detector: StallDetector) -> Reply:
        reply = super().request(headers, detector)
        # A store without versions may ignore the query, and send the newest bytes.
        if reply.status != 416 and reply.headers.get("x-amz-version-id", "null") != self._version:
            reply.close()
            raise SourceError(
                f"the server of {self.name} did not answer with that version; check that it keeps "
                "versions, or leave out the versionId"
            )
        return reply
