"""Reading through OpenSSL's own loop, and through `ssl` alone where that cannot be reached."""

import _ssl
import os
import socket
import ssl

import pytest
import torch

import streamer
from streamer import Config
from streamer.errors import DeadlineError
from streamer.sources.http import openssl
from streamer.units import MiB
from tests.conftest import require_program
from tests.rigs.origin import Handler, start_origin
from tests.rigs.processes import make_certificate
from tests.rigs.tensors import assert_identical, random_tensor, small_model, write

WEIGHTS = small_model() | {"wide": random_tensor((3 * MiB + 1,), torch.uint8)}
RANGES = Config(chunk_bytes=MiB, readers=2)


class Garbling(Handler):
    """Where an answer is cut and `then` is `garble`, sends a record that fails its check."""

    def _after_cut(self, answer):
        if answer.then == "garble":
            os.write(self.connection.fileno(), b"\x17\x03\x03\x00\x40" + bytes(64))
            self.wfile.write(bytes(len(answer.body) - answer.cut))
        super()._after_cut(answer)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    require_program("openssl")
    make_certificate(folder := tmp_path_factory.mktemp("keys"))
    return folder


@pytest.fixture(params=["bulk, TLSv1_3", "bulk, TLSv1_2", "ssl alone, TLSv1_3"])
def origin(request, keys, tmp_path, monkeypatch):
    reader, version = request.param.split(", ")
    if reader != "bulk":
        monkeypatch.setattr(openssl, "_library", lambda: None)
    monkeypatch.setenv("SSL_CERT_FILE", str(keys / "cert.pem"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(keys / "cert.pem", keys / "key.pem")
    context.maximum_version = ssl.TLSVersion[version]
    write(WEIGHTS, tmp_path / "m")
    with start_origin(tmp_path, Garbling, context) as server:
        yield server


def load(origin, config=RANGES):
    seen = []
    assert_identical(streamer.load(f"{origin.url}/m", config=config, progress=seen.append), WEIGHTS)
    return seen[-1]


@pytest.mark.skipif(not hasattr(_ssl, "__file__"), reason="OpenSSL is linked into this Python")
def test_openssl_is_reached():
    context = ssl.create_default_context()
    near, far = socket.socketpair()
    with far, context.wrap_socket(near, server_hostname="x", do_handshake_on_connect=False) as tls:
        decryptor = openssl.decryptor_for(tls)
        assert type(decryptor) is not openssl.Decryptor
        decryptor.close()
        assert decryptor.read(memoryview(bytearray(1))) == (0, 0)


def test_connections_are_kept(origin):
    load(origin, Config(chunk_bytes=128 << 10, readers=1))
    ports = {answer.request.client_address for answer in origin.answers}
    assert len(origin.answers) > 20 and len(ports) <= 3  # A busy machine may cause a reissue.


@pytest.mark.parametrize("then", ["close", "reset", "stall", "garble"])
def test_a_broken_body_is_resumed(origin, then):
    cuts = iter([300_001, 5])

    def meddle(answer):
        if answer.start > MiB and len(answer.body) > 300_001:
            answer.cut, answer.then = next(cuts, None), then

    origin.meddle = meddle
    assert load(origin).retries >= 2


def test_a_body_that_ends_with_its_connection(origin, tmp_path):
    def meddle(answer):
        answer.status, answer.body = 200, (tmp_path / "m").read_bytes()
        answer.headers = {"Content-Length": None, "Connection": "close"}

    origin.meddle = meddle
    load(origin)


def test_a_connection_closed_while_idle_costs_no_attempt(origin):
    origin.meddle = lambda answer: setattr(answer, "cut", len(answer.body))
    load(origin, Config(chunk_bytes=MiB, readers=1, retries=0))


def test_a_trickle_counts_as_progress_and_the_deadline_holds(origin):
    origin.meddle = lambda answer: answer.start and setattr(answer, "rate", 20_000)
    with pytest.raises(DeadlineError):
        config = Config(readers=1, timeout=1, retries=0, deadline=1.5)
        streamer.load(f"{origin.url}/m", config=config)
