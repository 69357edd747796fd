"""Logins, tokens, redirects and TLS, against real registries that share one store of blobs."""

import base64
import json
import logging
import os
from contextlib import closing

import pytest

import streamer
from streamer.errors import DeniedError, NotAllowedError, SourceError
from streamer.runtime.job import Job
from streamer.sources import locate
from streamer.sources.oci import registry as client
from streamer.sources.oci.credentials import find_login
from streamer.sources.oci.names import parse_reference
from streamer_app.loading.allow import AllowGuard
from tests.conftest import require_program
from tests.rigs import processes, registries
from tests.rigs.origin import start_origin
from tests.rigs.registries import BASIC, PASSWORD, REFRESH_TOKEN, USER, as_artifact, files_in
from tests.rigs.tensors import assert_identical


@pytest.fixture(scope="module")
def with_password(registry, tmp_path_factory):
    folder = tmp_path_factory.mktemp("htpasswd")
    with registries.start_registry(folder, registry.storage, registries.htpasswd(folder)) as server:
        yield server


@pytest.fixture(scope="module")
def token_servers(registry, tmp_path_factory):
    require_program("openssl")
    folder = tmp_path_factory.mktemp("tokens")
    with (
        registries.start_token_server(folder) as tokens,
        registries.start_registry(folder, registry.storage, tokens.auth) as server,
    ):
        yield server, tokens


@pytest.fixture
def tokens(token_servers):
    token_servers[1].answers.clear()
    return token_servers[1]


@pytest.fixture
def with_tokens(token_servers):
    return token_servers[0]


@pytest.fixture
def url(push, front, with_tokens, model, docker_config):
    """A private model behind the token flow and `front`, with a login."""
    url, front.behind = push(as_artifact(model)), with_tokens.host
    docker_config(auths={front.host: {"auth": BASIC}})
    return url


@pytest.fixture
def helper(tmp_path, monkeypatch):
    def install(script):
        (program := tmp_path / "docker-credential-test").write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return install


def children(url, *prefixes):
    with closing(Job(streamer.Config(retries=0), AllowGuard(prefixes))) as job:
        return [locate(job, url).child(it).open().name for it in locate(job, url).children()]


@pytest.mark.parametrize("kind", ["with_password", "with_tokens"])
def test_oras_logs_in_and_pushes(request, kind, repository, model, tensors, tmp_path, caplog):
    require_program("oras")
    server, config = request.getfixturevalue(kind), tmp_path / "docker/config.json"
    login = ["login", "--plain-http", "-u", USER, "-p", PASSWORD, server.host]
    with processes.running([processes.find_program("oras"), *login], tmp_path / "log") as process:
        assert process.wait(60) == 0
    flags = ["--registry-config", config, *files_in(model)]
    url = server.oras("push", f"{repository}:v1", *flags, cwd=model)
    with caplog.at_level(logging.DEBUG):
        assert_identical(
            streamer.load(url, verify=True, config=streamer.Config(retries=0)), tensors
        )
    assert not any(secret in caplog.text for secret in (PASSWORD, BASIC, "eyJ"))
    wrong = base64.b64encode(b"reader:wrong-secret").decode()
    config.write_text(json.dumps({"auths": {server.host: {"auth": wrong}}}))
    with pytest.raises(DeniedError, match=f"the login in {config}") as raised:
        streamer.load(url)
    assert "secret" not in str(raised.value) and wrong not in str(raised.value)
    config.unlink()
    with pytest.raises(DeniedError, match=f"docker login {server.host}"):
        streamer.load(url)


def test_a_public_repository_needs_no_login(
    registry, with_tokens, tokens, model, tensors, docker_config
):
    url = registry.push("public/llama", as_artifact(model)).replace(registry.host, with_tokens.host)
    assert_identical(streamer.load(url), tensors)
    assert len(tokens.answers) == 1
    docker_config(credsStore="absent")
    assert_identical(streamer.load(url), tensors)


def test_a_refused_login_is_tried_once(url, front, tokens, docker_config):
    docker_config(auths={front.host: {"username": USER, "password": "wrong"}})
    with pytest.raises(DeniedError):
        streamer.load(url)
    assert len(tokens.answers) == 1


def test_a_token_that_expires_is_renewed_once(url, front, tokens, tensors):
    with streamer.open(url, config=streamer.Config(retries=0, chunk_bytes=64 << 10)) as checkpoint:
        challenge = front.answers[0].headers["Www-Authenticate"]
        old = front.answers[-1].request.headers["Authorization"]
        front.meddle = lambda it: (
            it.request.headers["Authorization"] == old
            and it.refuse(401, WWW_Authenticate=challenge)
        )
        assert_identical(dict(checkpoint.stream(checkpoint.info.tensors)), tensors)
    assert len(tokens.answers) == 2


