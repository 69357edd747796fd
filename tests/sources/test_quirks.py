"""Servers that bend the rules of HTTP, and links that redirect. What curl can fetch loads."""

import itertools
import re
from urllib.parse import parse_qs, urlsplit

import pytest
import torch

import streamer
from streamer import Config
from streamer.errors import DeniedError, IntegrityError, SourceError
from streamer.runtime.job import Job
from tests.rigs.tensors import assert_identical, small_model, write

RANGES = Config(chunk_bytes=128 << 10, readers=4)


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(Job, "sleep", lambda *_: None)


def asked(answer):
    """The range that was asked for, if any."""
    match = re.fullmatch(r"bytes=(\d+)-(\d+)", answer.request.headers.get("Range", ""))
    return match and range(int(match[1]), int(match[2]) + 1)


def size_of(answer):
    return (answer.request.server.root / answer.path[1:]).stat().st_size


def rewrite(header, pattern, replacement):
    def quirk(answer):
        if header in answer.headers:
            answer.headers[header] = re.sub(pattern, replacement, answer.headers[header])

    return quirk


def rejects(header, status):
    return lambda answer: answer.request.headers[header] and answer.refuse(status)


def strict_416(answer, tells_size=True):
    if asked(answer) and asked(answer).stop > size_of(answer):
        answer.refuse(416, Content_Range=f"bytes */{size_of(answer)}" if tells_size else None)


def only_short_ranges(answer):
    if asked(answer) and len(asked(answer)) > 64 << 10:
        answer.refuse(416)


def repeats_the_end(answer):
    if span := asked(answer):
        answer.headers["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{size_of(answer)}"


def no_length(answer):
    answer.headers |= {"Content-Length": None, "Connection": "close"}


def chunked(answer):
    answer.body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(answer.body), answer.body)
    answer.headers |= {"Content-Length": None, "Transfer-Encoding": "chunked"}


def http_1_0(answer):
    answer.request.protocol_version, answer.request.close_connection = "HTTP/1.0", True


def early_hints(answer):
    answer.request.wfile.write(b"HTTP/1.1 103 Early Hints\r\nLink: </a>; rel=preload\r\n\r\n" * 2)


def says_200(answer):
    answer.status = 200


def both(*quirks):
    return lambda answer: [quirk(answer) for quirk in quirks]


unknown_total = rewrite("Content-Range", r"/\d+", "/*")
no_content_range = rewrite("Content-Range", r".+", "")
QUIRKS = {
    "416 with the size": strict_416,
    "416 without it": lambda answer: strict_416(answer, tells_size=False),
    "416 for a long range": only_short_ranges,
    "an end past the file": repeats_the_end,
    "no total": unknown_total,
    "no total and no length": both(unknown_total, no_length),
    "no length": no_length,
    "chunked ranges": chunked,
    "bytes=": rewrite("Content-Range", "bytes ", "Bytes="),
    "no Content-Range": no_content_range,
    "a range as a 200": says_200,
    "a range as a 200 with no length": both(says_200, no_length),
    "a range as a 200 with no Content-Range": both(says_200, no_content_range),
    "HTTP/1.0": http_1_0,
    "103": early_hints,
    "203": lambda a: a.refuse(203, (a.request.server.root / a.path[1:]).read_bytes()),
    "Range 400": rejects("Range", 400),
    "Range 416": rejects("Range", 416),
    "Range 501": rejects("Range", 501),
    "If-Match 400": rejects("If-Match", 400),
    "If-Match 412": rejects("If-Match", 412),
    "If-Match 501": rejects("If-Match", 501),
    "unquoted ETags": lambda answer: answer.start and rewrite("ETag", '"', "")(answer),
    "a made-up encoding": lambda answer: answer.headers.update({"Content-Encoding": "UTF-8"}),
    "needs Accept": lambda answer: answer.request.headers["Accept"] or answer.refuse(406),
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_file_that_curl_can_fetch_loads(origin, tmp_path, quirk):
    origin.meddle = QUIRKS[quirk]
    for name, tensors in {"small": {"w": torch.arange(9)}, "large": small_model(layers=2)}.items():
        write(tensors, tmp_path / name)
        assert_identical(streamer.load(f"{origin.url}/{name}", config=RANGES), tensors)


@pytest.mark.parametrize(
    "quirk", ["If-Match 412", "unquoted ETags", "no total", "a range as a 200"]
)
def test_none_of_them_hides_a_change(origin, checkpoint, quirk):
    def meddle(answer):
        if answer.start > 1 << 19:
            answer.headers["ETag"] = '"another"'
        QUIRKS[quirk](answer)

    origin.meddle = meddle
    with pytest.raises(IntegrityError, match="replaced"):
        streamer.load(f"{origin.url}/{checkpoint.name}", config=RANGES)


def test_a_server_that_rejects_everything_is_asked_twice(origin, checkpoint):
    origin.meddle = lambda answer: answer.refuse(400)
    with pytest.raises(SourceError, match="HTTP 400"):
        streamer.load(f"{origin.url}/{checkpoint.name}")
    assert len(origin.answers) == 2


@pytest.fixture
def links(origin, checkpoint):
    """Loads `/link`, which gives out tokens that `accepts(token, its Range, answer)` checks."""

    def load(accepts, status=403, config=RANGES, target=f"/{checkpoint.name}?token={{}}"):
        def meddle(answer):
            if answer.path == "/link":
                signed[token := next(tokens)] = answer.request.headers["Range"]
                answer.refuse(302, Location=target.format(token))
                return
            [[token]] = parse_qs(urlsplit(answer.request.path).query).values()
            if not accepts(int(token), signed[int(token)], answer):
                answer.refuse(status, Location="/login")

        origin.meddle, signed, tokens = meddle, {}, itertools.count()
        return streamer.load(f"{origin.url}/link", config=config), len(signed)

    return load


def test_a_redirect_is_followed_once(links, tensors):
    loaded, redirects = links(lambda *_: True)
    assert_identical(loaded, tensors)
    assert redirects == 1


@pytest.mark.parametrize("status", [302, 400, 403, 404, 410, 500])
def test_and_again_when_its_target_expires(links, tensors, status):
    loaded, redirects = links(lambda token, _, answer: token or answer.start < 1 << 19, status)
    assert_identical(loaded, tensors)
    assert redirects == 2


def test_a_target_that_is_signed_for_one_range_is_asked_for_without_any(links, tensors):
    loaded, redirects = links(lambda _, span, a: span in (None, a.request.headers["Range"]))
    assert_identical(loaded, tensors)
    assert redirects == 2


def test_unless_each_range_needs_its_own(links, tensors):
    assert_identical(links(lambda _, span, a: span == a.request.headers["Range"])[0], tensors)


def test_a_target_that_works_only_once(links, tensors):
    uses = {}
    assert_identical(links(lambda token, _, a: uses.setdefault(token, a) is a)[0], tensors)


def test_a_new_target_that_may_be_another_file_is_not_taken(links, checkpoint):
    target = f"/{checkpoint.name}?revision={{}}"
    with pytest.raises(DeniedError, match="expired"):
        links(lambda revision, _, answer: revision or answer.start < 1 << 19, target=target)


def test_nor_is_a_new_token_if_nothing_shows_the_version(links):
    def accepts(token, _, answer):
        del answer.headers["ETag"]
        return token or answer.start < 1 << 19

    with pytest.raises(DeniedError, match="expired"):
        links(accepts)
