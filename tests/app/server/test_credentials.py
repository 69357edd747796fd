"""TLS, and the renewal of tokens and certificates under running daemons."""

import json
import os
import socket
import ssl
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

import streamer
from streamer.protocol import attach as wire
from streamer.protocol.daemon_api import DaemonApi
from streamer_app.cli import doctor
from streamer_app.server.rights import ALL_RIGHTS
from streamer_app.server.settings import read_settings
from streamer_app.server.tls import read_certificate, require_authorities
from streamer_app.server.tokens import Keyring
from tests.rigs.credentials import ask, asking, mount, new_token, tokens_json
from tests.rigs.daemons import events, write_lookalike
from tests.rigs.processes import start_daemon, wait_until
from tests.rigs.tensors import assert_identical

OWN, TEAM = new_token(), new_token()
ENTRY = {"label": "team", "token_file": "team", "scope": "attach", "names": ["m"]}


def certificate(authority):
    """It lists no address, as one that a Service's pods share does not."""
    issued = authority.issue_cert("localhost")
    return {
        "tls.crt": issued.cert_chain_pems[0].bytes(),
        "tls.key": issued.private_key_pem.bytes(),
        "ca.crt": authority.cert_pem.bytes(),
    }


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two daemons with one Secret. The second has the first for its peer."""
    folder = tmp_path_factory.mktemp("tls")
    secret = folder / "secret"
    files = {"own": OWN, "team": TEAM, "tokens.json": tokens_json(ENTRY)} | certificate(
        trustme.CA()
    )
    mount(secret, files)
    flags = "--token-file", secret / "own", "--tokens-file", secret / "tokens.json"
    flags += "--tls-cert", secret / "tls.crt", "--tls-key", secret / "tls.key"
    with ExitStack() as stack:

        def start(name, *more):
            daemon = start_daemon(folder, *flags, *more, "--socket", folder / name)
            daemon = stack.enter_context(daemon)
            daemon.url = daemon.url.replace("127.0.0.1", "localhost")
            daemon.unix = f"unix://{folder / name}"
            daemon.client = streamer.Client(daemon.url, secret / "own")
            return daemon

        first = start("1")
        second = start("2", "--peer", first.url, "--peer-ca", secret / "ca.crt")

        def renew(changes):
            files.update(changes)
            mount(secret, {name: data for name, data in files.items() if data is not None})

        yield SimpleNamespace(first=first, second=second, secret=secret, renew=renew, files=files)
    assert not any('"level": "error"' in it.log.read_text() for it in (first, second))


@pytest.fixture
def trusted(pair, monkeypatch):
    monkeypatch.setenv("STREAMER_CA_FILE", str(pair.secret / "ca.crt"))


def keyring_of(**flags):
    return Keyring(read_settings(**flags))


def accepts(daemon, token):
    return ask(daemon.unix, token, "GET", "/models")[0] == 200


def stale(pair, token):
    lines = ask(pair.first.unix, token, "GET", "/metrics")[1].decode().splitlines()
    return {it.split('"')[1] for it in lines if "credentials_stale{" in it and it.endswith("1.0")}


def assert_peers_share(pair, origin, seed):
    tensors = write_lookalike(origin.root / f"{seed}.safetensors", seed, blocks=3)
    for daemon in (pair.first, pair.second):
        status = daemon.client.load(f"{origin.url}/{seed}.safetensors", name="m")
    taken = events(pair.second, "taken_from_peers")[-1]
    assert (taken["id"], taken["complete"]) == (status.id, True)
    assert_identical(pair.second.client.attach("m"), tensors)
    return tensors


def test_clients_and_peers_talk_over_tls(pair, trusted, origin, monkeypatch):
    tensors, url = assert_peers_share(pair, origin, 1), pair.first.url
    monkeypatch.setenv("SSL_CERT_FILE", str(pair.secret / "ca.crt"))
    path = "/models/m/model.safetensors"
    assert_identical(streamer.load(url.replace("//", f"//:{TEAM}@") + path), tensors)
    assert ask(url, TEAM, "GET", path) == ask(pair.first.unix, TEAM, "GET", path)
    with asking(url, TEAM, "GET", path) as abandoned:
        abandoned.read(10)
    with streamer.Publisher("streamer://p", via=pair.first.client) as publisher:
        publisher.publish(tensors)
    assert_identical(pair.first.client.attach("p"), tensors)
    assert [it.status for it in doctor.daemon(url, None)] == ["ok", "ok"]
    assert [it.status for it in doctor.daemon(pair.first.unix, None)] == ["ok", "ok"]


def test_a_client_says_what_is_wrong_with_tls(pair, monkeypatch, daemon, tmp_path):
    def refusal(url, ca_file=""):
        monkeypatch.setenv("STREAMER_CA_FILE", str(ca_file))
        with pytest.raises(streamer.UnreachableError) as caught:
            streamer.Client(url, OWN).models()
        return str(caught.value)

    url, ca_file = pair.first.url, pair.secret / "ca.crt"
    assert "not trusted" in refusal(url) and "STREAMER_CA_FILE" in refusal(url)
    assert "mismatch" in refusal(url.replace("localhost", "127.0.0.1"), ca_file)
    assert "absent cannot be read" in refusal(url, tmp_path / "absent")
    assert "use https://" in refusal(url.replace("https", "http"))
    assert "use http://" in refusal(daemon.url.replace("http", "https"))
    assert "no daemon answers" in refusal(f"unix://{tmp_path}/absent")
    for url in ("unix://run/s", "unix:/run/s", "unix://"):
        with pytest.raises(streamer.OptionError, match="unix:///absolute/path"):
            streamer.Client(url)


def test_a_reply_over_tls_may_take_any_time(pair, trusted, origin, monkeypatch):
    """The client goes on asking whether the daemon lives, which opens the gate here."""
    write_lookalike(origin.root / "slow.safetensors", 2)
    origin.hold_tensors()
    pair.first.client.load(f"{origin.url}/slow.safetensors", name="slow", wait=False)
    monkeypatch.setattr(wire, "QUIET_SECONDS", 0.2)
    api = (client := streamer.Client(pair.first.url, pair.secret / "own"))._async._api
    call = api.call

    def noting(job, method, path, body=None):
        if path == "/healthz":
            origin.gate.set()
        return call(job, method, path, body)

    api.call = noting
    assert client.alias("later", "slow").state == "ready"


def test_a_certificate_and_its_ca_are_renewed_in_place(pair, trusted, origin):
    old_ca = ssl.create_default_context(cadata=pair.files["ca.crt"].decode())
    pair.renew(certificate(trustme.CA()))
    for daemon in (pair.first, pair.second):
        wait_until(lambda it=daemon: "tls" in str(events(it, "credentials_renewed")))
    assert_peers_share(pair, origin, 3)
    address = "127.0.0.1", int(pair.first.url.rpartition(":")[2])
    with socket.create_connection(address) as raw, pytest.raises(ssl.SSLCertVerificationError):
        old_ca.wrap_socket(raw, server_hostname="localhost")


def test_a_peer_that_the_ca_has_not_signed_is_dropped(pair, origin):
    tensors, good = write_lookalike(origin.root / "m.safetensors", 4), pair.files["ca.crt"]
    pair.renew({"ca.crt": trustme.CA().cert_pem.bytes()})
    for daemon in (pair.first, pair.second):
        client = streamer.Client(daemon.unix, pair.secret / "own")
        status = client.load(f"{origin.url}/m.safetensors")
    pair.renew({"ca.crt": good})
    assert "CERTIFICATE_VERIFY_FAILED" in events(pair.second, "peer_failed")[-1]["message"]
    assert status.id not in str(events(pair.second, "taken_from_peers"))
    assert_identical(client.attach(status.id), tensors)


def test_tokens_rotate_without_a_gap(pair, trusted, origin, monkeypatch):
    monkeypatch.setenv("STREAMER_TOKEN_FILE", str(pair.secret / "team"))
    team, daemons = streamer.Client(pair.first.unix), (pair.first, pair.second)
    old_own, old_team, own, scoped = pair.files["own"], pair.files["team"], new_token(), new_token()
    assert_peers_share(pair, origin, 5)
    next(watch := team.watch("m"))

    pair.renew({"own": f"{old_own}\n{own}\n", "team": f"{old_team}\r\n{scoped}\r\n"})
    wait_until(lambda: all(accepts(it, own) and accepts(it, scoped) for it in daemons))
    assert accepts(pair.first, old_own) and accepts(pair.first, old_team)
    pair.renew({"own": own, "team": scoped})
    wait_until(lambda: not any(accepts(it, old_own) or accepts(it, old_team) for it in daemons))
    tensors = assert_peers_share(pair, origin, 6)
    assert_identical(team.attach("m"), tensors)
    assert next(watch).id == team.status("m").id

    # Without its file, a token is revoked, and its streams end.
    pair.renew({"team": None})
    with pytest.raises(streamer.UnreachableError):
        next(watch)
    with pytest.raises(streamer.UnauthorizedError):
        team.attach("m")
    pair.renew({"team": scoped})
    wait_until(lambda: accepts(pair.first, scoped))


def test_broken_files_leave_the_last_good_ones_in_force(pair, trusted):
    good, own = dict(pair.files), pair.files["own"]
    other_key = certificate(trustme.CA())["tls.key"]
    pair.renew({"own": "", "tokens.json": '{"version": 1,', "tls.key": other_key})
    wait_until(lambda: stale(pair, own) == {"token", "tokens", "tls"})
    assert accepts(pair.first, own) and accepts(pair.first, good["team"])
    assert not any(accepts(pair.first, it) for it in (None, " ", new_token()))
    assert ask(pair.first.url, own, "GET", "/models")[0] == 200
    assert "another certificate's" in str(events(pair.first, "credentials_stale"))
    pair.renew(good)
    wait_until(lambda: not stale(pair, own))


@pytest.mark.parametrize(
    "text", [None, "", "\n", "short", OWN[:4], "a b", "\0" * 32, f"{OWN}\nx"], ids=range(8)
)
async def test_a_broken_token_file_opens_nothing(text, tmp_path):
    (path := tmp_path / "token").write_text(TEAM)
    keyring = keyring_of(token_file=path)
    path.unlink() if text is None else path.write_text(text)
    await keyring.files[0].renew()
    assert keyring.rights_of(TEAM) is ALL_RIGHTS
    assert not any(map(keyring.rights_of, (None, "", "x", OWN, text)))


async def test_a_token_may_come_from_a_pipe():
    def piped():
        reading, writing = os.pipe()
        os.write(writing, OWN.encode())
        os.close(writing)
        stack.callback(os.close, reading)
        return Path(f"/dev/fd/{reading}")

    with ExitStack() as stack:
        keyring = keyring_of(token_file=piped())
        await keyring.files[0].renew()
        assert keyring.rights_of(DaemonApi(None, piped()).token) is ALL_RIGHTS
        with pytest.raises(streamer.OptionError, match="must be a file"):
            keyring_of(tokens_file=piped())


def test_a_file_of_no_tokens_lets_nobody_in_and_a_token_in_both_files_gets_the_lesser(tmp_path):
    (tmp_path / "tokens.json").write_text(tokens_json())
    assert keyring_of(tokens_file=tmp_path / "tokens.json").rights_of(None) is None
    (tmp_path / "team").write_text(TEAM)
    (tmp_path / "tokens.json").write_text(tokens_json(ENTRY), "utf-8-sig")
    keyring = keyring_of(token_file=tmp_path / "team", tokens_file=tmp_path / "tokens.json")
    assert keyring.rights_of(TEAM).names == ("m",)


def entry(**changes):
    return tokens_json({"label": "a", "token": TEAM, "scope": "load", "names": ["m"]} | changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        (" " * (5 << 20), "is over 4 MiB"),
        ("[]", '"version": 1'),
        (entry().replace('"version": 1', '"version": 2'), '"version": 1'),
        (entry().replace('"scope"', '"names": ["*"], "scope"'), "a key twice"),
        (entry(scope="root"), "tokens.0.scope"),
        (entry(source=["/a"]), "tokens.0.source: Extra"),
        (entry(**{TEAM: 1}), "Extra"),
        (entry(names="m"), "tokens.0.names"),
        (entry(names=["a*/b"]), "only at its end"),
        (entry(label="a@b"), "tokens.0.label"),
        (entry(token=f"{TEAM} "), "tokens.0.token"),
        (entry(token="short"), "16 characters"),
        (entry(token=None), "either token or token_file"),
        (entry(token_file="team"), "either token or token_file"),
        (entry(token=None, token_file="absent"), "'a': the token file .* cannot be read"),
        (entry(sources=["models"]), "'a': the source 'models' must be an absolute path"),
        (entry(sources=["s3://b/*"]), "wildcard"),
        (entry(sources=["streamer://m"]), "unknown scheme"),
        (tokens_json(*json.loads(entry())["tokens"] * 2), "label of two entries"),
        (tokens_json(*json.loads(entry())["tokens"], ENTRY), "'team' has another's token"),
    ],
    ids=lambda it: it[:24].replace(TEAM[:4], ""),
)
def test_a_bad_tokens_file_stops_the_start_and_shows_no_token(text, message, tmp_path):
    (tmp_path / "team").write_text(TEAM)
    (tmp_path / "tokens.json").write_text(text)
    with pytest.raises(streamer.OptionError, match=message) as caught:
        keyring_of(tokens_file=tmp_path / "tokens.json")
    assert TEAM not in str(caught.value)


def test_bad_tls_settings_say_why(tmp_path):
    mount(tmp_path, certificate(trustme.CA()) | {"text": "x"})
    cert, key, text = (tmp_path / it for it in ("tls.crt", "tls.key", "text"))
    for call, message in (
        (partial(read_settings, tls_cert=cert), "go together"),
        (partial(read_settings, peer_ca=cert, peer=["http://localhost:1"]), "https://"),
        (partial(read_settings, tokens_file=text, peer=["http://localhost:1"]), "--token-file"),
        (partial(read_certificate, cert, tmp_path / "absent"), "absent cannot be read"),
        (partial(read_certificate, text, key), "PEM"),
        (partial(read_certificate, key, cert), "PEM"),
        (partial(require_authorities, text), "--peer-ca"),
    ):
        with pytest.raises(streamer.OptionError, match=message):
            call()