@pytest.mark.parametrize(
    "way", ["identitytoken", "password", "credHelpers", "credsStore", "refreshing helper", "podman"]
)
def test_each_way_to_keep_a_login(url, front, docker_config, helper, tmp_path, monkeypatch, way):
    user, secret = ("<token>", REFRESH_TOKEN) if way == "refreshing helper" else (USER, PASSWORD)
    answer = json.dumps({"Username": user, "Secret": secret})
    helper(f"""[ "$1 $(cat)" = "get {front.host}" ] && echo '{answer}'""")
    entry = {"username": USER, "password": PASSWORD, "auth": ""}
    if way == "identitytoken":
        docker_config(auths={front.host: {"auth": "MDAwOg==", "identitytoken": REFRESH_TOKEN}})
    elif way == "password":
        docker_config(auths={f"https://{front.host}/v1/": entry})
    elif way == "podman":
        docker_config()
        auths = {f"{front.host}/team": entry, front.host: entry | {"password": "other"}}
        (tmp_path / "auth.json").write_text(json.dumps({"auths": auths}))
        monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "auth.json"))
    elif way == "credHelpers":
        docker_config(credHelpers={front.host: "test"}, credsStore="absent")
    else:
        docker_config(auths={front.host: {}}, credsStore="test")
    assert len(children(url)) == 5


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo the keychain is locked; exit 1", "failed with 'the keychain is locked'"),
        ("echo credentials not found in native keychain; exit 1", "docker login"),
        ("echo nonsense", "no valid answer"),
        ("exec sleep 60", "no answer in 0.5 s"),
    ],
)
def test_a_helper_that_fails(url, docker_config, helper, script, words):
    helper(script)
    docker_config(credsStore="test")
    with pytest.raises(DeniedError, match=words):
        streamer.load(url, config=streamer.Config(timeout=0.5 if "sleep" in script else 30))


@pytest.mark.parametrize("text", ["{", "[]", '{"auths": 3}', '{"credsStore": "../x"}'])
def test_a_damaged_config_is_named(url, tmp_path, text):
    (tmp_path / "docker/config.json").write_text(text)
    with pytest.raises(DeniedError, match=r"config\.json is no valid"):
        streamer.load(url)


def test_docker_hubs_names(job, docker_config):
    docker_config(auths={"https://index.docker.io/v1/": {"auth": BASIC}})
    hub, other = (parse_reference(f"oci://{it}/llama")[0] for it in ("docker.io", "docker.io.test"))
    assert client.Registry(hub).url("") == "https://registry-1.docker.io/v2/library/llama/"
    assert (find_login(job, hub).basic, find_login(job, other)) == (BASIC, None)


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        (['Bearer realm="a",scope="b:pull,push"'], {"realm": "a", "scope": "b:pull,push"}),
        (
            ['Basic realm="x", BEARER Realm = a, service="", Other b=c'],
            {"realm": "a", "service": ""},
        ),
        (["Negotiate", 'Bearer realm="a b"'], {"realm": "a b"}),
        (['Basic realm="Bearer realm=a"'], None),
        (["Bearer realm=", '"'], {}),
    ],
)
def test_challenges(headers, expected):
    assert client.parse_challenge(headers, "bearer") == expected


@pytest.fixture
def cdn(front, registry):
    """The registry sends each blob's reader there."""
    with start_origin(registry.storage) as cdn:

        def redirect(answer):
            if "/blobs/" in answer.path and answer.status < 300:
                digest = answer.path.rpartition(":")[2]
                path = f"docker/registry/v2/blobs/sha256/{digest[:2]}/{digest}/data"
                answer.refuse(307, Location=f"{cdn.url}/{path}?Signature=1")

        front.meddle = redirect
        yield cdn


def test_a_redirect_drops_the_token(url, cdn, tensors):
    assert_identical(streamer.load(url, verify=True), tensors)
    assert cdn.answers and not any(it.request.headers["Authorization"] for it in cdn.answers)


def test_only_the_registry_may_ask_for_the_login(url, cdn):
    cdn.meddle = lambda it: it.refuse(401, WWW_Authenticate=f'Bearer realm="{cdn.url}/token"')
    with pytest.raises(DeniedError):
        streamer.load(url)
    assert not any(it.request.headers["Authorization"] or "token" in it.path for it in cdn.answers)


def test_allow_covers_the_realm_and_redirects(url, front, tokens, cdn):
    prefix = f"oci://{front.host}/team"
    with pytest.raises(NotAllowedError):
        children(url, f"{prefix}2", tokens.url, cdn.url)
    assert not front.answers
    with pytest.raises(NotAllowedError, match=f"{tokens.url}/token"):
        children(url, prefix, cdn.url)
    assert not tokens.answers
    with pytest.raises(NotAllowedError, match=cdn.url):
        children(url, prefix, tokens.url)
    assert not cdn.answers
    assert len(children(url, prefix, tokens.url, cdn.url)) == 5


def test_a_loopback_registry_skips_the_proxy(url, origin, monkeypatch):
    monkeypatch.setenv("http_proxy", origin.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert children(url) and not origin.answers


def test_any_other_registry_needs_tls_unless_it_is_named(url, front, tokens, monkeypatch):
    monkeypatch.setattr(client, "_is_loopback", lambda _: False)
    with pytest.raises(SourceError, match=f"set STREAMER_OCI_PLAIN_HTTP={front.host}"):
        children(url)
    monkeypatch.setenv("STREAMER_OCI_PLAIN_HTTP", front.host)
    with pytest.raises(SourceError, match=r"has its tokens at .* without TLS"):
        children(url)
    assert not tokens.answers
    monkeypatch.setenv("STREAMER_OCI_PLAIN_HTTP", f"{front.host},{tokens.url[7:]}")
    assert children(url)


def test_tls(registry, repository, model, tensors, tmp_path, monkeypatch, docker_config):
    require_program("openssl")
    processes.make_certificate(tmp_path)
    tls = {"certificate": str(tmp_path / "cert.pem"), "key": str(tmp_path / "key.pem")}
    auth = registries.htpasswd(tmp_path)
    with registries.start_registry(tmp_path, registry.storage, auth, tls) as server:
        url = registry.push(repository, as_artifact(model)).replace(registry.host, server.host)
        docker_config(auths={server.host: {"auth": BASIC}})
        with pytest.raises(SourceError, match="is not trusted"):
            streamer.load(url)
        monkeypatch.setenv("SSL_CERT_FILE", tls["certificate"])
        assert_identical(streamer.load(url), tensors)
