"""Multipart uploads. A part goes out once all its bytes are in, so a header may come last."""

import base64
import hashlib
import threading
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import botocore.config
import torch
from botocore import exceptions as errors

from streamer.errors import (
    ConflictError,
    DeniedError,
    NotFoundError,
    OptionError,
    SourceError,
    quote,
)
from streamer.runtime.job import Job
from streamer.sources.base import map_errors
from streamer.sources.http.retry import retry, retry_after
from streamer.sources.http.stalls import TransientError
from streamer.sources.s3.protocol import describe
from streamer.sources.s3.settings import CUSTOMER_KEY, Settings, customer_key
from streamer.sources.variables import first_set
from streamer.units import MiB, align
from streamer.urls import split_bucket

from .base import Backend

T = TypeVar("T")

_SMALLEST_PART = 5 * MiB
_MOST_PARTS = 10_000
_MOST_UPLOADS = 32
_TRANSIENT_CODES = (
    *("RequestTimeout", "ExpiredToken", "BadDigest", "InternalError"),
    "ConditionalRequestConflict",
)
_DIRECTORY_BUCKET = ("--x-s3", "--xa-s3")


def part_size(size: int, wanted: int) -> int:
    return max(_SMALLEST_PART, wanted, align(-(-size // _MOST_PARTS), MiB))


def open_backend(job: Job, name: str) -> Backend:
    job.add_cleanup((client := open_client(job, name)).close)
    remove = partial(_clean_up, job, client.delete_object)
    # One writer, since each keeps parts half full. The uploads still run side by side.
    return Backend(1, partial(Upload, job, client), remove)


def open_client(job: Job, name: str) -> Any:
    options: dict[str, Any] = {
        "connect_timeout": job.config.timeout,
        "read_timeout": job.config.timeout,
        "retries": {"total_max_attempts": 1},  # Use our own retries, which stop when the job does.
        "max_pool_connections": _MOST_UPLOADS,
    }
    if "request_checksum_calculation" in botocore.config.Config.OPTION_DEFAULTS:
        # Many stores refuse the newer checksums. All of them check a Content-MD5.
        options["request_checksum_calculation"] = "when_required"
    try:
        settings = Settings()
        if settings.unsigned:
            options["signature_version"] = botocore.UNSIGNED
        # Trust SSL_CERT_FILE as reads do. botocore does not know it.
        trusted = settings.ca_bundle or first_set("SSL_CERT_FILE")
        config = botocore.config.Config(**options)
        client = settings.session.create_client(
            "s3", settings.region, verify=trusted, config=config
        )
    except (errors.BotoCoreError, ValueError) as error:
        raise SourceError(f"{name}: {error}; check the AWS configuration") from None
    parameters = _encryption(client.meta.endpoint_url)
    if settings.requester_pays:
        parameters["RequestPayer"] = "requester"
    client.meta.events.register("provide-client-params.s3", partial(_add_parameters, parameters))
    return client


def _encryption(url: str) -> dict[str, str]:
    """How S3 is to encrypt new objects. Empty leaves that to the bucket."""
    kms_key = first_set("AWS_SSE_KMS_KEY_ID")
    kind = first_set("AWS_SERVER_SIDE_ENCRYPTION") or (kms_key and "aws:kms")
    if kind and kind != "sse-c":
        named = {"SSEKMSKeyId": kms_key} if kms_key and kind.startswith("aws:kms") else {}
        return {"ServerSideEncryption": kind, **named}
    if key := customer_key(url):
        names = "SSECustomerAlgorithm", "SSECustomerKey", "SSECustomerKeyMD5"
        return dict(zip(names, ("AES256", *key), strict=True))
    if kind:
        raise OptionError(
            f"AWS_SERVER_SIDE_ENCRYPTION is sse-c, which needs a key; set {CUSTOMER_KEY}"
        )
    return {}


def _add_parameters(extra: dict[str, str], params: dict[str, Any], model: Any, **_: object) -> None:
    """Give an operation those of the `extra` parameters that it takes."""
    if model.name != "CreateSession":  # A session always has its bucket's encryption.
        params.update({name: extra[name] for name in extra.keys() & model.input_shape.members})


def call(job: Job, operation: Callable[..., T], path: str, **arguments: object) -> T:
    bucket, key = split_bucket(path)

    def attempt(_: object) -> T:
        with map_errors(partial(_map_error, path), errors.BotoCoreError, errors.ClientError):
            return operation(Bucket=bucket, Key=key, **arguments)

    return retry(job, path, attempt)


def _clean_up(job: Job, operation: Callable[..., object], path: str, **arguments: object) -> None:
    """A call with few retries, in a job of its own, since `job` may have stopped."""
    with closing(Job(replace(job.config, retries=2))) as brief, suppress(NotFoundError):
        call(brief, operation, path, **arguments)


class Upload:
    """A `PendingFile` on S3."""

    def __init__(self, job: Job, client: Any, path: str, size: int) -> None:
        self._job, self._path, self._size = job, path, size
        self._client = client
        self._abort = partial(_clean_up, job, client.abort_multipart_upload)
        self._part_bytes = part_size(size, job.config.chunk_bytes)
        self._filling: dict[int, tuple[bytearray, int]] = {}
        self._parts: dict[int, dict[str, object]] = {}
        uploads = job.config.staging_bytes // 2 // self._part_bytes
        uploads = min(max(uploads, 1), _MOST_UPLOADS)
        self._free_uploads = threading.Semaphore(uploads)
        self._uploaders = ThreadPoolExecutor(uploads, "streamer-upload")
        self._by_crc = _takes_no_md5(path)
        algorithm = {"ChecksumAlgorithm": "CRC32"} if self._by_crc else {}
        begun = call(job, client.create_multipart_upload, path, **algorithm)
        self._id: str | None = begun["UploadId"]
        job.add_cleanup(self._discard)

    def write(self, offset: int, data: memoryview, on_gpu: torch.Tensor | None = None) -> None:
        self._job.raise_if_cancelled()
        while data:
            number, start = divmod(offset, self._part_bytes)
            length = min(self._part_bytes, self._size - number * self._part_bytes)
            begun = number in self._filling
            part, filled = self._filling.pop(number) if begun else (bytearray(length), 0)
            count = min(len(data), length - start)
            memoryview(part)[start : start + count] = data[:count]
            offset, data = offset + count, data[count:]
            if filled + count < length:
                self._filling[number] = part, filled + count
                continue
            self._free_uploads.acquire()
            self._job.raise_if_cancelled()
            self._uploaders.submit(self._send, number + 1, part)

    def flush(self) -> None:
        self._uploaders.shutdown()
        self._job.raise_if_cancelled()
        assert len(self._parts) == -(-self._size // self._part_bytes), "the encoder left a gap"

    def publish(self) -> None:
        parts = [self._parts[number] for number in sorted(self._parts)]
        upload = {"UploadId": self._id, "MultipartUpload": {"Parts": parts}}
        call(self._job, self._client.complete_multipart_upload, self._path, **upload)
        self._id = None

    def _discard(self) -> None:
        self._uploaders.shutdown()  # A part that arrived after the abort would be kept, and billed.
        self._filling.clear()
        if self._id is None:
            return
        try:
            self._abort(self._path, UploadId=self._id)
        except (SourceError, OptionError) as error:
            self._job.warn(
                f"the upload {quote(self._id, 300)} could not be aborted, so its parts are still "
                f"stored: {error}"
            )

    def _send(self, number: int, part: bytearray) -> None:
        try:
            self._job.raise_if_cancelled()
            checksum = checksum_for(self._path, part)
            body = {"UploadId": self._id, "PartNumber": number, "Body": part, **checksum}
            etag = call(self._job, self._client.upload_part, self._path, **body)["ETag"]
            listed = checksum if self._by_crc else {}
            self._parts[number] = {"PartNumber": number, "ETag": etag, **listed}
        except Exception as error:
            self._job.abort(error)
        finally:
            self._free_uploads.release()


def checksum_for(path: str, data: bytes | bytearray) -> dict[str, str]:
    if _takes_no_md5(path):
        return {"ChecksumCRC32": base64.b64encode(zlib.crc32(data).to_bytes(4)).decode()}
    digest = hashlib.md5(data, usedforsecurity=False).digest()
    return {"ContentMD5": base64.b64encode(digest).decode()}


def _takes_no_md5(path: str) -> bool:
    return split_bucket(path)[0].endswith(_DIRECTORY_BUCKET)


def _map_error(path: str, error: Exception) -> Exception:
    """botocore's own text can hold the endpoint's URL or a server's page, so little is kept."""
    if isinstance(error, errors.ClientError):
        reply, fields = error.response["ResponseMetadata"], error.response.get("Error", {})
        status, code = reply.get("HTTPStatusCode", 0), fields.get("Code")
        answer = f"HTTP {status} {describe(fields)}".strip()
        throttled = status in (429, 503) or code == "SlowDown"
        if throttled or status in (408, 500, 502, 504) or code in _TRANSIENT_CODES:
            after = retry_after(reply.get("HTTPHeaders", {}).get("retry-after"))
            return TransientError(answer, after, throttled=throttled)
        if status in (401, 403):
            return DeniedError(f"writing {path} was denied ({answer}); check the credentials")
        if status == 412:
            return ConflictError(f"{path} was changed by another writer ({answer}); try again")
        if status == 404:
            return NotFoundError(f"cannot write {path} ({answer}); check the bucket")
        return SourceError(f"cannot write {path} ({answer}); check the URL and the server")
    if isinstance(error, errors.ParamValidationError):
        return OptionError(f"{quote(path)} is not a valid S3 URL; write s3://bucket/key")
    if isinstance(error, errors.NoCredentialsError):
        return DeniedError(f"cannot write {path}: no AWS credentials were found; set them")
    if isinstance(error, errors.MissingDependencyException):
        return SourceError(f"cannot write {path} without awscrt; pip install 'botocore[crt]'")
    if isinstance(error, errors.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
        return SourceError(
            f"cannot write {path}: the server's certificate is not trusted; "
            "name its CA in AWS_CA_BUNDLE"
        )
    if isinstance(
        error, errors.ConnectionError | errors.HTTPClientError | errors.IncompleteReadError
    ):
        return TransientError(type(error).__name__)
    return SourceError(f"cannot write {path} ({type(error).__name__}); check the AWS configuration")
