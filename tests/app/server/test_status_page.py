"""The status page, in Chromium, served by a real daemon."""

import itertools
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import streamer
from tests.conftest import missing, require_program
from tests.rigs.credentials import tokens_json
from tests.rigs.daemons import MiB, holder
from tests.rigs.processes import start_daemon, wait_until
from tests.rigs.tensors import write
from tests.sources.cache.rig import model

MARKUP = "<img src=x onerror=alert(1)><b>bold"
OFFLINE = "gpu quic background-networking component-update sync"


@pytest.fixture(scope="module")
def browser():
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("playwright")
    program = require_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program,
            args=["--no-first-run", *(f"--disable-{name}" for name in OFFLINE.split())],
            chromium_sandbox=os.geteuid() != 0,
        )


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1200, "height": 620}) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert errors == []


def shows(page, selector, text):
    page.locator(selector).filter(has_text=text).first.wait_for()


def test_models_progress_and_memory(page, daemon, client, origin, tmp_path, tensors):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(daemon.url)
    shows(page, "#empty", "No models yet")

    client.load(write(tensors, tmp_path / f"{MARKUP}.safetensors"), name=MARKUP, device="cpu")
    write(model(mib=48), tmp_path / "large.safetensors")
    write(model(1), tmp_path / "broken.safetensors")

    def meddle(answer):
        if answer.start and "broken" in answer.path:
            answer.refuse(403)
        elif answer.start > 20 << 20:
            answer.cut, answer.then = 0, "resume"

    origin.meddle = meddle
    for name in ("large", "broken"):
        client.load(f"{origin.url}/{name}.safetensors", name=name, device="cpu", wait=False)
    shows(page, "tr:has(.failed) .detail", "was denied")
    page.wait_for_selector("tr:has(.loading) progress:not([value='0'])")
    assert 0 < float(page.get_attribute("tr:has(.loading) progress", "value")) < 1
    shows(page, "#throughput", "1 load in flight")
    shows(page, "#host .figure", "MiB")
    page.screenshot(path=tmp_path / "status.png")

    assert page.inner_text("tr:has(.ready) .name") == MARKUP
    assert MARKUP in page.inner_text("tr:has(.ready) .source")
    assert page.locator("img, b").count() == 0
    origin.gate.set()
    shows(page, "tr:has(.ready)", "large")
    shows(page, "#throughput", "Idle")
    client.unload("large")
    page.locator("tr", has_text="large.safetensors").wait_for(state="detached")
    assert {url.removeprefix(daemon.url) for url in asked} == {
        "/",
        "/models",
        "/memory",
        "/activity",
    }


def test_a_gpu_s_memory(page, daemon):
    memory = {"host": {"budget": 0, "used": 0}, "gpu": {"budget": 8 << 30, "used": 2 << 30}}
    page.route("**/memory", lambda route: route.fulfill(json=memory))
    page.goto(daemon.url)
    shows(page, "#gpu", "2.0 GiBof a budget of 8.0 GiB")
    assert page.get_attribute("#gpu progress", "value") == "0.25"


def test_a_token_and_a_daemon_that_stops(page, tmp_path, checkpoint):
    token = "a-token-that-is-long-enough-to-pass"
    (tmp_path / "token").write_text(token)
    team = {"label": "team", "token": token[::-1], "scope": "attach", "names": ["ours"]}
    (tmp_path / "tokens.json").write_text(tokens_json(team))
    flags = "--token-file", tmp_path / "token", "--tokens-file", tmp_path / "tokens.json"
    with start_daemon(tmp_path, *flags) as daemon:
        for name in ("private", "ours"):
            streamer.Client(daemon.url, token=token).load(checkpoint, name=name)
        page.goto(daemon.url)
        page.fill("#token", team["token"])
        page.click("button")
        shows(page, ".name", "ours")
        assert "private" not in page.content()
        page.evaluate("sessionStorage.clear()")
        page.reload()
        for typed, answer in (("wrong", "refused that token"), (token, "Live")):
            assert "private" not in page.inner_text("body")
            page.fill("#token", typed)
            page.click("button")
            shows(page, "#connection", answer)
        page.reload()
        shows(page, ".name", "private")
        assert token not in page.url + page.content()
        for n in range(60):
            streamer.Client(daemon.url, token=token).load(checkpoint, name=f"m{n}")
        page.locator(".name", has_text="m59").scroll_into_view_if_needed()
    shows(page, "#connection", "does not answer")
    assert page.evaluate("scrollY") > 1000
    assert 0 <= page.locator("#connection").bounding_box()["y"] < 100
    assert set(page.locator("tbody .state").all_inner_texts()) == {"unknown"}


