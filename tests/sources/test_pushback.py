"""Servers that cap, queue or throttle. These tests count requests, and time nothing."""

import copy
import errno
import itertools
import math
import os
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
import torch

import streamer
from streamer import Config
from streamer.config import given_retries
from streamer.errors import BudgetError, DeadlineError
from streamer.runtime.job import Job
from streamer.sources import locate
from streamer.sources.base import OutageError
from streamer.sources.http.connection import Connection
from streamer.sources.http.limit import ConcurrencyLimit, Slot, limit_for
from streamer.sources.http.retry import retry
from streamer.sources.http.stalls import TransientError
from streamer.sources.http.transport import ConnectionPool
from streamer.urls import origin_of
from tests.conftest import require_program
from tests.rigs.origin import Handler, start_origin
from tests.rigs.processes import start_nginx
from tests.rigs.tensors import assert_identical, cast, random_blocks, write, write_sharded
from tests.sources.stores import Azurite

RANGES = Config(chunk_bytes=32 << 10)


@pytest.fixture
def url(origin, checkpoint):
    return f"{origin.url}/{checkpoint.name}"


@pytest.fixture
def one_at_a_time(monkeypatch):
    """Every server is taken to have refused a second request, and never to relent."""
    init = ConcurrencyLimit.__init__

    def limited(self, job):
        init(self, job)
        self.limit = self._cap = 1
        self._interval = 1 << 30

    monkeypatch.setattr(ConcurrencyLimit, "__init__", limited)


@pytest.mark.parametrize("cap", [4, 8, 16])
def test_nginx_with_limit_conn_refuses_few_requests(tmp_path, cap):
    require_program("nginx")
    tensors = random_blocks(24, 512 << 10)
    write_sharded(tensors, tmp_path / "m", shards=24)
    for file in (tmp_path / "m").iterdir():
        os.utime(file, (1e9, 1e9))
    directives = (
        f"limit_conn_zone $server_port zone=all:1m; limit_conn all {cap}; "
        f"limit_rate {(48 << 20) // cap}; sendfile_max_chunk 32k;"
    )
    with start_nginx(tmp_path, tmp_path, directives) as nginx:
        loaded = streamer.load(f"{nginx.url}/m", config=Config(chunk_bytes=128 << 10))
    assert_identical(loaded, tensors)
    # Of about 120 requests, the first 32 ranges and 24 headers may meet no limit yet.
    assert 0 < (tmp_path / "log").read_text().count("limiting connections") < 100


class Queueing(Handler):
    """Serves two connections at a time, for as long as the client keeps them."""

    def handle(self):
        with self.server.workers:
            super().handle()


@pytest.mark.parametrize("cached", [False, True])
def test_a_server_that_queues_connections(tmp_path, tensors, cached):
    write_sharded(tensors, tmp_path / "m", shards=6)
    config = replace(RANGES, deadline=60, cache_dir=tmp_path / "cache" if cached else None)
    with start_origin(tmp_path, Queueing) as origin:
        origin.workers, stats = threading.Semaphore(2), []
        if cached:  # The next load asks for headers in a job of its own, whose connections idle.
            streamer.load(f"{origin.url}/m", config=config, include=["steps"])
        loaded = streamer.load(f"{origin.url}/m", config=config, progress=stats.append)
    assert_identical(loaded, tensors)
    assert stats[-1].retries < 64


def test_a_server_that_drops_connections_above_a_cap(tmp_path, checkpoint, tensors):
    class Dropping(Handler):
        def handle(self):
            if workers.acquire(blocking=False):
                try:
                    super().handle()
                finally:
                    workers.release()

    workers = threading.Semaphore(2)
    with start_origin(tmp_path, Dropping) as origin:
        origin.meddle = lambda answer: setattr(answer, "delay", 0.005)
        assert_identical(streamer.load(f"{origin.url}/{checkpoint.name}", config=RANGES), tensors)


