"""An S3 bucket's address, region and credentials, as botocore's own chain finds them."""

import os
import re
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote as escape

import botocore.auth
import botocore.awsrequest
import botocore.config
import botocore.configprovider
import botocore.session
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError

from streamer.errors import OptionError, SourceError, quote
from streamer.runtime.job import Job
from streamer.sources.base import map_errors
from streamer.sources.http.stalls import interruptibly

_PLAIN_BUCKET = re.compile(r"(?!.*--)[a-z0-9][a-z0-9-]{1,61}[a-z0-9]")
_PLAIN_REGION = re.compile(r"(us|eu|ap|sa|ca|me|af|il|mx)-[a-z]+-[0-9]+")
_ERRORS = (BotoCoreError, ClientError, OSError, ValueError, RuntimeError)


class Bucket:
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
            config = config.merge(
                botocore.config.Config(s3={**style, "addressing_style": "virtual"})
            )
            client = self._session.create_client("s3", region, config=config)
        url = client.generate_presigned_url("get_object", {"Bucket": self._name, "Key": "k"})
        return str(url).removesuffix("/k")

    def _map_error(self, error: Exception) -> Exception:
        name = f"s3://{self._name}"
        if isinstance(error, ParamValidationError):
            return OptionError(f"{quote(name)} is not a valid S3 URL: {error}")
        return SourceError(f"{name}: {error}; check the AWS configuration")