def test_loads_that_wait_or_fail_and_a_daemon_that_is_not_ready(
    page, start, origin, sized, tmp_path
):
    large, _ = sized("large", 40)
    preloads = (f"--preload=lost={tmp_path}/{MARKUP}", f"--preload=large={large}")
    daemon, client = start("--host-memory", "32MiB", *preloads)
    page.goto(daemon.url)
    shows(page, "#connection", "Not ready")
    for reason in ("does not exist", "where the budget is 32.0 MiB"):
        shows(page, "#unready", reason)
    assert page.locator("#empty").is_hidden() and page.locator("img, b").count() == 0

    def meddle(answer):
        if "broken" in answer.path:
            if answer.start > 4 * MiB:
                wait_until(lambda: client.status("broken").stats.bytes >= 4 * MiB)
                answer.refuse(403)
        elif "mute" in answer.path:
            origin.gate.wait(60)
        elif answer.start:
            answer.cut, answer.then = 0, "resume"

    origin.meddle = meddle
    urls = {name: f"{origin.url}/{sized(name, 1)[0].name}" for name in [*"abcde", "mute"]}
    with pytest.raises(streamer.SourceError):
        client.load(f"{origin.url}/{sized('broken', 6)[0].name}", name="broken")
    for text in ("broken", "was denied", re.compile(r"at 4\.\d MiB of 6\.0 MiB")):
        shows(page, "#failures", text)
    with ThreadPoolExecutor() as threads:
        threads.submit(client.load, urls["mute"], name="mute")
        shows(page, "tr:has(.waiting)", "for its headers")
        shows(page, "#throughput .figure", "Waiting")
        for name in "abcde":
            client.load(urls[name], name=name, wait=False)
        shows(page, "tr:has(.waiting)", "0 B of 1.0 MiB; waiting for its turn, behind 4")
        shows(page, "tr:has(.waiting)", "its source, which has sent nothing for")
        page.screenshot(path=tmp_path / "waiting.png", full_page=True)
        origin.gate.set()


def test_a_slow_load_shows_what_the_origin_has_sent(page, daemon, client, origin, sized):
    """The origin sends 2 MiB/s, and no range ends. It then pauses, so the counts can be exact."""

    def meddle(answer):
        if answer.start:
            answer.rate, answer.cut, answer.then = 2 * MiB / 5, 0, "resume"
            if next(ranges) < 5:
                answer.cut = MiB

    def shown_rate():
        number, _, unit = page.inner_text("#throughput .figure").partition(" ")
        return float(number) * {"MB/s": 1e6, "kB/s": 1e3, "B/s": 1}[unit] if unit else 0

    origin.meddle, ranges = meddle, itertools.count()
    url = f"{origin.url}/{sized('slow', 40)[0].name}"
    page.goto(daemon.url)
    began = time.monotonic()
    client.load(url, name="slow", wait=False)
    wait_until(lambda: 0.1 * MiB < shown_rate() < 4 * MiB)
    wait_until(lambda: client.status("slow").stats.bytes >= 5 * MiB)
    stats = client.status("slow").stats
    assert 5 * MiB <= stats.bytes <= stats.read_bytes <= origin.served < 5.1 * MiB
    assert stats.bytes / (time.monotonic() - began) <= stats.gbps * 1e9 < 2.1 * MiB
    shows(page, ".state", "loading 12%")
    shows(page, ".detail", re.compile(r"5\.[01] MiB of 40\.0 MiB"))
    origin.gate.set()


@pytest.mark.parametrize("stage", ["headers", "weights"])
def test_a_throttled_load_says_why_it_waits(page, daemon, client, origin, sized, stage):
    def meddle(answer):
        if (answer.start or stage == "headers") and not origin.gate.is_set():
            answer.refuse(429)

    origin.meddle = meddle
    page.goto(daemon.url)
    with ThreadPoolExecutor() as threads:
        loading = threads.submit(client.load, f"{origin.url}/{sized('m', 20)[0].name}")
        try:
            shows(page, "tr:has(.waiting)", "for the server, which is throttling")
            shows(page, "#throughput .figure", "Waiting")
        finally:
            origin.gate.set()
    assert (loading.result().state, loading.result().waiting_for) == ("ready", None)


def test_each_figure_is_explained(page, daemon, client, origin, sized, tmp_path):
    wide = write({"w": torch.ones(MiB)}, tmp_path / "wide")
    for name in ("first", "second"):
        client.load(wide, name=name, dtype="float16")
    client.load(sized("gone", 3)[0], name="gone")
    write({"w": torch.ones(25_000)}, tmp_path / "slow")
    origin.meddle = lambda answer: setattr(answer, "rate", 300e3)
    client.load(f"{origin.url}/slow", name="slow")
    with holder(daemon, "gone"):
        client.unload("gone", force=True)
        page.goto(daemon.url)
        shows(page, "#host", "2.1 MiB in 2 models; 3.0 MiB unloaded, but still held by clients")
        page.screenshot(path=tmp_path / "figures.png")
    assert page.locator(".shared").all_inner_texts() == ["", "same memory as first", ""]
    assert page.locator(".stored").all_inner_texts() == ["cast from 4.0 MiB"] * 2 + [""]
    assert re.fullmatch(r"[1-9]\d* kB/s", page.locator(".rate").last.inner_text())


def test_moves_versions_and_a_channel_that_fails(page, daemon, client, origin, tensors):
    with streamer.Publisher(origin.root / "channel") as publisher:
        publisher.publish(tensors)
        first = client.load(f"{origin.url}/channel", name=MARKUP, follow=True)
        page.goto(daemon.url)
        shows(page, "#following", "up to date, at version 1")
        publisher.publish({name: torch.zeros_like(it) for name, it in tensors.items()})
    shows(page, ".state", "ready, version 2")
    shows(page, ".previous", f"keeps {first.id} for a rollback")
    shows(page, "#host .parts", "kept for rollbacks")
    client.rollback(MARKUP)
    shows(page, "#moves li", f"{MARKUP}rollback to {first.id}, version 1")
    shows(page, "#following", "1 version behind version 2; rolled back")
    origin.meddle = lambda answer: answer.refuse(403)
    shows(page, "#following", "was denied")
    assert page.locator("img, b").count() == 0