@pytest.mark.parametrize(
    "scheme, status", [("http", 429), ("http", 503), ("s3", 503), ("gs", 429), ("az", 503)]
)
@pytest.mark.parametrize("stage", ["headers", "tensors"])
def test_a_minute_of_throttling_is_waited_out(
    buckets, tmp_path, tensors, sleeps, monkeypatch, scheme, status, stage
):
    def meddle(answer):
        if sum(sleeps) < 60 and (answer.start or stage == "headers"):
            answer.refuse(status, b"<Error><Code>SlowDown</Code></Error>")

    buckets.meddle = meddle
    write(tensors, tmp_path / "bucket" / "m")
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", buckets.url)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", Azurite.account)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", Azurite.key)
    base = f"{buckets.url}/" if scheme == "http" else f"{scheme}://"
    assert_identical(streamer.load(f"{base}bucket/m"), tensors)
    assert sum(sleeps) >= 60


def test_but_not_for_ever(origin, url, sleeps):
    origin.meddle = lambda answer: answer.refuse(503)
    with pytest.raises(OutageError, match="HTTP 503"):
        streamer.load(url)
    assert 90 <= sum(sleeps) <= 94


@pytest.mark.parametrize("retries", [0, 2, 7])
def test_nor_beyond_the_retries_that_were_given(origin, url, sleeps, retries):
    origin.meddle = lambda answer: answer.refuse(429)
    with pytest.raises(OutageError, match="HTTP 429"):
        streamer.load(url, config=Config(retries=retries))
    assert len(origin.answers) == retries + 1


def test_nor_beyond_the_deadline(origin, url):
    origin.meddle = lambda answer: answer.start and answer.refuse(503)
    with pytest.raises(DeadlineError):
        streamer.load(url, config=replace(RANGES, deadline=0.4))


def test_retries_that_were_not_given_stay_so():
    config = replace(Config(), timeout=1)
    copies = [replace(config, retries=config.retries), copy.deepcopy(config)]
    for same in [config, *copies, pickle.loads(pickle.dumps(config))]:
        assert (repr(same.retries), given_retries(same)) == ("7", None)
    assert given_retries(replace(Config(retries=7), timeout=1)) == 7


def test_the_meter_says_that_the_server_is_throttling(job, monkeypatch):
    def attempt(_):
        if len(seen) < 20:
            raise TransientError("SlowDown", 0, throttled=True)

    seen = []
    monkeypatch.setattr(job, "sleep", lambda _: seen.append(job.meter.waiting_for))
    retry(job, "az://models/m", attempt)
    assert seen == ["the server, which is throttling"] * 20 and job.meter.waiting_for is None
    assert limit_for(job, "az://models/other").limit == 1 < limit_for(job, "az://other/m").limit


def test_a_range_spends_no_attempts_while_others_are_served(monkeypatch):
    def attempt(_):
        if next(attempts) < 20:
            raise TransientError("HTTP 500")

    job, attempts = Job(Config(retries=1)), itertools.count()
    monkeypatch.setattr(job, "sleep", lambda _: retry(job, "gs://b/other", lambda _: None))
    retry(job, "gs://b/m", attempt)
    assert job.meter.retries.value == 20


def test_the_limit_finds_a_cap_tries_it_ever_more_rarely_and_rises_when_it_goes(job):
    limit, held = ConcurrencyLimit(job), []

    def run(requests, cap):
        """Keep 64 requests wanting a slot. The oldest ends first, and those above `cap` fail."""
        refusals = 0
        for _ in range(requests):
            limit._waiting += [Slot() for _ in range(64 - len(limit._waiting) - len(limit._held))]
            limit._grant()
            held.extend(limit._held.difference(held))
            while len(held) > cap:
                limit.failed(held.pop(), pushed_back=True)
                refusals += 1
            limit.succeeded(held[0])
            limit.release(held.pop(0))
        return refusals

    assert run(1, cap=8) == 56 and limit.limit == 8
    assert run(1000, cap=8) < 30 and limit.limit in (8, 9)
    assert run(400, cap=64) == 0 and limit.limit >= 64


def test_an_attempt_may_make_a_request_of_its_own(job, one_at_a_time):
    assert retry(job, "s3://b/m", lambda _: retry(job, "s3://b/session", lambda _: 5)) == 5


