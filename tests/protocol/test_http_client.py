"""The connection that the daemon's clients and its peers share."""

import socket
import ssl
import threading
from contextlib import closing

import pytest

from streamer import Config
from streamer.protocol.http_client import NETWORK_ERRORS, DirectConnection
from streamer.runtime.job import Job


def connect(url, job=None, timeout=5, **options):
    return DirectConnection(job, url, connect_timeout=5, timeout=timeout, **options)


def get(connection, path):
    connection.request("GET", connection.prefix + path)
    return connection.getresponse().read()


@pytest.fixture
def silent():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


def test_it_goes_to_the_given_address_and_past_any_proxy(origin, tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.delenv("no_proxy")
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "b").write_bytes(b"body")
    url = origin.url.replace("127.0.0.1", "peer.invalid")
    with connect(f"{url}/a/", address="127.0.0.1") as connection:
        assert [get(connection, "/b"), get(connection, "/b")] == [b"body"] * 2
    assert connection.sock is None


def test_tls_checks_the_name_and_not_the_address(nginx, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(nginx.certificate))
    (tmp_path / "f").write_bytes(b"body")
    with connect(f"{nginx.tls_url}/{tmp_path.name}") as connection:
        assert get(connection, "/f") == b"body"
    other = f"https://peer.invalid:{connection.port}"
    with connect(other, address="127.0.0.1") as connection, pytest.raises(ssl.CertificateError):
        get(connection, "/")


def test_silence_times_out(silent):
    with connect(silent, timeout=0.05) as connection, pytest.raises(TimeoutError):
        get(connection, "/")


def test_cancelling_the_job_ends_a_wait(silent):
    with closing(Job(Config())) as job, connect(silent, job, timeout=None) as connection:
        connection.request("GET", "/")
        threading.Timer(0.05, job.stop).start()
        with pytest.raises(NETWORK_ERRORS):
            connection.getresponse()
