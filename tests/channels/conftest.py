import uuid

import pytest

from streamer.writers.publishing import bucket, snapshot


@pytest.fixture
def small_blocks(monkeypatch):
    """So that a tiny model spans many blocks and several files of a delta."""
    monkeypatch.setattr(snapshot, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(snapshot, "PART_BYTES", 20_000)
    monkeypatch.setattr("streamer.formats.channel.prefetch._REQUEST_BYTES", 3000)


@pytest.fixture
def channel(tmp_path):
    return tmp_path / "channel"


@pytest.fixture
def s3_channel(minio, monkeypatch):
    monkeypatch.setattr(bucket, "RENEW_SECONDS", 0.1)
    return f"s3://{minio.bucket}/{uuid.uuid4().hex}/a channel"


@pytest.fixture(params=["folder", "s3"])
def any_channel(request):
    return request.getfixturevalue("channel" if request.param == "folder" else "s3_channel")
