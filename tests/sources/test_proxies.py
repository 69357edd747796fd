import pytest

import streamer
from streamer import Config
from streamer.errors import DeniedError, SourceError
from streamer.runtime.guard import Guard
from streamer.runtime.job import Job
from streamer.sources import locate
from streamer.sources.http.transport import proxy_for
from streamer.urls import origin_of
from tests.rigs.origin import start_origin
from tests.rigs.tensors import assert_identical, write
from tests.sources.stores import ProxyHandler


@pytest.fixture
def proxy(tmp_path, monkeypatch):
    with start_origin(tmp_path, ProxyHandler) as server:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, server.url.replace("//", "//user:pr%40xy-secret@"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        yield server


@pytest.mark.parametrize("secure", [False, True])
def test_a_load_goes_through_the_proxy(proxy, nginx, checkpoint, tensors, monkeypatch, secure):
    monkeypatch.setenv("SSL_CERT_FILE", str(nginx.certificate))
    url = f"{nginx.tls_url if secure else nginx.url}/{checkpoint.relative_to(nginx.root)}"
    assert_identical(streamer.load(url, config=Config(chunk_bytes=256 << 10)), tensors)
    assert {a.request.command for a in proxy.answers} == {"CONNECT" if secure else "GET"}

    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, proxy.url.replace("//", "//user:wrong-secret@"))
    with pytest.raises(DeniedError, match=r"proxy.*407") as raised:
        streamer.load(url)
    assert "secret" not in str(raised.value)

    monkeypatch.setenv("no_proxy", "127.0.0.0/8")
    assert_identical(streamer.load(url), tensors)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_so_do_the_stores(proxy, buckets, tensors, tmp_path, monkeypatch, scheme):
    write(tensors, tmp_path / "bucket" / "model.safetensors")
    assert_identical(streamer.load(f"{scheme}://bucket/model.safetensors"), tensors)
    assert len(proxy.answers) >= len(buckets.answers) > 0
    assert not any(answer.request.headers["Proxy-Authorization"] for answer in buckets.answers)


def test_a_proxy_does_not_hide_the_server_from_the_guard(proxy, origin):
    class Refusing(Guard):
        def check_address(self, address, host):
            raise DeniedError(host)

    job = Job(Config(), Refusing())
    with pytest.raises(DeniedError, match="localhost"):
        locate(job, origin.url.replace("127.0.0.1", "localhost")).open()
    job.close()
    assert not proxy.answers


@pytest.mark.parametrize(
    "url, rules, direct",
    [
        ("https://a.b.test", "x, .b.test", True),
        ("https://b.test", "*.B.test", True),
        ("https://ab.test", "b.test", False),
        ("https://b.test:8443", "b.test:8443", True),
        ("https://b.test", "b.test:8443,", False),
        ("https://b.test", "10.0.0.0/8", False),
        ("https://10.1.2.3", "10.0.0.0/8", True),
        ("https://[::1]:9", "[::1]", True),
        ("https://b.test", "*", True),
    ],
)
def test_no_proxy(url, rules, direct):
    assert (proxy_for(origin_of(url), {"all": "proxy.test:3128", "no": rules}) is None) == direct


def test_a_proxy_of_another_kind_is_refused_rather_than_bypassed():
    with pytest.raises(SourceError, match="https_proxy cannot be used"):
        proxy_for(origin_of("https://b.test"), {"https": "socks5://proxy.test"})
