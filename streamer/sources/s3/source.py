"""`s3://bucket/key`, where the bucket may be an access point's ARN and the key have a version."""

import re
from contextlib import suppress
from urllib.parse import unquote

from botocore.handlers import decode_list_object_v2

from streamer.errors import DeniedError, NotFoundError, OptionError, SourceError
from streamer.runtime.job import Job
from streamer.sources.base import BucketLocation, Location, OutageError, Source
from streamer.sources.http.retry import retry
from streamer.sources.http.source import HttpSource
from streamer.urls import split_bucket, split_version

from .bucket import Bucket
from .endpoint import S3Endpoint, VersionEndpoint
from .protocol import parse_result, query_for


class S3Location(BucketLocation):
    _BUCKET = re.compile(r"[\w.-]{1,255}|arn:[\w.:-]{1,255}", re.ASCII)

    def __init__(self, job: Job, url: str) -> None:
        super().__init__(job, url)
        self.bucket, self.key = split_bucket(url)
        if self.bucket.startswith("arn:") and "accesspoint" not in self.bucket:
            raise OptionError(f"{self.bucket} is not an access point's ARN; write s3://bucket/key")
        self.root = f"s3://{self.bucket}/"
        self.name = self.root + self.key

    def open(self) -> Source:
        if not self.key:
            raise NotFoundError(f"{self.name} holds no weights; check the bucket's name")
        bucket = self._bucket()
        literal = S3Endpoint(self.job, self.name, bucket, self.key)
        key, version = split_version(self.key)
        if not (key and version):
            return HttpSource(literal)
        try:
            return HttpSource(VersionEndpoint(self.job, self.name, bucket, key, unquote(version)))
        except OutageError:
            raise
        except SourceError:
            with suppress(NotFoundError, DeniedError):  # A key may itself end in `?versionId=`.
                return HttpSource(literal)
            raise

    def children(self) -> list[str] | None:
        bucket, prefix = self._bucket(), self.prefix
        listing = {"Bucket": self.bucket, "Prefix": prefix, "Delimiter": "/", "EncodingType": "url"}
        keys: list[str] = []
        while True:
            query = query_for("ListObjectsV2", listing)
            endpoint = S3Endpoint(self.job, self.name, bucket, "", query)
            try:
                body = retry(self.job, self.name, endpoint.fetch)
            except DeniedError:
                return None  # Reading may be allowed where listing is not.
            page = parse_result("ListObjectsV2", body)
            if not page or b"ListBucketResult" not in body:
                raise SourceError(
                    f"the listing of {self.name} is not S3's; check the endpoint's URL"
                )
            with suppress(KeyError):  # An entry without a name.
                decode_list_object_v2(page, {"encoding_type_auto_set": True})
            keys += [entry.get("Key", "") for entry in page.get("Contents", ())]
            keys += [entry.get("Prefix", "") for entry in page.get("CommonPrefixes", ())]
            if not page.get("IsTruncated"):
                return [name for key in keys if (name := key.removeprefix(prefix))]
            token = page.get("NextContinuationToken")
            if not token or token == listing.get("ContinuationToken"):
                raise SourceError(f"the listing of {self.name} breaks off; check the server")
            listing["ContinuationToken"] = token

    def parent(self) -> Location:
        if split_version(self.key)[1]:
            raise OptionError(
                f"{self.name} needs other files of its folder, and a versionId cannot say which "
                "of their versions go with it; list each file of weights with its own versionId"
            )
        return super().parent()

    def _bucket(self) -> Bucket:
        self.job.guard.check_url(self.name, self.name)  # Finding credentials sends requests.
        return self.job.shared(self.root, lambda: Bucket(self.job, self.bucket))
