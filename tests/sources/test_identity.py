"""Two files with the same size, time and first bytes are never taken for each other."""

import itertools
from urllib.parse import parse_qs, urlsplit

import pytest
import torch

import streamer
from streamer import Config
from streamer.errors import IntegrityError
from streamer.sources.urls import unsigned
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


def test_a_load_stays_with_the_first_target(redirect):
    url = redirect(after(3, "/A", "/B"))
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
