"""The token, `--allow`, `--preload` and the settings."""

import base64
import secrets
import socket
import subprocess
import sys

import pytest

import streamer
from streamer_app.server.settings import read_settings
from tests.rigs.processes import ROOT, start_daemon, wait_until
from tests.rigs.tensors import assert_identical, small_model, write

TOKEN = secrets.token_hex()
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "token").write_text(f"{TOKEN}\n")
    write(small_model(), folder / "models/m.safetensors")
    return folder


@pytest.fixture(scope="module")
def guarded(folder):
    environment = {
        "STREAMER_TOKEN_FILE": str(folder / "token"),
        "STREAMER_ALLOW": str(folder / "models"),
        "STREAMER_PRELOAD": f"m={folder}/models/m.safetensors,late={folder}/models/late",
    }
    with start_daemon(folder, env=environment) as running:
        yield running


def test_it_is_ready_once_every_preload_is(guarded, folder):
    client = streamer.Client(guarded.url, TOKEN)
    wait_until(lambda: [model.state for model in client.models()] == ["ready"])
    assert client.status("m").pinned
    status, body = guarded.call("GET", "/readyz")
    assert status == 503 and str(folder) not in body["message"]
    write(small_model(1), folder / "models/draft").rename(folder / "models/late")
    wait_until(lambda: guarded.call("GET", "/readyz")[0] == 200)
    assert_identical(client.attach("late"), small_model(1))


def test_the_token_guards_every_route_but_the_probes(guarded):
    paths = guarded.call("GET", "/openapi.json", headers=BEARER)[1]["paths"]
    routes = {(method.upper(), path) for path in paths for method in paths[path]}
    routes |= {("GET", "/docs"), ("GET", "/openapi.json"), ("GET", "/healthz/../models")}
    assert len(routes) >= 13
    for method, path in routes - {("GET", "/healthz"), ("GET", "/readyz")}:
        for offered in ("", "Bearer", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", "Bearer é"):
            status, body = guarded.call(
                method, path.format(name="m"), {}, {"Authorization": offered}
            )
            assert (status, body["code"]) == (401, "unauthorized")
    assert guarded.call("GET", "/healthz")[0] == 200
    status, page = guarded.call("GET", "/", headers={"Accept": "text/html"})
    assert (status, page) == (401, guarded.call("GET", "/", headers=BEARER)[1])
    # With a token, the daemon may go by any name.
    assert guarded.call("GET", "/models", headers=BEARER | {"Host": "streamer.test"})[0] == 200


def test_a_download_takes_the_token_as_its_urls_password(guarded, folder):
    streamer.Client(guarded.url, TOKEN).load(folder / "models/m.safetensors", name="m")
    url = guarded.url.replace("//", "//:{}@") + "/models/m/model.safetensors"
    assert_identical(streamer.load(url.format(TOKEN)), small_model())
    with pytest.raises(streamer.SourceError, match="denied"):
        streamer.load(url.format("wrong"))
    basic = {"Authorization": "Basic " + base64.b64encode(f":{TOKEN}".encode()).decode()}
    assert guarded.call("DELETE", "/models/m/model.safetensors", headers=basic)[0] == 401
    assert guarded.call("GET", "/models", headers=basic)[0] == 401


def test_the_token_guards_the_socket(guarded, folder, monkeypatch):
    streamer.Client(guarded.url, TOKEN).load(folder / "models/m.safetensors", name="m")
    for token in (None, "wrong"):
        with pytest.raises(streamer.DaemonError, match="needs the token"):
            streamer.Client(guarded.url, token).attach("m")
    monkeypatch.setenv("STREAMER_URL", guarded.url)
    monkeypatch.setenv("STREAMER_TOKEN_FILE", str(folder / "token"))
    assert_identical(streamer.Client().attach("m"), small_model())
    assert TOKEN not in guarded.log.read_text()


def test_a_source_that_is_not_allowed_is_403(guarded, folder, checkpoint, origin):
    (folder / "models/link").symlink_to(checkpoint)
    for source in (checkpoint, folder / "models/link", f"{origin.url}/{checkpoint.name}"):
        status, body = guarded.call("POST", "/load", {"source": str(source)}, BEARER)
        assert (status, body["code"]) == (403, "source_not_allowed")
    assert origin.answers == []


def test_a_malformed_token_is_not_shown():
    with pytest.raises(streamer.StreamerError, match="one word") as caught:
        streamer.Client(token="SECRET\nX: y")
    assert "SECRET" not in str(caught.value)


def test_binding_beyond_loopback_needs_a_token(folder):
    for host in ("0.0.0.0", "::", "streamer.test"):
        with pytest.raises(streamer.StreamerError, match="needs a token"):
            read_settings(host=host)
        assert read_settings(host=host, token_file=folder / "token").tokens == [TOKEN]
    assert read_settings().host == "127.0.0.1"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"host_memory": "lots"}, "--host-memory .* not a size"),
        ({"port": 70000}, "--port"),
        ({"token_file": "/dev/null"}, "one word"),
        ({"token_file": "/absent"}, "cannot be read"),
        ({"preload": '// Ours.\n["/a b"]'}, "--preload .* not valid JSON"),
        ({"cache_size": "1G"}, "--cache-dir"),
        ({"preload": ["a//b=http://127.0.0.1/m?SECRET"]}, "--preload .* between slashes$"),
    ],
)
def test_bad_settings_name_their_flag(flags, message):
    with pytest.raises(streamer.StreamerError, match=message):
        read_settings(**flags)


