"""The status page, in Chromium, served by a real daemon."""

import os

import pytest

import streamer
from tests.conftest import missing, require_program
from tests.rigs.processes import start_daemon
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
    assert {url.removeprefix(daemon.url) for url in asked} == {"/", "/models", "/memory"}


def test_a_gpu_s_memory(page, daemon):
    memory = {"host": {"budget": 0, "used": 0}, "gpu": {"budget": 8 << 30, "used": 2 << 30}}
    page.route("**/memory", lambda route: route.fulfill(json=memory))
    page.goto(daemon.url)
    shows(page, "#gpu", "2.0 GiBof a budget of 8.0 GiB")
    assert page.get_attribute("#gpu progress", "value") == "0.25"


def test_a_token_and_a_daemon_that_stops(page, tmp_path, checkpoint):
    token = "a-token-that-is-long-enough-to-pass"
    (tmp_path / "token").write_text(token)
    with start_daemon(tmp_path, "--token-file", tmp_path / "token") as daemon:
        streamer.Client(daemon.url, token=token).load(checkpoint, name="private")
        page.goto(daemon.url)
        for typed, answer in (("wrong", "refused that token"), (token, "Live")):
            assert "private" not in page.inner_text("body")
            page.fill("#token", typed)
            page.click("button")
            shows(page, "#connection", answer)
        page.reload()
        shows(page, ".name", "private")
        assert token not in page.url + page.content()
    shows(page, "#connection", "does not answer")
