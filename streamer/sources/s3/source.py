"""S3 and stores that speak its protocol. botocore addresses and signs; our transport fetches."""

import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from streamer.errors import DeniedError, NotFoundError, SourceError
from streamer.sources.base import BucketLocation, Source
from streamer.sources.http.endpoint import Endpoint, map_status
from streamer.sources.http.retry import retry
from streamer.sources.http.source import HttpSource
from streamer.sources.http.stalls import StallDetector, TransientError
from streamer.sources.http.transport import Reply
from streamer.units import KiB, MiB

from .bucket import Bucket

_WORD = re.compile(r"[\w.-]{1,64}", re.ASCII)
_LONGEST_PAGE = 8 * MiB
_WRONG_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
# Other stores forget a session once it has expired.
_UNKNOWN = ("InvalidToken", "InvalidTokenId", "InvalidAccessKeyId")


class S3Location(BucketLocation):
    def open(self) -> Source:
        if not self.key:
            raise NotFoundError(f"{self.name} holds no weights; check the bucket's name")
        return HttpSource(_S3Endpoint(self, self.key, {}))

    def children(self) -> list[str] | None:
        prefix = self.prefix
        listing = {"list-type": "2", "prefix": prefix, "delimiter": "/", "encoding-type": "url"}
        names: list[str] = []
        while True:
            endpoint = _S3Endpoint(self, "", listing)
            try:
                page = retry(self.job, self.name, endpoint.page)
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


class _MovedError(TransientError):
    """The bucket is in another region."""


class _S3Endpoint(Endpoint):
    def __init__(self, at: S3Location, key: str, query: Mapping[str, str]) -> None:
        at.job.guard.check_url(at.name, at.name)  # First, since finding credentials sends requests.
        self._bucket = at.job.shared(at.root, lambda: Bucket(at.job, at.bucket))
        super().__init__(at.job, at.name, at.name, self._bucket.ca_bundle)
        self._key = key
        self._query = query

    @property
    def identity(self) -> str:
        return self._bucket.url(self._bucket.region, self._key, self._query)

    def address(self) -> tuple[str, Mapping[str, str]]:
        region = self._bucket.region
        url = self._bucket.url(region, self._key, self._query)
        return url, self._bucket.sign(region, url)

    def request(
        self, headers: Mapping[str, str], detector: StallDetector, method: str = "GET"
    ) -> Reply:
        with suppress(_MovedError):  # Learning the region is not counted as a failure.
            return super().request(headers, detector, method)
        return super().request(headers, detector, method)

    def redirect(self, reply: Reply) -> str | None:
        # Another region needs another signature, which `map_error` arranges.
        return None if reply.headers["x-amz-bucket-region"] else super().redirect(reply)

    def map_error(self, reply: Reply) -> Exception:
        body = _parse_xml(reply.body(64 * KiB))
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
        return map_status(self.name, reply, code)

    def page(self, detector: StallDetector) -> ElementTree.Element:
        with self.request({}, detector) as reply:
            page = _parse_xml(reply.body(_LONGEST_PAGE))
        if not page.tag.endswith("ListBucketResult"):
            raise SourceError(f"the listing of {self.name} is not S3's; check the endpoint's URL")
        return page

    def _refused(self, reply: Reply, code: str) -> Exception:
        cause = f"HTTP {reply.status} {code}"
        denied = DeniedError(f"access to {self.name} was denied ({cause}); renew the credentials")
        token = reply.sent.get("X-Amz-Security-Token")
        # Whatever rotates expired credentials may be a moment late.
        if token and (self._bucket.renew(token) or code in _EXPIRED):
            return TransientError(cause, final_error=denied)
        return denied


def _parse_xml(text: bytes) -> ElementTree.Element:
    with suppress(ElementTree.ParseError):
        return ElementTree.fromstring(text)
    return ElementTree.Element("")


def _word(text: str | None) -> str:
    """Text from a server, if it is one plain word, and so safe in a message or a host name."""
    return text if text and _WORD.fullmatch(text) else ""
