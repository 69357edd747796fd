"""Multipart uploads to MinIO."""

import itertools
import threading
import uuid

import botocore.client
import botocore.exceptions
import pytest
import torch

import streamer
from streamer.errors import DeniedError, NotFoundError, SourceError
from streamer.runtime.job import Job
from streamer.units import GiB, MiB
from streamer.writers.s3 import part_size
from tests.rigs.tensors import assert_identical, random_tensor, small_model
from tests.writers.readers import each_format, read, read_tensorizer

SMALL_PARTS = streamer.Config(chunk_bytes=MiB, staging_bytes=20 * MiB, retries=2)
LARGE = small_model() | {"wide": random_tensor((3 * MiB + 1,), torch.float32)}


class Prefix:
    def __init__(self, minio):
        self._client, self._key = minio.client, f"{uuid.uuid4()} é?/"
        self._bucket = minio.bucket
        self.url = f"s3://{minio.bucket}/{self._key}"

    def objects(self):
        listing = self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._key)
        return {o["Key"].removeprefix(self._key): o["ETag"] for o in listing.get("Contents", [])}

    def uploads(self):
        uploads = self._client.list_multipart_uploads(Bucket=self._bucket).get("Uploads", [])
        return [upload for upload in uploads if self._key[:36] in upload["Key"]]

    def download(self, path):
        reply = self._client.get_object(Bucket=self._bucket, Key=self._key + path.name)
        path.write_bytes(reply["Body"].read())
        return path


@pytest.fixture
def prefix(minio):
    return Prefix(minio)


def break_calls(monkeypatch, operation, is_due, status):
    """Fail those calls of one operation whose number `is_due`."""
    real, calls = botocore.client.BaseClient._make_api_call, itertools.count()

    def call(client, name, arguments):
        if name == operation and is_due(next(calls)):
            reply = {"Error": {"Code": "Fault"}, "ResponseMetadata": {"HTTPStatusCode": status}}
            raise botocore.exceptions.ClientError(reply, name)
        return real(client, name, arguments)

    monkeypatch.setattr(botocore.client.BaseClient, "_make_api_call", call)


@each_format
def test_an_upload_is_the_file_that_a_disk_gets(prefix, tmp_path, suffix):
    streamer.save(LARGE, f"{prefix.url}m{suffix}", config=SMALL_PARTS)
    streamer.save(LARGE, tmp_path / f"local{suffix}")
    path = prefix.download(tmp_path / f"m{suffix}")
    assert prefix.objects()[path.name].endswith('-3"')
    assert path.read_bytes() == (tmp_path / f"local{suffix}").read_bytes()
    assert_identical(read(path), LARGE)


def test_encrypted(prefix, tmp_path):
    streamer.save(LARGE, prefix.url + "m.tensors", key=bytes(32), config=SMALL_PARTS)
    assert_identical(read_tensorizer(prefix.download(tmp_path / "m.tensors"), bytes(32)), LARGE)


def test_shards_replace_a_file_and_other_shards(prefix):
    for seed, shard_bytes, count in ((0, None, 1), (1, MiB, 3), (2, MiB, 3), (3, None, 1)):
        streamer.save(small_model(seed), prefix.url, shard_bytes=shard_bytes)
        assert_identical(streamer.load(prefix.url, verify=True), small_model(seed))
        assert len(prefix.objects()) == count


@pytest.mark.parametrize("operation", ["CreateMultipartUpload", "UploadPart"])
def test_transient_faults_are_retried(prefix, monkeypatch, operation):
    break_calls(monkeypatch, operation, lambda number: number < 2, 503)
    streamer.save(LARGE, prefix.url + "m.safetensors", config=SMALL_PARTS)
    assert_identical(streamer.load(prefix.url, verify=True), LARGE)


@pytest.mark.parametrize(
    ("operation", "first", "status", "shard_bytes"),
    [
        ("UploadPart", 1, 403, None),
        ("UploadPart", 1, 500, None),
        ("UploadPart", 2, 403, MiB),
        ("CompleteMultipartUpload", 0, 403, None),
        ("CompleteMultipartUpload", 1, 403, MiB),
    ],
)
def test_a_failure_aborts_and_leaves_the_old_checkpoint(
    prefix, monkeypatch, operation, first, status, shard_bytes
):
    streamer.save(small_model(7), prefix.url, shard_bytes=shard_bytes)
    before = prefix.objects(), threading.active_count()
    break_calls(monkeypatch, operation, lambda number: number >= first, status)
    with pytest.raises(streamer.SourceError, match=f"HTTP {status}"):
        streamer.save(LARGE, prefix.url, shard_bytes=shard_bytes, config=SMALL_PARTS)
    assert (prefix.objects(), threading.active_count()) == before
    assert not prefix.uploads()


def test_an_upload_that_cannot_be_aborted_is_named(prefix, monkeypatch):
    break_calls(monkeypatch, "UploadPart", lambda _: True, 403)
    break_calls(monkeypatch, "AbortMultipartUpload", lambda _: True, 503)
    with pytest.warns(streamer.StreamerWarning) as caught, pytest.raises(DeniedError):
        streamer.save(LARGE, prefix.url + "m.pt")
    [upload] = prefix.uploads()
    assert "could not be aborted" in str(caught[0].message) and upload["Key"].endswith("m.pt")


def test_refusals_by_the_store(prefix, monkeypatch, tensors):
    with pytest.raises(NotFoundError, match="NoSuchBucket"):
        streamer.save(tensors, "s3://no-such-bucket/m.pt")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(DeniedError, match="SignatureDoesNotMatch"):
        streamer.save(tensors, prefix.url + "m.pt")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(DeniedError, match="no AWS credentials"):
        streamer.save(tensors, prefix.url + "m.pt")


@pytest.mark.parametrize("size", [1, 156 * GiB, 157 * GiB, 5120 * GiB])
def test_parts_stay_within_the_limits_of_s3(size):
    part = part_size(size, 16 * MiB)
    assert 5 * MiB <= part <= 5 * GiB and -(-size // part) <= 10_000


@pytest.mark.parametrize("variable", ["AWS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_14_a_private_ca(nginx, monkeypatch, variable):
    monkeypatch.setenv("AWS_ENDPOINT_URL", nginx.tls_url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    with pytest.raises(streamer.SourceError, match="not trusted"):
        streamer.save({"w": torch.ones(1)}, "s3://bucket/m.safetensors")
    monkeypatch.setenv(variable, str(nginx.certificate))
    with pytest.raises(streamer.SourceError, match="HTTP 404"):  # nginx's own answer to a PUT.
        streamer.save({"w": torch.ones(1)}, "s3://bucket/m.safetensors")


@pytest.mark.parametrize(
    "operation", ["CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload"]
)
def test_a_minute_of_throttling_is_waited_out(prefix, monkeypatch, operation):
    sleeps = []
    monkeypatch.setattr(Job, "sleep", lambda _, seconds: sleeps.append(seconds))
    break_calls(monkeypatch, operation, lambda _: sum(sleeps) < 60, 503)
    url = prefix.url + "m.safetensors"
    with pytest.raises(SourceError, match="503"):
        streamer.save(LARGE, url, config=SMALL_PARTS)
    streamer.save(LARGE, url, config=streamer.Config(chunk_bytes=MiB))
    assert sum(sleeps) >= 60 and not prefix.uploads()
    assert_identical(streamer.load(url), LARGE)
