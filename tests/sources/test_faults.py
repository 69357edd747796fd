"""Servers that misbehave. The numbers are those of the field cases."""

import gzip
import itertools
import os
import random
import signal
import socket
import threading
import time
from email.utils import formatdate

import psutil
import pytest

import streamer
from streamer import Config
from streamer.errors import DeadlineError, DeniedError, IntegrityError, OptionError, SourceError
from streamer.runtime.job import Job
from streamer.sources import locate
from streamer.sources.base import OutageError
from streamer.sources.http.retry import retry_after
from tests.rigs.origin import start_origin
from tests.rigs.processes import free_port, wait_until
from tests.rigs.tensors import assert_identical, small_model, write

RANGES = Config(chunk_bytes=128 << 10, readers=4)


@pytest.fixture
def url(origin, checkpoint):
    return f"{origin.url}/{checkpoint.name}"


@pytest.fixture(params=["http", "s3", "gs"])
def served(request, buckets, tensors, tmp_path):
    """A model on `buckets`, by each way of fetching bytes."""
    write(tensors, tmp_path / "bucket" / "model.safetensors")
    base = f"{buckets.url}/" if request.param == "http" else f"{request.param}://"
    return f"{base}bucket/model.safetensors"


def nth_range(number, change):
    ranges = itertools.count()
    return lambda answer: answer.start and next(ranges) == number and change(answer)


def half_then(what):
    def change(answer):
        answer.cut, answer.then = len(answer.body) // 2, what

    return change


@pytest.mark.parametrize("length", ["declared", "chunked", "unsaid"])
def test_17_a_server_that_ignores_ranges_is_read_in_one_pass(
    origin, url, checkpoint, tensors, length
):
    data = checkpoint.read_bytes()

    def meddle(answer):
        answer.refuse(200, data)
        if length == "chunked":
            pieces = [data[at : at + 70_001] for at in range(0, len(data), 70_001)]
            answer.body = b"".join(b"%x\r\n%b\r\n" % (len(p), p) for p in [*pieces, b""])
            answer.headers = {"Content-Length": None, "Transfer-Encoding": "chunked"}
        elif length == "unsaid":
            answer.headers = {"Content-Length": None, "Connection": "close"}

    origin.meddle = meddle
    assert_identical(streamer.load(url, config=RANGES), tensors)
    assert len(origin.answers) == 2  # The probe, and the pass.


def test_17_compression_is_never_offered_or_accepted(origin, url, checkpoint, tensors):
    def compress(answer):
        answer.refuse(200, gzip.compress(checkpoint.read_bytes(), 0), Content_Encoding="gzip")

    origin.meddle = lambda a: a.request.headers["Accept-Encoding"] != "identity" and compress(a)
    assert_identical(streamer.load(url, config=RANGES), tensors)
    origin.meddle = compress
    with pytest.raises(SourceError, match="encoding 'gzip'"):
        streamer.load(url)


@pytest.mark.parametrize("early, longest", [(0, 30_001), (1000, 50_000), (1000, 10**9)])
def test_17_a_206_may_cover_another_range(origin, url, checkpoint, tensors, early, longest):
    data = checkpoint.read_bytes()

    def meddle(answer):
        start = max(0, answer.start - early)
        answer.body = data[start : start + longest]
        answer.headers["Content-Range"] = (
            f"bytes {start}-{start + len(answer.body) - 1}/{len(data)}"
        )

    origin.meddle = meddle
    assert_identical(streamer.load(url, config=RANGES), tensors)


@pytest.mark.parametrize("claim", ["bytes 9999999-9999999/*", "bytes 5-1/*", "items 0-1/2", None])
def test_a_206_that_misplaces_its_bytes_is_never_used(origin, url, sleeps, claim):
    origin.meddle = lambda a: a.start and a.headers.update({"Content-Range": claim})
    with pytest.raises(SourceError, match="failed 8 times"):
        streamer.load(url)


def test_18_passing_faults_are_ridden_out_with_jitter(buckets, served, tensors, sleeps):
    kinds = itertools.cycle([503, None, "reset", None, 429, None, "close", None, None])

    def meddle(answer):
        if isinstance(kind := next(kinds), int):
            answer.refuse(kind)
        elif kind and answer.start:
            half_then(kind)(answer)

    buckets.meddle = meddle
    stats = []
    assert_identical(streamer.load(served, config=RANGES, progress=stats.append), tensors)
    assert stats[-1].retries >= len(sleeps) >= 6
    assert len(set(sleeps)) == len(sleeps)


def test_18_a_range_resumes_from_its_last_byte_for_as_long_as_it_progresses(
    origin, url, tensors, sleeps
):
    def meddle(answer):
        if answer.start and len(answer.body) > 100_003:
            answer.cut = 100_003

    origin.meddle = meddle
    assert_identical(streamer.load(url, config=Config(readers=1, retries=1)), tensors)
    starts = sorted({answer.start for answer in origin.answers} - {0})
    assert len(starts) > 10
    assert {b - a for a, b in itertools.pairwise(starts)} == {100_003}


