"""The HTTP API, its statuses, and what bad input gets."""

import http.client
import json
import os

import pytest
from prometheus_client.parser import text_string_to_metric_families

import streamer
from tests.rigs.daemons import emptied, settled_footprint, used
from tests.rigs.processes import wait_until
from tests.rigs.tensors import raw_file, small_model, write, write_sharded, write_sparse

JSON = {"Content-Type": "application/json"}


def load(daemon, source, **fields):
    return daemon.call("POST", "/load", {"source": str(source), **fields})


def test_load_list_get_and_delete(daemon, checkpoint, tensors):
    status, model = load(daemon, checkpoint, name="org/small")
    assert status == 200
    expected = {
        "name": "org/small",
        "source": str(checkpoint),
        "state": "ready",
        "device": "cpu",
        "tier": "host",
        "bytes": sum(tensor.nbytes for tensor in tensors.values()),
        "tensors": len(tensors),
    }
    assert model.items() >= expected.items()
    assert model["stats"]["done"] and model["stats"]["bytes"] == model["bytes"]
    assert daemon.call("GET", "/models") == (200, [model])
    for name in ("org/small", "org%2Fsmall", model["id"]):
        assert daemon.call("GET", f"/models/{name}") == (200, model)
    assert daemon.call("DELETE", "/models/org/small")[0] == 200
    assert daemon.call("GET", "/models") == (200, [])
    for method, path in [("GET", "x"), ("DELETE", "x"), ("GET", "x/events")]:
        status, body = daemon.call(method, f"/models/{path}")
        assert (status, body["code"]) == (404, "model_not_found")