def test_a_reader_that_waits_with_an_open_response_gives_way(job, url, checkpoint, one_at_a_time):
    source, data = locate(job, url).open(), checkpoint.read_bytes()
    buffers = [memoryview(bytearray(1000)) for _ in range(4)]
    with source.reader(100_000, 2000) as first, source.reader(200_000, 2000) as second:
        for reader, buffer in zip([first, second] * 2, buffers, strict=True):
            reader.fill([buffer])
    assert buffers == [data[at : at + 1000] for at in (100_000, 200_000, 101_000, 201_000)]


def test_one_slot_serves_a_stream_with_casts_and_checksums(
    origin, tmp_path, tensors, one_at_a_time
):
    streamer.save(tensors, tmp_path / "m.tensors")
    config = Config(chunk_bytes=256 << 10, staging_bytes=512 << 10, deadline=60)
    for verify in (False, True):
        options = {"dtype": torch.float16, "verify": verify, "config": config}
        loaded = dict(streamer.stream(f"{origin.url}/m.tensors", **options))
        assert_identical(loaded, cast(tensors, torch.float16))


def test_one_slot_serves_both_caches_at_once(hub, tmp_path, tensors, one_at_a_time, monkeypatch):
    write_sharded(tensors, hub.commit(), shards=3)
    monkeypatch.setenv("STREAMER_FILL_HUB_CACHE", "1")
    config = replace(RANGES, deadline=60, cache_dir=tmp_path / "cache")
    with ThreadPoolExecutor(2) as pool:
        loads = [pool.submit(streamer.load, "hf://org/repo", config=config) for _ in range(2)]
    for load in loads:
        assert_identical(load.result(), tensors)


def test_a_connection_that_answers_500_is_not_used_again(origin, url, tensors, sleeps):
    def meddle(answer):
        if answer.start and answer.request is origin.answers[0].request:
            answer.refuse(500)

    origin.meddle = meddle
    assert_identical(streamer.load(url, config=Config(readers=1)), tensors)
    assert [answer.status for answer in origin.answers].count(500) == 1


def test_a_failed_attempt_asks_dns_again(origin, checkpoint, tensors, sleeps, monkeypatch):
    def look_up(*_, **__):
        ports = next(answers)
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", it)) for it in ports]

    with start_origin(checkpoint.parent) as broken, start_origin(checkpoint.parent) as too:
        broken.meddle = too.meddle = lambda answer: answer.refuse(500)
        first = [broken.server_port, too.server_port]
        answers = itertools.chain([first], itertools.repeat([origin.server_port]))
        monkeypatch.setattr(socket, "getaddrinfo", look_up)
        assert_identical(streamer.load(f"http://localhost/{checkpoint.name}"), tensors)
    assert len(broken.answers + too.answers) == 1


@pytest.mark.parametrize("spare", [0, 2])
def test_running_out_of_descriptors_lowers_the_limit(url, tensors, monkeypatch, spare):
    connect, descriptors = Connection.connect, threading.Semaphore(spare)

    def scarce(self, *address):
        if not descriptors.acquire(blocking=False):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        connect(self, *address)
        self._resources.callback(descriptors.release)

    monkeypatch.setattr(Connection, "connect", scarce)
    if spare:
        assert_identical(streamer.load(url, config=RANGES), tensors)
    else:
        with pytest.raises(BudgetError, match="ulimit -n"):
            streamer.load(url, config=Config(retries=1))


def test_an_overdue_connection_closes_idle_ones_but_none_that_is_between_requests():
    with closing(Job(streamer.Config())) as job:
        ours, other = (ConnectionPool(job, origin_of("http://127.0.0.1:1"), None) for _ in "ab")
        for pool in (ours, other):
            pool.idle.append(Connection())
            pool.given_back = math.inf
        ours._make_room()
        assert (len(ours.idle), len(other.idle)) == (1, 0)
        ours.given_back = -math.inf
        ours._make_room()
        assert not ours.idle
