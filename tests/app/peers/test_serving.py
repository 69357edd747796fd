import http.client
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import safetensors.torch
import torch

import streamer
from tests.distributed.pieces import views
from tests.rigs.processes import wait_until
from tests.rigs.tensors import assert_identical, cast, write_sparse

PATH = "/models/org/m/model.safetensors"


@pytest.fixture
def ask(daemon):
    """Every request of a test goes over one connection."""
    with closing(http.client.HTTPConnection(daemon.url.removeprefix("http://"))) as connection:

        def ask(method="GET", **headers):
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(method, PATH, headers=named)
            reply = connection.getresponse()
            return reply.status, reply.headers, reply.read()

        yield ask


def test_the_file_is_what_the_daemon_holds(daemon, client, ask, checkpoint, tensors):
    client.load(str(checkpoint), name="org/m", dtype="float16")
    expected = cast(tensors, torch.float16)
    assert_identical(safetensors.torch.load(ask()[2]), expected)
    assert_identical(streamer.load(daemon.url + PATH), expected)


def test_ties_and_strides_are_written_out(daemon, client, ask, tmp_path):
    base = torch.arange(1 << 20).view(1024, 1024)
    tensors = views() | {"large": base.T, "rows": base[5:9], "none": base[:0], "one": base[3, 4]}
    torch.save(tensors, tmp_path / "views.pt")
    client.load(str(tmp_path / "views.pt"), name="org/m")
    whole = ask()[2]
    assert_identical(safetensors.torch.load(whole), tensors)
    for start in range(1, len(whole), len(whole) // 23):
        assert ask(Range=f"bytes={start}-{start + 70_001}")[2] == whole[start : start + 70_002]


def test_ranges_and_conditions(client, ask, checkpoint):
    client.load(str(checkpoint), name="org/m")
    _, headers, whole = ask()
    size, etag = len(whole), headers["ETag"]
    for span, part in {"3-9": slice(3, 10), "70-": slice(70, None), "-5": slice(-5, None)}.items():
        assert ask(Range=f"bytes={span}", If_Match=etag)[::2] == (206, whole[part])
    status, headers, _ = ask(Range=f"bytes=9-{size + 9}")
    assert (status, headers["Content-Range"]) == (206, f"bytes 9-{size - 1}/{size}")
    for span in (f"{size}-", "-0"):
        status, headers, _ = ask(Range=f"bytes={span}")
        assert (status, headers["Content-Range"]) == (416, f"bytes */{size}")
    for span in ("9-3", "0-1,4-5", "x", "-"):
        assert ask(Range=f"bytes={span}")[::2] == (200, whole)
    status, headers, body = ask("HEAD")
    assert (status, headers["Content-Length"], body) == (200, str(size), b"")
    client.load(str(checkpoint), name="org/m", dtype="float16")
    assert ask(Range="bytes=3-9", If_Match=etag)[0] == 412
    assert ask(Range="bytes=3-9", If_Range=etag)[0] == 200


def test_what_cannot_be_served_is_refused(client, ask, origin, checkpoint, tmp_path):
    assert ask()[0] == 404
    origin.hold_tensors()
    client.load(f"{origin.url}/{checkpoint.name}", name="org/m", wait=False)
    assert ask()[0] == 409
    client.unload("org/m")
    torch.save({"wide": torch.zeros(2, dtype=torch.complex128)}, tmp_path / "wide.pt")
    client.load(str(tmp_path / "wide.pt"), name="org/m")
    status, _, body = ask()
    assert status == 422 and b"'wide'" in body


def test_stalled_readers_hold_up_nothing_but_the_memory(daemon, client, ask, tmp_path):
    size = 64 << 20
    client.load(str(write_sparse(tmp_path / "m.safetensors", [size])), name="org/m")

    def stall(_):
        reader = socket.create_connection(("127.0.0.1", int(daemon.url.rpartition(":")[2])))
        reader.sendall(f"GET {PATH} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        assert reader.recv(12) == b"HTTP/1.1 200"
        return reader

    def used():
        return daemon.call("GET", "/memory")[1]["host"]["used"]

    with ThreadPoolExecutor(4) as threads:
        readers = list(threads.map(stall, range(24)))  # More than there are sending threads.
    assert len(ask()[2]) > size
    client.unload("org/m")
    assert used() >= size
    for reader in readers:
        reader.close()
    wait_until(lambda: used() < size)
    assert "Traceback" not in daemon.log.read_text()