@pytest.mark.parametrize("text", ["#production-token-2026\nTOKEN\n", "TOKEN\n# The new one\n"])
def test_a_comment_in_a_token_file_is_no_token(text, tmp_path):
    (file := tmp_path / "token").write_text(text.replace("TOKEN", TOKEN))
    with pytest.raises(streamer.OptionError, match="remove comments"):
        read_settings(token_file=file)
    file.write_text(f"#{TOKEN}\n")
    assert read_settings(token_file=file).tokens == [f"#{TOKEN}"]


_BOTH_FAMILIES = """
import fcntl, pathlib, socket, struct, sys
from tests.rigs.processes import call, start_daemon
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 1))  # Bring loopback up.
folder = pathlib.Path(sys.argv[1])
flags = "--host", "::", "--token-file", folder / "token", "--socket", folder / "both.sock"
with start_daemon(folder, *flags) as daemon:
    for host in ("127.0.0.1", "[::1]"):
        print(call(daemon.url.replace("127.0.0.1", host), path="/healthz")[0])
"""


def test_the_ipv6_wildcard_takes_ipv4_too(folder):
    inside = ["unshare", "--map-root-user", "--net"]  # So that it listens only on loopback.
    if subprocess.run([*inside, "true"]).returncode or not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6, and the right to make a network namespace")
    command = [*inside, sys.executable, "-c", _BOTH_FAMILIES, folder]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.split() == ["200", "200"], done.stderr


@pytest.mark.parametrize("form", ["\ufeff{}", "\ufeff{}\r\n", "\r\n  {} \r\n"], ids=ascii)
def test_a_token_or_a_list_may_come_from_any_editor(form, tmp_path, monkeypatch):
    (tmp_path / "token").write_bytes(form.format(TOKEN).encode())
    monkeypatch.setenv("STREAMER_ALLOW", form.format('["/a", "s3://b"]'))
    monkeypatch.setenv("STREAMER_PRELOAD", form.format("/a/m\r\nn=s3://b/n"))
    settings = read_settings(token_file=tmp_path / "token")
    assert (settings.tokens, settings.allow) == ([TOKEN], ["/a", "s3://b"])
    assert [(it.name, it.source) for it in settings.preload] == [(None, "/a/m"), ("n", "s3://b/n")]


def test_variables(monkeypatch):
    monkeypatch.setenv("STREAMER_PORT", "tcp://127.0.0.2:80")
    monkeypatch.setenv("STREAMER_HOST_MEMORY", "8Gi")
    monkeypatch.setenv("STREAMER_GPU_MEMORY", "1G")
    monkeypatch.setenv("STREAMER_ALLOW", '["/a b", "s3://c,d"]')
    settings = read_settings(gpu_memory="512MiB")
    assert (settings.port, settings.host_memory, settings.gpu_memory) == (8470, 8 << 30, 512 << 20)
    assert settings.allow == ["/a b", "s3://c,d"]


@pytest.mark.parametrize(
    ("text", "name", "source"),
    [
        ("org/m=s3://b/run=3", "org/m", "s3://b/run=3"),
        ("https://h.test/m?sig=a=", None, "https://h.test/m?sig=a="),
        ("/data/run=3", None, "/data/run=3"),
    ],
)
def test_a_preload_may_have_a_name(text, name, source):
    (request,) = read_settings(preload=[text]).preload
    assert (request.name, request.source) == (name, source)
