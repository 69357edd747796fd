"""S3 and stores that speak its protocol. botocore addresses and signs; our transport fetches."""

import os
import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote as escape
from urllib.parse import unquote_plus
from xml.etree import ElementTree

import botocore.auth
import botocore.awsrequest
import botocore.config
import botocore.configprovider
import botocore.session
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError

from streamer.errors import DeniedError, NotFoundError, OptionError, SourceError, quote
from streamer.runtime.job import Job
from streamer.units import KiB, MiB

from .base import BucketLocation, Source, map_errors
from .http.endpoint import Endpoint, map_status
from .http.retry import retry
from .http.source import HttpSource
from .http.stalls import StallDetector, TransientError, interruptibly
from .http.transport import Reply

_PLAIN_BUCKET = re.compile(r"(?!.*--)[a-z0-9][a-z0-9-]{1,61}[a-z0-9]")
_PLAIN_REGION = re.compile(r"(us|eu|ap|sa|ca|me|af|il|mx)-[a-z]+-[0-9]+")
_ERRORS = (BotoCoreError, ClientError, OSError, ValueError, RuntimeError)
_WORD = re.compile(r"[\w.-]{1,64}", re.ASCII)
_LONGEST_PAGE = 8 * MiB
_WRONG_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
# Stores other than AWS report an expired session as an unknown one.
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

    def request(self, headers: Mapping[str, str], detector: StallDetector) -> Reply:
        with suppress(_MovedError):  # Learning the region is not counted as a failure.
            return super().request(headers, detector)
        return super().request(headers, detector)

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
        # Retry an expired token even with no new one yet, since its rotation may be late.
        if token and (self._bucket.renew(token) or code in _EXPIRED):
            return TransientError(cause, final_error=denied)
        return denied


class Bucket:
    """A bucket's address, region and credentials, as botocore's own chain finds them."""

    def __init__(self, job: Job, name: str) -> None:
        self._job = job
        self._name = name
        self._lock = threading.Lock()
        self._addresses: dict[str, str] = {}
        with map_errors(self._map_error, *_ERRORS):
            self._session = botocore.session.get_session()
            self.ca_bundle: str | None = self._session.get_config_variable("ca_bundle")
            configured = self._session.get_config_variable("region")
            self.credentials = interruptibly(job, self._session.get_credentials)
        self.region: str = os.environ.get("AWS_REGION") or configured or "us-east-1"

    def url(self, region: str, key: str, query: Mapping[str, str]) -> str:
        with self._lock, map_errors(self._map_error, *_ERRORS):
            if region not in self._addresses:
                self._addresses[region] = self._plain_address(region) or self._any_address(region)
        url = f"{self._addresses[region]}/{escape(key, errors='surrogateescape')}"
        pairs = [f"{name}={escape(value, safe='')}" for name, value in query.items()]
        return f"{url}?{'&'.join(pairs)}" if pairs else url

    def sign(self, region: str, url: str) -> dict[str, str]:
        credentials = self.credentials
        if credentials is None:
            return {}
        with map_errors(self._map_error, *_ERRORS):
            freeze = credentials.get_frozen_credentials  # It refreshes those that are due.
            due = hasattr(credentials, "refresh_needed") and credentials.refresh_needed()
            frozen = interruptibly(self._job, freeze) if due else freeze()
            request = botocore.awsrequest.AWSRequest("GET", url)
            botocore.auth.S3SigV4Auth(frozen, "s3", region).add_auth(request)
        return dict(request.headers.items())

    def renew(self, refused: str) -> bool:
        """Look for credentials again, since files are rotated and clocks may differ.

        Returns whether there is now another session token than the `refused` one.
        """

        def replaced() -> bool:
            return bool(self.credentials) and self.credentials.token != refused

        def search() -> bool:
            if not replaced():
                self.credentials = botocore.session.get_session().get_credentials()
            return replaced()

        with self._lock, map_errors(self._map_error, *_ERRORS):
            return interruptibly(self._job, search)

    def _plain_address(self, region: str) -> str | None:
        """The bucket's URL in the two common cases, without the 0.1 s that a client takes."""
        setting = self._session.get_config_variable
        style = dict(setting("s3") or {})
        if style not in ({}, {"addressing_style": "path"}, {"addressing_style": "auto"}) or any(
            map(setting, ("use_dualstack_endpoint", "use_fips_endpoint"))
        ):
            return None
        if not _PLAIN_BUCKET.fullmatch(self._name) or setting("ignore_configured_endpoint_urls"):
            return None
        endpoint = botocore.configprovider.ConfiguredEndpointProvider(
            self._session.full_config, self._session.get_scoped_config(), "s3"
        ).provide()
        if endpoint:
            return f"{endpoint.rstrip('/')}/{self._name}" if "://" in endpoint else None
        if style or not _PLAIN_REGION.fullmatch(region):
            return None
        return f"https://{self._name}.s3.{region}.amazonaws.com"

    def _any_address(self, region: str) -> str:
        """The bucket's URL by botocore's rules: an unsigned client presigns a plain URL."""
        style: dict[str, Any] = dict(self._session.get_config_variable("s3") or {})
        config = botocore.config.Config(signature_version=botocore.UNSIGNED, s3=style or None)
        client = self._session.create_client("s3", region, config=config)
        if "addressing_style" not in style and ".amazonaws.com" in client.meta.endpoint_url:
            # Presigning would otherwise go by the global host, whatever the region.
            virtual = botocore.config.Config(s3={**style, "addressing_style": "virtual"})
            client = self._session.create_client("s3", region, config=config.merge(virtual))
        url = client.generate_presigned_url("get_object", {"Bucket": self._name, "Key": "k"})
        return str(url).removesuffix("/k")

    def _map_error(self, error: Exception) -> Exception:
        name = f"s3://{self._name}"
        if isinstance(error, ParamValidationError):
            return OptionError(f"{quote(name)} is not a valid S3 URL: {error}")
        return SourceError(f"{name}: {error}; check the AWS configuration")


def _parse_xml(text: bytes) -> ElementTree.Element:
    with suppress(ElementTree.ParseError):
        return ElementTree.fromstring(text)
    return ElementTree.Element("")


def _word(text: str | None) -> str:
    """Text from a server, if it is one plain word, and so safe in a message or a host name."""
    return text if text and _WORD.fullmatch(text) else ""
