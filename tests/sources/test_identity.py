"""Two files with the same size, time and first bytes are never taken for each other."""

import itertools
import time
from email.message import Message
from urllib.parse import parse_qs, urlsplit

import pytest
import torch

import streamer
from streamer import Config
from streamer.errors import IntegrityError
from streamer.sources.http.source import too_fresh
from streamer.urls import unsigned
from tests.rigs.tensors import assert_identical, write

RANGES = Config(chunk_bytes=128 << 10, readers=1)
TWINS = {
    name: {"a.frozen": torch.zeros(1 << 15), "b.tuned": torch.full((1 << 18,), float(value))}
    for value, name in enumerate("AB")
}


@pytest.fixture
def redirect(origin, tmp_path):
    """Serves the twins with one ETag, as nginx may, and sends `/latest` where `target` says."""
    for name, tensors in TWINS.items():
        write(tensors, tmp_path / name)

    def install(target, etag='"5f000000-120000"'):
        def meddle(answer):
            if answer.path == "/latest":
                answer.refuse(302, Location=target(answer.request))
            else:
                answer.headers["ETag"] = etag

        origin.meddle = meddle
        return f"{origin.url}/latest"

    return install


def after(requests, first, then):
    targets = itertools.chain([first] * requests, itertools.repeat(then))
    return lambda _: next(targets)


@pytest.mark.parametrize("keeper", ["cache", "daemon"])
@pytest.mark.parametrize("query", ["sku={}", "policy={}", "sp={}", "sku={}&sig=1"])
def test_a_redirect_to_the_twin_is_another_model(redirect, keeper, query, client, tmp_path):
    options = (
        {"via": client} if keeper == "daemon" else {"config": Config(cache_dir=tmp_path / "c")}
    )
    url = redirect(lambda request: "/" + urlsplit(request.path).query.split("&")[0][-1])
    for name in "ABA":
        assert_identical(streamer.load(f"{url}?{query.format(name)}", **options), TWINS[name])
    for name in "ABA":
        assert_identical(streamer.load(redirect(after(0, "", f"/{name}")), **options), TWINS[name])


@pytest.mark.parametrize("keeper", ["cache", "daemon"])
def test_twins_written_within_one_second_are_told_apart_on_nginx(nginx, keeper, client, tmp_path):
    options = (
        {"via": client} if keeper == "daemon" else {"config": Config(cache_dir=tmp_path / "c")}
    )
    file = tmp_path / "model.safetensors"
    url = f"{nginx.url}/{file.relative_to(nginx.root)}"
    time.sleep(1.02 - time.time() % 1)  # Leaves the most room for both in one second.
    for tensors in TWINS.values():
        write(tensors, file)
        assert_identical(streamer.load(url, **options), tensors)


NOON = "Fri, 01 Jan 2021 12:00:00 GMT"


@pytest.mark.parametrize(
    ("etag", "modified", "date", "fresh"),
    [
        (None, NOON, NOON, True),
        ('"5fef0ec0-120000"', NOON, NOON, True),
        ('W/"1609502400-77"', NOON, NOON, True),
        ('"5fef0ec0-120000"', NOON, "Fri, 01 Jan 2021 12:00:01 GMT", False),
        (f'"{"ab" * 16}"', NOON, NOON, False),
        (None, NOON, None, False),
        (None, None, None, False),
        (None, "soon", "soon", False),
        (None, "Fri, 01 Jan 99999999999999999999 12:00:00 GMT", NOON, False),
    ],
)
def test_only_a_version_counted_in_seconds_is_waited_for(etag, modified, date, fresh):
    headers = Message()
    for name, value in {"ETag": etag, "Last-Modified": modified, "Date": date}.items():
        if value:
            headers[name] = value
    assert too_fresh(headers) is fresh


def test_a_load_stays_with_the_first_target(redirect):
    url = redirect(after(1, "/A", "/B"))
    assert_identical(streamer.load(url, config=RANGES), TWINS["A"])
    assert_identical(streamer.load(url, config=RANGES), TWINS["B"])


def test_a_file_that_becomes_a_redirect_is_refused(redirect, origin):
    redirect(None)
    serve = origin.meddle
    origin.meddle = lambda answer: (
        answer.refuse(302, Location="/B")
        if answer.path == "/A" and answer.start > 1 << 19
        else serve(answer)
    )
    with pytest.raises(IntegrityError, match="redirects to another file"):
        streamer.load(f"{origin.url}/A", config=RANGES)


@pytest.mark.parametrize(("etag", "sticks"), [('"5f-12"', True), (f'"{"ab" * 16}-3"', False)])
def test_targets_with_a_fresh_token_each_load(redirect, origin, etag, sticks):
    tokens = itertools.count()
    url = redirect(lambda _: f"/A?token={next(tokens)}", etag)
    assert_identical(streamer.load(url, config=RANGES), TWINS["A"])
    assert parse_qs(urlsplit(origin.answers[-1].request.path).query)["token"] == [
        "0" if sticks else str(next(tokens) - 1)
    ]


@pytest.mark.parametrize(
    "signature",
    [
        "X-Amz-Date=1&X-Amz-Signature=2",
        "X-Goog-Expires=1&X-Goog-Signature=2",
        "Expires=1&Policy=p&Signature=2&Key-Pair-Id=3",
        "sp=r&se=1&skoid=2&sig=3",
    ],
)
def test_only_a_signature_and_its_companions_are_left_out(signature):
    assert unsigned(f"http://h/m?sku=A&{signature}") == "http://h/m?sku=A"
    unsealed = signature.replace("Signature", "S").replace("sig", "s")
    assert unsigned(f"http://h/m?{unsealed}") == f"http://h/m?{unsealed}"