def test_18_a_lasting_403_fails_at_once(buckets, served, sleeps):
    buckets.meddle = lambda answer: answer.start and answer.refuse(403)
    with pytest.raises(DeniedError, match=r"model\.safetensors was denied \(HTTP 403"):
        streamer.load(served)
    assert not sleeps


def test_a_lasting_outage_is_backed_off_from_and_then_reported(buckets, served, sleeps):
    buckets.meddle = lambda answer: answer.refuse(500)
    with pytest.raises(OutageError, match="8 times in a row, last with: HTTP 500"):
        streamer.load(served)
    assert len(sleeps) == 7 and sleeps[0] <= 0.05 and sleeps[-1] >= 0.8


def test_a_closed_port_is_an_outage(sleeps):
    with pytest.raises(OutageError, match="refused"):
        streamer.load(f"http://127.0.0.1:{free_port()}/model.safetensors")


def test_retry_after_is_obeyed_within_reason(origin, url, sleeps):
    origin.meddle = nth_range(0, lambda answer: answer.refuse(429, Retry_After=3))
    streamer.load(url)
    assert 3 < sleeps[0] < 3.1
    assert 5 < retry_after(formatdate(time.time() + 30, usegmt=True)) <= 30
    assert [retry_after(h) for h in ("99999", "soon", "-1", "²", "9" * 5000)] == [60, 0, 0, 0, 0]


@pytest.mark.parametrize(
    "trouble",
    [half_then("stall"), lambda a: setattr(a, "delay", 120), lambda a: setattr(a, "rate", 300)],
    ids=["silent in its body", "silent before its headers", "crawling"],
)
def test_19_a_range_that_falls_behind_is_reissued(buckets, served, tensors, trouble):
    buckets.meddle = nth_range(5, trouble)
    # Neither the timeout nor a retry can be what saves this load.
    config = Config(chunk_bytes=128 << 10, readers=4, timeout=100, retries=0, deadline=60)
    assert_identical(streamer.load(served, config=config), tensors)


def test_19_so_is_a_lone_one_from_its_last_byte(origin, url, tensors):
    origin.meddle = nth_range(0, half_then("stall"))
    config = Config(readers=1, timeout=100, retries=0, deadline=60)
    assert_identical(streamer.load(url, config=config), tensors)
    stalled, resumed = origin.answers[-2:]
    assert resumed.start == stalled.start + stalled.cut


def test_a_server_that_turns_slow_fails_no_load(origin, url, tensors):
    ranges = itertools.count()
    origin.meddle = lambda answer: setattr(answer, "delay", 0.4 * (next(ranges) > 8))
    config = Config(chunk_bytes=128 << 10, readers=8, retries=0)
    assert_identical(streamer.load(url, config=config), tensors)


def test_a_pause_between_fills_is_not_a_stall(origin, url, checkpoint):
    job = Job(Config(timeout=0.3, retries=0))
    source, buffer = locate(job, url).open(), memoryview(bytearray(1000))
    with source.reader(100_000, 2000) as reader:
        reader.fill([buffer])
        time.sleep(0.4)
        reader.fill([buffer])
    job.close()
    assert buffer == checkpoint.read_bytes()[101_000:102_000] and not job.meter.retries.value


def test_silence_for_the_whole_timeout_costs_an_attempt(buckets, served):
    buckets.meddle = lambda answer: setattr(answer, "delay", 120)
    with pytest.raises(OutageError, match=r"2 times.*silent for 0\.1 s"):
        streamer.load(served, config=Config(timeout=0.1, retries=1))


def test_19_the_deadline_ends_a_silent_load(buckets, served):
    buckets.hold_tensors()
    with pytest.raises(DeadlineError, match=r"0\.3 s"):
        streamer.load(served, config=Config(deadline=0.3))
    clients = [c for c in psutil.Process().net_connections() if c.raddr]
    if not served.startswith("gs"):  # obstore closes its sockets in the background.
        assert not [c for c in clients if c.raddr.port == buckets.server_port]


@pytest.mark.parametrize("stage", ["lookup", "connection", "handshake", "backoff"])
def test_19_the_deadline_ends_every_kind_of_wait(origin, url, monkeypatch, stage):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as deaf, socket.socket() as filler:
        if stage == "lookup":
            monkeypatch.setattr(socket, "getaddrinfo", lambda *a, **k: origin.closing.wait(120))
            url = url.replace("127.0.0.1", "localhost")
        elif stage == "backoff":
            origin.meddle = lambda answer: answer.refuse(503, Retry_After=60)
        else:
            if stage == "connection":
                filler.connect(deaf.getsockname())
            url = f"https://127.0.0.1:{deaf.getsockname()[1]}/model.safetensors"
        started = time.monotonic()
        with pytest.raises(DeadlineError):
            streamer.load(url, config=Config(deadline=0.3, timeout=100))
        assert time.monotonic() - started < 30


def test_19_ctrl_c_ends_a_silent_load(buckets, served):
    def interrupt():
        wait_until(lambda: any(answer.start for answer in buckets.answers))
        os.kill(os.getpid(), signal.SIGINT)

    buckets.hold_tensors()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            streamer.load(served, config=Config(timeout=100))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not [thread for thread in threading.enumerate() if thread.name == "streamer-worker"]


