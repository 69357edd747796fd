"""What the debug log tells of a fetch, and that it shows no secret."""

import itertools
import logging
import re

import pytest

import streamer
from streamer import Config
from streamer.errors import StreamerWarning


@pytest.fixture
def url(origin, checkpoint):
    base = origin.url.replace("//", "//me:SECRET@")
    return f"{base}/{checkpoint.name}?X-Amz-Signature=SECRET"


@pytest.fixture
def logged(caplog, origin, checkpoint):
    """Gives what was logged about the file since the last call."""
    caplog.set_level(logging.DEBUG, "streamer")

    def logged():
        assert "SECRET" not in caplog.text
        records = [it for it in caplog.records if it.name.startswith("streamer.sources")]
        caplog.clear()
        assert all(record.levelno == logging.DEBUG for record in records)
        name = f"{origin.url}/{checkpoint.name}: "
        return [record.getMessage().removeprefix(name) for record in records]

    return logged


def test_a_healthy_fetch_logs_nothing(url, logged):
    streamer.load(url, config=Config(chunk_bytes=64 << 10, readers=1))
    assert [line for line in logged() if not line.startswith("stalled")] == []


def test_each_retry_with_its_cause_and_wait(url, origin, logged):
    statuses = [500, 503]
    origin.meddle = lambda answer: statuses and answer.refuse(statuses.pop())
    streamer.inspect(url)
    first, second = logged()
    assert re.fullmatch(r"attempt 1 failed \(HTTP 503\); retrying in 0\.\d\d s", first)
    assert second.startswith("attempt 2 failed (HTTP 500)")


def test_a_stall(url, origin, logged):
    requests = itertools.count()
    origin.meddle = lambda answer: next(requests) or setattr(answer, "delay", 60)
    streamer.inspect(url)
    assert logged()[0].startswith("stalled (the server was silent for 2.")


def test_a_redirect_once_and_not_for_each_range(url, origin, checkpoint, logged):
    checkpoint.with_name("moved").write_bytes(checkpoint.read_bytes())
    target = "/moved?sig=SECRET"
    origin.meddle = lambda answer: answer.path == "/moved" or answer.refuse(302, Location=target)
    streamer.load(url, config=Config(chunk_bytes=128 << 10))
    redirects = [line for line in logged() if "redirects" in line]
    assert redirects == [f"HTTP 302 redirects to {origin.url}/moved"]


def test_a_server_that_ignores_range(url, origin, checkpoint, logged):
    origin.meddle = lambda answer: answer.refuse(200, checkpoint.read_bytes())
    streamer.load(url)
    assert logged() == ["the server ignores Range, so it is read in one pass"]


def test_the_cache_s_misses_hits_and_fall_backs(url, origin, checkpoint, tmp_path, logged):
    config, size = Config(cache_dir=tmp_path / "cache", retries=0), checkpoint.stat().st_size
    streamer.load(url, config=config)
    assert re.fullmatch(rf"the cache hit \d+ bytes and missed {size}", logged()[-1])
    streamer.load(url, config=config)
    assert re.fullmatch(r"the cache hit [1-9]\d+ bytes and missed 0", logged()[-1])
    origin.meddle = lambda answer: answer.refuse(503)
    with pytest.warns(StreamerWarning, match="cached copy"):
        streamer.load(url, config=config)
    assert re.match(r"falling back on the cache \(.*HTTP 503", logged()[0])
    origin.meddle = lambda answer: answer.headers.pop("ETag", None)
    streamer.load(url, config=config)
    assert logged() == ["not cacheable, so it is read from its origin"]
