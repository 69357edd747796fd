"""`--log-level`, and the metrics, which do not depend on it."""

import json
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

import streamer
from streamer_app.server.settings import read_settings
from tests.rigs.processes import answers, call, free_port, running, wait_until


def lines(daemon):
    return [json.loads(line) for line in daemon.log.read_text().splitlines()]


def test_debug_adds_the_librarys_own_loggers_and_no_secret(start, origin, checkpoint):
    daemon, client = start(env={"STREAMER_LOG_LEVEL": "DEBUG"})
    client.load(f"{origin.url}/{checkpoint.name}?X-Amz-Signature=SECRET")
    debug = [line for line in lines(daemon) if line["level"] == "debug"]
    assert {line["event"].partition(".")[0] for line in debug} == {"streamer"}
    assert {"resolved", "planned"} <= {line["message"].split()[0] for line in debug}
    assert all("time" in line for line in debug)
    assert "SECRET" not in daemon.log.read_text()


def test_the_default_level_is_info(daemon, client, checkpoint):
    client.load(checkpoint)
    assert "loaded" in {line["event"] for line in lines(daemon)}
    assert "debug" not in {line["level"] for line in lines(daemon)}


def test_metrics_count_what_the_level_hides(checkpoint, tmp_path):
    url, log = f"http://127.0.0.1:{(port := free_port())}", tmp_path / "log"
    flags = ["--port", port, "--socket", tmp_path / "s", "--log-level", "error"]
    with running([sys.executable, "-m", "streamer_app", "serve", *flags], log):
        wait_until(lambda: answers(url, "/healthz"))
        model = streamer.Client(url).load(checkpoint)
        with pytest.raises(streamer.NotFoundError) as missing:
            streamer.Client(url).load(tmp_path / "absent")
        families = text_string_to_metric_families(call(url, path="/metrics")[1].decode())
    values = {(it.name, *it.labels.values()): it.value for f in families for it in f.samples}
    assert values["streamer_loaded_bytes_total",] == model.bytes
    assert values["streamer_load_seconds_count",] == 1
    assert values["streamer_events_total", "loaded"] == 1
    assert values["streamer_load_failures_total", missing.value.code] == 1
    assert log.read_text() == ""


def test_an_unknown_level_names_the_flag():
    with pytest.raises(streamer.OptionError, match=r"--log-level .*'debug'"):
        read_settings(log_level="loud")
