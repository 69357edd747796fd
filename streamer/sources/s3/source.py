"""S3 and stores that speak its protocol. botocore addresses and signs; our transport fetches."""

import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from streamer.errors import DeniedError, NotFoundError, OptionError, SourceError, quote
from streamer.runtime.job import Job
from streamer.sources.base import Location, Source
from streamer.sources.http.endpoint import Endpoint, status_fault
from streamer.sources.http.retry import Attempts
from streamer.sources.http.source import HttpSource
from streamer.sources.http.stalls import TransientError, Watch
from streamer.sources.http.transport import Reply
from streamer.units import KiB, MiB
from streamer.urls import redact, refuse_signature

from .bucket import Bucket

_BUCKET = re.compile(r"[\w.-]{1,255}", re.ASCII)
_WORD = re.compile(r"[\w.-]{1,64}", re.ASCII)
_LONGEST_PAGE = 8 * MiB
_WRONG_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
# Other stores forget a session once it has expired.
_UNKNOWN = ("InvalidToken", "InvalidTokenId", "InvalidAccessKeyId")


class S3Location(Location):
    def __init__(self, job: Job, url: str) -> None:
        refuse_signature(url)
        # Not `urlsplit`: `?` and `#` are ordinary characters in a key.
        bucket, _, self._key = url.partition("://")[2].partition("/")
        if not _BUCKET.fullmatch(bucket):
            raise OptionError(f"{quote(redact(url))} names no bucket; write s3://bucket/key")
        self._job = job
        self._bucket = bucket
        self.name = f"s3://{bucket}/{self._key}"

    def open(self) -> Source:
        if not self._key:
            raise NotFoundError(f"{self.name} holds no weights; check the bucket's name")
        return HttpSource(self._endpoint(self._key, {}))

    def children(self) -> list[str] | None:
        prefix = self._prefix()
        listing = {"list-type": "2", "prefix": prefix, "delimiter": "/", "encoding-type": "url"}
        names: list[str] = []
        while True:
            endpoint = self._endpoint("", listing)
            try:
                page = Attempts(self._job, self.name).run(endpoint.page)
            except DeniedError:
                return None  # Reading may be allowed where listing is not.
            decode = unquote_plus if page.findtext("{*}EncodingType") == "url" else str
            found = page.findall("{*}Contents/{*}Key") + page.findall("{*}CommonPrefixes/{*}Prefix")
            names += [decode(element.text or "").removeprefix(prefix) for element in found]
            if page.findtext("{*}IsTruncated") != "true":
                return [name for name in names if name]
            token = page.findtext("{*}NextContinuationToken")
            if not token or token == listing.get("continuation-token"):
                raise SourceError(f"the listing of {self.name} breaks off; check the server")
            listing["continuation-token"] = token

    def child(self, path: str) -> Location:
        return S3Location(self._job, f"s3://{self._bucket}/{self._prefix()}{path}")

    def parent(self) -> Location:
        folder = self._key.rstrip("/").rpartition("/")[0]
        return S3Location(self._job, f"s3://{self._bucket}/{folder}")

    def _prefix(self) -> str:
        return self._key if self._key.endswith("/") or not self._key else self._key + "/"

    def _endpoint(self, key: str, query: Mapping[str, str]) -> "_S3Endpoint":
        job = self._job
        job.guard.check_url(self.name, self.name)  # Finding credentials may take requests too.
        bucket = job.shared((Bucket, self._bucket), lambda: Bucket(job, self._bucket))
        return _S3Endpoint(job, self.name, bucket, key, query)


class _MovedError(TransientError):
    pass


class _S3Endpoint(Endpoint):
    def __init__(
        self, job: Job, name: str, bucket: Bucket, key: str, query: Mapping[str, str]
    ) -> None:
        super().__init__(job, name, bucket.ca_bundle)
        self.name = name
        self._bucket = bucket
        self._key = key
        self._query = query

    @property
    def identity(self) -> str:
        return self._bucket.url(self._bucket.region, self._key, self._query)

    def address(self) -> tuple[str, Mapping[str, str]]:
        region = self._bucket.region
        url = self._bucket.url(region, self._key, self._query)
        return url, self._bucket.sign(region, url)

    def ask(self, headers: Mapping[str, str], watch: Watch, method: str = "GET") -> Reply:
        with suppress(_MovedError):  # Learning the region costs no attempt.
            return super().ask(headers, watch, method)
        return super().ask(headers, watch, method)

    def redirect(self, reply: Reply) -> str | None:
        # Another region needs another signature, which `fault` arranges.
        return None if reply.headers["x-amz-bucket-region"] else super().redirect(reply)

    def fault(self, reply: Reply) -> Exception:
        try:
            body = ElementTree.fromstring(reply.body(64 * KiB))
        except ElementTree.ParseError:
            body = ElementTree.Element("Error")
        code = _word(body.findtext("Code"))
        region = _word(reply.headers["x-amz-bucket-region"] or body.findtext("Region"))
        if region and (reply.status in (301, 302, 307) or code in _WRONG_REGION):
            self._bucket.region = region
            return _MovedError(f"the bucket is in the region {region}")
        if code == "RequestTimeout":
            return TransientError(f"HTTP {reply.status} {code}")
        if code in _EXPIRED or code in _UNKNOWN:
            return self._refused(reply, code)
        if reply.status == 403 and self._bucket.credentials is None:
            code += ", and no AWS credentials were found"
        return status_fault(self.name, reply, code)

    def page(self, watch: Watch) -> ElementTree.Element:
        with self.ask({}, watch) as reply:
            try:
                page = ElementTree.fromstring(reply.body(_LONGEST_PAGE))
            except ElementTree.ParseError:
                page = ElementTree.Element("")
        if not page.tag.endswith("ListBucketResult"):
            raise SourceError(f"the listing of {self.name} is not S3's; check the endpoint's URL")
        return page

    def _refused(self, reply: Reply, code: str) -> Exception:
        cause = f"HTTP {reply.status} {code}"
        denied = DeniedError(f"access to {self.name} was denied ({cause}); renew the credentials")
        token = reply.sent.get("X-Amz-Security-Token")
        # Whatever rotates expired credentials may be a moment late.
        if token and (self._bucket.renew(token) or code in _EXPIRED):
            return TransientError(cause, verdict=denied)
        return denied


def _word(text: str | None) -> str:
    """A server's word goes into messages and host names only if it is one."""
    return text if text and _WORD.fullmatch(text) else ""