def replace_during_load(server, path, then=lambda answer: None):
    other = write(small_model(seed=1), path.with_name("other"))
    assert other.stat().st_size == path.stat().st_size
    swap = nth_range(3, lambda answer: other.replace(path))
    lock = threading.Lock()

    def meddle(answer):
        with lock:  # Otherwise, the other readers could finish the load during a slow swap.
            swap(answer)
        then(answer)

    server.meddle = meddle


def test_21_an_object_replaced_in_mid_load_is_an_error(buckets, served, tmp_path):
    replace_during_load(buckets, tmp_path / "bucket" / "model.safetensors")
    with pytest.raises(IntegrityError, match="replaced during the load"):
        streamer.load(served, config=RANGES)


@pytest.mark.parametrize(
    "header, form", [("ETag", "{}"), ("ETag", "W/{}"), ("Last-Modified", "{}")]
)
def test_21_also_where_if_match_is_ignored(origin, url, checkpoint, tensors, header, form):
    def validate(answer):
        answer.headers[header] = form.format(answer.headers.pop("ETag"))
        assert "W/" not in answer.request.headers.get("If-Match", "")

    origin.meddle = validate
    assert_identical(streamer.load(url, config=RANGES), tensors)
    replace_during_load(origin, checkpoint, validate)
    with pytest.raises(IntegrityError, match=header):
        streamer.load(url, config=RANGES)


def test_connections_are_reused_and_a_closed_one_costs_no_attempt(origin, url, tensors):
    config = Config(chunk_bytes=128 << 10, readers=1, retries=0)
    streamer.load(url, config=config)
    assert len({answer.request for answer in origin.answers}) < len(origin.answers) / 3
    origin.meddle = lambda answer: setattr(answer, "cut", len(answer.body))
    assert_identical(streamer.load(url, config=config), tensors)


def test_a_dead_address_is_passed_over(origin, checkpoint, tensors, monkeypatch):
    ports = [free_port(), origin.server_port]
    found = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port)) for port in ports]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *a, **k: found)
    config = Config(chunk_bytes=128 << 10, retries=0)
    assert_identical(streamer.load(f"http://localhost/{checkpoint.name}", config=config), tensors)


def test_credentials_go_only_to_their_own_origin(origin, checkpoint, tensors, tmp_path):
    with start_origin(tmp_path) as other:
        hops = {"/a.pt": "/b.pt", "/b.pt": f"{other.url}/{checkpoint.name}?k=a%2Fb+c"}
        origin.meddle = lambda answer: answer.refuse(302, Location=hops[answer.path])
        source = origin.url.replace("//", "//me:p%40ss@") + "/a.pt?token=secret"
        assert_identical(streamer.load(source), tensors)
    assert {a.request.headers["Authorization"] for a in origin.answers} == {"Basic bWU6cEBzcw=="}
    seen = {(a.request.path, a.request.headers["Authorization"]) for a in other.answers}
    assert seen == {("/model.safetensors?k=a%2Fb+c", None)}


@pytest.mark.parametrize(
    "target, cause", [("/model.safetensors", "10 times"), ("file:///x", "HTTP")]
)
def test_a_redirect_that_leads_nowhere_is_refused(origin, url, target, cause):
    origin.meddle = lambda answer: answer.refuse(302, Location=target)
    with pytest.raises(SourceError, match=f"redirects .*{cause}"):
        streamer.load(url)


@pytest.mark.parametrize(
    "source",
    [
        "http://me:sec/ret@127.0.0.1:1/m",
        "http://127.0.0.1:port/m?sig=secret",
        "s3://key:secret@bucket/m",
        "s3://bucket/m?X-Amz-Signature=secret",
        "az://models/m?sv=1&sig=secret",
        "hf://me:secret@org/repo",
        "nowhere://me:sec/ret@127.0.0.1/m",
        "ftp://me:sec/ret@127.0.0.1:1/m",
        "zip://m::ftp://me:sec#ret@127.0.0.1:1/m.zip",
        "simplecache::ftp://me:secret@127.0.0.1:1/m",
        "oci://me:secret@127.0.0.1:1/m",
        "oci://me:sec/ret@127.0.0.1:1/m",
    ],
)
def test_a_malformed_url_keeps_its_secret(source):
    with pytest.raises(OptionError) as raised:
        streamer.load(source)
    assert "sec" not in str(raised.value)


def test_any_mix_of_faults_gives_the_right_bytes(origin, url, tensors, sleeps):
    chance = random.Random(0)

    def meddle(answer):
        if (roll := chance.random()) < 0.1:
            answer.refuse(chance.choice([408, 429, 500, 502, 503, 504]), b"no")
        elif roll < 0.4:
            answer.cut = chance.randrange(len(answer.body))
            answer.then = chance.choice(["close", "reset"])

    origin.meddle = meddle
    config = Config(chunk_bytes=16 << 10, readers=8, retries=20)
    assert_identical(streamer.load(url, config=config), tensors)