def test_an_id_follows_the_source_its_version_and_the_options(daemon, checkpoint, tensors):
    def identity(source=checkpoint, **fields):
        return load(daemon, source, **fields)[1]["id"]

    first = load(daemon, checkpoint)[1]
    assert first["name"] == first["id"] == identity(name="other", device="cpu", pin=True)
    assert identity(include=["*.bias", "mask"]) == identity(include=["mask", "*.bias"])
    others = [
        identity(dtype="float16"),
        identity(include=["mask"]),
        identity(exclude=["mask"]),
        identity(write(tensors, checkpoint.with_name("copy.safetensors"))),
    ]
    # Another fine-tune, in place, with the old size and time.
    before = checkpoint.stat()
    checkpoint.write_bytes(write(small_model(1), checkpoint.with_name("new")).read_bytes())
    os.utime(checkpoint, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len({first["id"], identity(), *others}) == 6


@pytest.mark.parametrize("etag", ['"same"', None])
def test_an_origin_with_poor_versions_cannot_pass_new_weights_for_old(
    daemon, origin, checkpoint, etag
):
    origin.meddle = lambda answer: answer.headers.update(ETag=etag)
    url = f"{origin.url}/{checkpoint.name}"
    first = load(daemon, url)[1]["id"]
    write(small_model(1), checkpoint)
    assert load(daemon, url)[1]["id"] != first


def test_bad_sources_get_their_status_and_leave_nothing(daemon, origin, checkpoint, tmp_path):
    def file(name, content):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    def meddle(answer):
        if answer.path == "/denied.safetensors":
            answer.refuse(403)
        elif answer.start:
            answer.refuse(400)

    origin.meddle = meddle
    entry = {"dtype": "U8", "shape": [8], "data_offsets": [0, 8]}
    index = write_sharded(small_model(), tmp_path / "sharded")
    (index.parent / "model-00002-of-00003.safetensors").unlink()
    cases = [
        (file("cut.safetensors", checkpoint.read_bytes()[:-9]), 422, "bad_format"),
        (file("both.safetensors", raw_file({"a": entry, "b": entry}, bytes(8))), 422, "bad_format"),
        (file("absurd.safetensors", (1 << 39).to_bytes(8, "little") + b"{}"), 422, "bad_format"),
        (index, 404, "source_not_found"),
        (tmp_path / "absent.safetensors", 404, "source_not_found"),
        (f"{origin.url}/absent.safetensors", 404, "source_not_found"),
        (f"{origin.url}/denied.safetensors", 403, "source_denied"),
        (f"{origin.url}/{checkpoint.name}", 502, "source_failed"),
        (write_sparse(tmp_path / "vast.safetensors", [1 << 42]), 507, "out_of_memory"),
    ]
    assert load(daemon, checkpoint)[0] == 200
    emptied(daemon)
    before = settled_footprint(daemon)
    for source, status, code in cases:
        answer = load(daemon, source, name="bad")
        assert (answer[0], answer[1]["code"]) == (status, code), answer
        assert os.path.basename(source) in answer[1]["message"]
    assert daemon.call("GET", "/models") == (200, [])
    wait_until(lambda: used(daemon) == 0 and settled_footprint(daemon) == before)
    assert load(daemon, checkpoint)[0] == 200


@pytest.mark.parametrize(
    "fields",
    [
        {"colour": "red"},
        {"source": ""},
        {"source": []},
        {"source": "nowhere://127.0.0.1/model"},
        {"name": "a\nb"},
        {"name": "a/../b"},
        {"name": "a/events"},
        {"device": "tpu"},
        {"device": "cuda:99"},
        {"dtype": "int3"},
        {"include": ["no such tensor"]},
        {"wait": "no"},
    ],
    ids=str,
)
def test_bad_fields_are_422(daemon, checkpoint, fields):
    status, body = daemon.call("POST", "/load", {"source": str(checkpoint)} | fields)
    assert (status, sorted(body)) == (422, ["code", "message"])


def test_bad_bodies(daemon):
    for body in (b"", b"{", b"\xff\xfe\xfd", b"[" * 100_000, b'{"source": "\\ud800"}'):
        status, reply = daemon.call("POST", "/load", body, JSON)
        assert 400 <= status < 500 and sorted(reply) == ["code", "message"]
    large = json.dumps({"source": "x" * (1 << 20)}).encode()
    for body in (large, iter([large[:99], large[99:]])):  # The second has no Content-Length.
        assert daemon.call("POST", "/load", body, JSON)[0] == 413


def test_a_web_page_cannot_drive_it(daemon, checkpoint):
    body = json.dumps({"source": str(checkpoint)})
    for host in ("rebound.test", "127.0.0.1.rebound.test:80", "localhost.test", ""):
        assert daemon.call("POST", "/load", body, JSON | {"Host": host})[0] == 403
        assert daemon.call("GET", "/models", headers={"Host": host})[0] == 403
        for probe in ("/healthz", "/readyz"):
            assert daemon.call("GET", probe, headers={"Host": host})[0] == 200
    for kind in ("text/plain", "application/x-www-form-urlencoded", "text/plain; application/json"):
        assert daemon.call("POST", "/load", body, {"Content-Type": kind})[0] == 415
    assert daemon.call("POST", "/load", body)[0] == 415
    assert daemon.call("OPTIONS", "/load", headers={"Origin": "http://page.test"})[0] == 405
    for host in ("localhost:1", "[::1]:8470", "127.0.0.1"):
        assert daemon.call("GET", "/models", headers={"Host": host}) == (200, [])


def test_events_follow_a_load_to_its_end(daemon, origin, checkpoint):
    origin.hold_tensors()
    status, model = load(daemon, f"{origin.url}/{checkpoint.name}", name="a/b", wait=False)
    assert (status, model["state"]) == (202, "loading")
    connection = http.client.HTTPConnection(daemon.url.removeprefix("http://"))
    connection.request("GET", "/models/a/b/events")
    with connection.getresponse() as reply:
        assert reply.headers["Content-Type"].startswith("text/event-stream")
        events = (json.loads(line[5:]) for line in reply if line.startswith(b"data:"))
        assert [next(events)["state"] for _ in range(2)] == ["loading"] * 2
        origin.gate.set()
        *_, last = events
    connection.close()
    assert (last["state"], last["stats"]["bytes"]) == ("ready", model["bytes"])


def test_a_failure_stays_listed_for_one_who_did_not_wait(daemon, client, origin, checkpoint):
    origin.meddle = lambda answer: answer.start and answer.refuse(403)
    url = f"{origin.url}/{checkpoint.name}"
    client.load(url, name="m", wait=False)
    assert wait_until(lambda: client.status("m").error).code == "source_denied"
    assert client.status("m").state == "failed"
    with pytest.raises(streamer.SourceError, match="403"):
        client.attach("m")
    origin.meddle = lambda answer: None
    client.load(url, name="m")
    assert [model.state for model in client.models()] == ["ready"]


def test_secrets_are_in_no_reply_metric_or_log(daemon, origin, checkpoint):
    url = origin.url.replace("//", "//user:SECRET@") + "/{}?X-Amz-Signature=SECRET&other=SECRET"
    replies = [
        load(daemon, url.format(checkpoint.name).replace("user:SECRET@", "")),
        load(daemon, url.format(checkpoint.name), key="SECRET"),
        load(daemon, url.format("absent")),
        load(daemon, url.format("x"), key=["SECRET"]),
        load(daemon, url.format("x"), key_base64="SECRET!"),
        load(daemon, "http://127.0.0.1:port/x?SECRET"),
        daemon.call("POST", "/load", {"source": [url, 5], "key": "SECRET"}),
    ]
    assert replies[0][0] == 200
    origin.meddle = lambda answer: answer.start and answer.refuse(403)
    replies.append(load(daemon, url.format(checkpoint.name), dtype="float16", wait=False))
    replies += [daemon.call("GET", path) for path in ("/models", "/metrics", "/readyz")]
    assert "SECRET" not in repr(replies) + daemon.log.read_text()


def test_metrics_and_the_log_keep_names_as_text(daemon, checkpoint, tmp_path):
    def samples():
        families = text_string_to_metric_families(daemon.call("GET", "/metrics")[1].decode())
        return {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}

    before, name, forged = samples(), 'a"} 1 \\n<b>é', '/absent\n{"event": "forged"}'
    model = load(daemon, checkpoint, name=name)[1]
    load(daemon, forged)
    after = samples()
    assert after["streamer_model_bytes", *sorted([name, model["id"], "host"])] == model["bytes"]
    assert after["streamer_memory_used_bytes", "host"] >= model["bytes"]
    for key, growth in [
        (("streamer_loaded_bytes_total",), model["bytes"]),
        (("streamer_load_seconds_count",), 1),
        (("streamer_load_failures_total", "source_not_found"), 1),
    ]:
        assert after[key] - before.get(key, 0) == growth
    lines = [json.loads(line) for line in daemon.log.read_text().splitlines()]
    assert [line["event"] for line in lines[-3:]] == ["loading", "loaded", "failed"]
    assert (lines[-3]["name"], lines[-1]["source"]) == (name, forged)
