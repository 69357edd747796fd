"""Two teams on one daemon, each with a token of every scope."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import streamer
from streamer_app.schema import LoadRequest, Reach
from streamer_app.server.rights import Level, Rights
from streamer_app.server.routes import _as_allowed, make_app
from streamer_app.server.rules import RULES, apply_rule
from streamer_app.server.services import build_services
from streamer_app.server.settings import read_settings
from streamer_app.server.tokens import Keyring
from streamer_app.server.view import View
from tests.rigs.credentials import ask, asking, attaching, mount, new_token, tokens_json
from tests.rigs.daemons import config_of, files_of, write_model
from tests.rigs.origin import start_origin
from tests.rigs.policies import Policy, assert_holds, policy_at
from tests.rigs.processes import ROOT, start_daemon, wait_until
from tests.rigs.tensors import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:.*has no version yet")

SCOPES = ("attach", "load", "admin")
TOKENS = {f"{team}-{scope}": new_token() for team in ("red", "blue") for scope in SCOPES}
TOKENS |= {"own": new_token(), "all": new_token()}
NO_ID = "0" * 24

# Each route, with the least that it needs. This is the contract, so it does not come from `RULES`.
NEEDS = {
    "anyone": "GET /healthz, GET /readyz",
    "attach": "GET /, GET /docs, GET /docs/oauth2-redirect, GET /openapi.json, GET /activity, "
    "GET /memory, GET /metrics, GET /models, GET /models/{name}, GET /models/{name}/events, "
    "GET /models/{name}/model.safetensors, GET /files/{name}, GET /history/{name}, "
    "GET /watch/{name}",
    "load": "POST /load, DELETE /models/{name}",
    "admin": "POST /alias, POST /rollback, POST /publish/{name}, PUT /publish/{name}",
    "own": "GET /peers/v1/{model_id}, GET /peers/v2/{model_id}",
}
NEED_OF = {tuple(it.split()): need for need, routes in NEEDS.items() for it in routes.split(", ")}
# What these answer a token that gets past the rule, but is no publisher and no peer.
PAST_THE_RULE = {("PUT", "/publish/{name}"): 409, ("GET", "/peers/v2/{model_id}"): 422}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    seeds = enumerate(("red/one", "red/two", "blue/one", "blue/two", "shared/one", "shared/two"))
    tensors = {path: write_model(folder / path, seed) for seed, path in seeds}
    with start_origin(folder) as origin:
        entries = [
            {"label": f"{team}-{scope}", "scope": scope, "names": [f"{team}/*"]}
            | {"sources": [f"{at}/{it}" for at in (folder, origin.url) for it in (team, "shared")]}
            for team in ("red", "blue")
            for scope in SCOPES
        ]
        entries.append({"label": "all", "scope": "attach", "names": ["*"]})
        entries = [it | {"token_file": it["label"]} for it in entries]
        mount(folder / "secret", TOKENS | {"tokens.json": tokens_json(*entries)})
        flags = (
            "--token-file",
            folder / "secret/own",
            "--tokens-file",
            folder / "secret/tokens.json",
        )
        flags += "--socket", folder / "s", "--host-memory", "12MiB", "--state-dir", folder / "state"
        with start_daemon(folder, *flags) as daemon:
            url = f"unix://{folder}/s"
            clients = {label: streamer.Client(url, token) for label, token in TOKENS.items()}
            yield SimpleNamespace(
                folder=folder,
                socket=folder / "s",
                url=url,
                daemon=daemon,
                origin=origin,
                tensors=tensors,
                clients=clients,
                ask=lambda label, *request: ask(url, TOKENS[label], *request),
            )
    log = daemon.log.read_text()
    assert '"level": "error"' not in log and not any(it in log for it in TOKENS.values())


@pytest.fixture(autouse=True)
def emptied(node):
    yield
    own = node.clients["own"]
    for name in {it.name for it in own.models()}:
        node.ask("own", "DELETE", f"/models/{name}?force=true")
    assert own.models() == []


@pytest.fixture
async def app():
    services = await build_services(settings := read_settings(), Keyring(settings))
    app = make_app(services, "").args[0]
    app.state.registry = services.registry
    return app


def routes_of(app):
    return sorted({(method, it.path_format) for it in app.routes for method in it.methods})


def request_for(node, method, path, name, model_id):
    bodies = {
        "/load": {"source": f"{node.folder}/red/one", "name": name},
        "/alias": {"name": f"{name}2", "target": name},
        "/rollback": {"name": name},
    }
    query = "?writer=w" if path.startswith("/publish") else ""
    body = bodies.get(path, {}) if method in ("POST", "PUT") else None
    return method, path.format(name=name, model_id=model_id) + query, body


def with_history(node, team):
    own = node.clients["own"]
    return [own.load(node.folder / team / it, name=f"{team}/m") for it in ("one", "two")][-1]


def test_every_route_has_a_rule(app):
    routes = {it for it in routes_of(app) if it[0] != "HEAD"}
    assert routes == NEED_OF.keys()
    assert RULES.keys() == {it for it in routes if NEED_OF[it] != "anyone"}


def test_a_route_without_a_rule_is_closed(app):
    app.get("/new")(lambda: None)
    view = View(app.state.registry, Rights(Level.ADMIN, ("*",), Reach("a", ())))
    with pytest.raises(streamer.ForbiddenError, match="the daemon's own token"):
        apply_rule(app.routes, {"type": "http", "method": "GET", "path": "/new"}, view)


@pytest.mark.parametrize("over", ["tcp", "socket"])
def test_every_route_with_every_scope(node, app, over):
    url, ranks = node.url if over == "socket" else node.daemon.url, list(NEEDS)
    tokens = {"anyone": new_token(), "own": TOKENS["own"]}
    tokens |= {scope: TOKENS[f"red-{scope}"] for scope in SCOPES}
    model = with_history(node, "red")
    for method, path in routes_of(app):
        need = NEED_OF["GET" if method == "HEAD" else method, path]
        for number, scope in enumerate(ranks):
            name = f"red/{over}-{scope}" if path.startswith("/publish") else "red/m"
            request = request_for(node, method, path, name, model.id)
            status, _ = ask(url, tokens[scope], *request)
            allowed = PAST_THE_RULE.get((method, path), 200)
            refused = 401 if scope == "anyone" else 403
            assert status == (allowed if number >= ranks.index(need) else refused), (scope, request)
            if status == 200 and (method == "DELETE" or path in ("/load", "/rollback")):
                with_history(node, "red")


@pytest.mark.parametrize("scope", SCOPES)
def test_every_route_answers_alike_for_anothers_name_and_for_none(node, app, scope):
    model = with_history(node, "blue")
    before = node.clients["own"].models(), node.clients["own"].history("blue/m")
    for method, path in routes_of(app):
        for held, absent in (("blue/m", "blue/x"), (model.id, NO_ID)):
            requests = [request_for(node, method, path, it, it) for it in (held, absent)]
            if path == "/alias":
                requests = [(*it[:2], it[2] | {"name": "red/stolen"}) for it in requests]
            if requests[0] != requests[1]:
                one, other = (node.ask(f"red-{scope}", *it) for it in requests)
                assert one[0] in (403, 404), requests
                assert repr(one).replace(held, absent) == repr(other)
    assert (node.clients["own"].models(), node.clients["own"].history("blue/m")) == before


@pytest.mark.parametrize("early", [False, True])
def test_the_socket_with_every_scope(node, early):
    red, blue = with_history(node, "red"), with_history(node, "blue")

    def answer(token, name):
        with attaching(node.socket, token, name, early=early) as frame:
            return frame

    for token in (None, "", new_token(), 7, ["x"], "é"):
        assert answer(token, "red/m")["code"] == "unauthorized"
    for token in (TOKENS[f"red-{scope}"] for scope in SCOPES):
        assert answer(token, "red/m")["id"] == answer(token, red.id)["id"] == red.id
        assert answer(token, "red/x")["code"] == "model_not_found"
        for held, absent, code in (
            ("blue/m", "blue/x", "forbidden"),
            (blue.id, NO_ID, "model_not_found"),
        ):
            assert answer(token, held)["code"] == code
            assert repr(answer(token, held)).replace(held, absent) == repr(answer(token, absent))
    for label in ("own", "all"):
        assert answer(TOKENS[label], "blue/m")["id"] == blue.id


def seen_by(node, label, *names):
    paths = ["/models", "/activity", "/memory", "/metrics"]
    for name in names:
        paths += [f"/models/{name}{end}" for end in ("", "/events")]
        paths += [f"/{route}/{name}" for route in ("files", "history", "watch")]
    return re.sub(
        r"'seconds_ago': [\d.e-]+", "", repr([node.ask(label, "GET", it) for it in paths])
    )


def test_nothing_that_another_team_does_shows(node):
    red, blue, shared = (
        node.clients["red-admin"],
        node.clients["blue-admin"],
        node.folder / "shared",
    )
    (shared / "two/model.py").write_text("code = 1")
    former = red.load(shared / "one", name="red/m")
    held = red.load(shared / "two", name="red/m")
    look = partial(seen_by, node, "red-admin", "red/m", held.id)
    alone, alone_by_id = look(), node.ask("red-admin", "GET", f"/models/{former.id}")

    with ExitStack() as stack:
        assert blue.load(shared / "two", name="blue/same", pin=True, code=True).id == held.id
        assert blue.load(shared / "two").id == held.id
        assert blue.load(shared / "one", name="blue/former").id == former.id
        node.clients["own"].load(shared / "two", pin=True)
        blue.load(node.folder / "blue/one", name="blue/m")
        blue.alias("blue/m", "blue/same")
        blue.load(node.folder / "blue/channel", name="blue/fed", follow=True)
        with pytest.raises(streamer.NotFoundError):
            blue.load(node.folder / "blue/absent", name="blue/failed")
        publisher = streamer.Publisher("streamer://blue/policy", via=blue)
        stack.enter_context(publisher).publish({"w": torch.ones(4)})
        for name in ("blue/same", held.id, "blue/former"):
            frame = stack.enter_context(attaching(node.socket, TOKENS["blue-attach"], name))
            assert "code" not in frame

        assert look() == alone
        assert node.ask("red-admin", "GET", f"/models/{former.id}") == alone_by_id
        everything = seen_by(node, "all")
        for name in ("same", "former", "fed", "failed", "policy"):
            assert f"blue/{name}" in everything and f"blue/{name}" in seen_by(node, "blue-attach")
        assert "streamer_events_total" in everything and "streamer_events_total" not in alone

        # An id stands only for the token's own names, even with force.
        names = {it.name for it in blue.models()}
        assert node.ask("red-load", "DELETE", f"/models/{held.id}")[1]["name"] == "red/m"
        red.load(shared / "two", name="red/m")
        red.unload(held.id, force=True)
        assert red.models() == [] and {it.name for it in blue.models()} == names
        blue.unload("blue/fed")


def test_a_model_that_another_team_loaded_first_is_shared_and_tells_nothing(node):
    """Blue's folder stands for the shared one, so both get one id."""
    red, blue = node.clients["red-load"], node.clients["blue-load"]
    made = streamer.model_folder(
        source := f"{node.origin.url}/shared/one", root=node.folder / "blue/project"
    )
    first = blue.load(made, name="blue/m")
    with attaching(node.socket, TOKENS["blue-load"], "blue/m"):
        joined = red.load(source, name="red/m")
        assert (joined.id, joined.clients, blue.status("blue/m").clients) == (first.id, 0, 1)
        assert node.ask("own", "GET", "/memory")[1]["host"]["used"] < 2 << 20
        assert "blue" in first.source and "blue" not in seen_by(node, "red-load", "red/m", first.id)
        with attaching(node.socket, TOKENS["red-attach"], first.id, id=NO_ID) as frame:
            assert frame["code"] == "conflict" and "blue" not in frame["message"]
        with attaching(node.socket, TOKENS["red-attach"], first.id):
            status, refusal = node.ask("red-load", "DELETE", "/models/red/m")
            assert status == 409 and "has 1 attached" in refusal["message"]
    assert files_of(red, first.id) == config_of(4)


def test_a_load_that_two_teams_share_goes_on_when_the_first_gives_it_up(node):
    red, blue = node.clients["red-load"], node.clients["blue-load"]
    source, origin = f"{node.origin.url}/shared/two", node.origin
    origin.hold_tensors()
    first = blue.load(source, name="blue/m", wait=False)
    assert node.ask("red-load", "GET", f"/models/{first.id}/events")[0] == 404
    assert red.load(source, name="red/m", wait=False).id == first.id
    with asking(node.url, TOKENS["red-attach"], "GET", f"/models/{first.id}/events") as events:
        lines = [events.readline()]
        blue.load(source, name="blue/later", wait=False)
        with attaching(node.socket, TOKENS["red-attach"], first.id, early=True) as frame:
            assert frame["loading"]
            blue.unload(first.id)
        origin.gate.set()
        lines += events.read().split()
    origin.meddle = lambda answer: None
    assert b'"loading"' in lines[0] and b'"ready",' in lines and b"blue" not in b"".join(lines)
    assert_identical(red.attach("red/m"), node.tensors["shared/two"])


def test_a_model_follows_a_channel_through_the_daemon(node):
    model, channel = Policy(), node.folder / "red/policy"
    with streamer.Publisher(channel) as publisher:
        publisher.publish(policy_at(1).state_dict())
    with streamer.follow(model, channel, via=node.clients["red-load"]):
        assert_holds(model, 1)
        assert [it.version for it in node.clients["red-load"].models()] == [1]
        assert node.clients["blue-load"].models() == []


async def test_a_source_that_only_allow_can_open_is_open_to_a_token_that_lists_it():
    request = LoadRequest(source="sftp://localhost/red/m")
    rights = Rights(Level.LOAD, (), Reach("red", ("sftp://localhost/red",)))
    assert (await _as_allowed(request, rights, ["sftp://localhost"])).reach == rights.reach
    with pytest.raises(streamer.NotAllowedError, match="--allow"):
        await _as_allowed(request, rights, [])


def test_a_refresh_by_the_operator_names_no_other_team(node):
    own, source = node.clients["own"], node.folder / "shared/one"
    node.clients["blue-load"].load(source, name="blue/m", include="w")
    with pytest.warns(streamer.StreamerWarning, match="blue/m"):
        own.load(source, name="red/m", refresh=True)
    assert "blue" not in seen_by(node, "red-attach", "red/m")


def test_pin_and_refresh_need_more_than_load(node):
    source = node.folder / "red/one"
    for label, option in (("red-load", "pin"), ("red-admin", "refresh")):
        with pytest.raises(streamer.ForbiddenError, match=f"^{option} needs"):
            node.clients[label].load(source, name="red/m", **{option: True})
    assert node.clients["red-admin"].load(source, name="red/m", pin=True).pinned
    with pytest.raises(streamer.ForbiddenError, match="pin needs"):
        node.clients["red-load"].load(source, name="red/m", pin=False)


def test_a_source_outside_the_tokens_is_refused_however_it_is_reached(node, tmp_path):
    red, folder, origin = node.clients["red-admin"], node.folder, node.origin
    with_history(node, "blue")
    (folder / "red/link").symlink_to(folder / "blue/two")
    (folder / "red/sharded").mkdir()
    (folder / "red/sharded/a.safetensors").symlink_to(folder / "blue/two/model.safetensors")
    index = json.dumps({"weight_map": {"w": "a.safetensors"}})
    (folder / "red/sharded/model.safetensors.index.json").write_text(index)
    blues = streamer.model_folder(
        "streamer://blue/m", root=folder / "red/made", via=node.clients["own"]
    )

    def redirect(answer):
        if answer.path.startswith("/red/away"):
            answer.refuse(302, Location=f"{origin.url}/blue/two/model.safetensors")

    origin.meddle = redirect
    paths = "blue/two", "blue/absent", "red/../blue/two", "red/link", "red/sharded", "state"
    urls = f"{origin.url}/blue/two", f"{origin.url}/red/away.safetensors", "streamer://blue/m"
    mixed = [folder / "red/one/model.safetensors", folder / "blue/two/model.safetensors"]
    for source in (*(folder / it for it in paths), *urls, mixed, blues):
        with pytest.raises(streamer.NotAllowedError, match="this token may read"):
            red.load(source, name="red/m")
    with pytest.raises(streamer.NotAllowedError, match="this token may read"):
        red.load(folder / "blue/channel", name="red/m", follow=True)
    assert not [it.path for it in origin.answers if it.path.startswith("/blue")]
    assert red.models() == []

    # A rollback reads its source again.
    node.clients["own"].load(folder / "blue/one", name="red/m")
    red.load(folder / "red/one", name="red/m")
    node.clients["blue-load"].load(folder / "blue/one", name="blue/again")
    with pytest.raises(streamer.NotAllowedError, match="this token may read") as caught:
        red.rollback("red/m")
    assert "blue" not in str(caught.value)


def test_a_load_without_a_name_is_its_tokens_alone(node):
    red, blue, source = node.clients["red-load"], node.clients["blue-load"], "shared/one"
    assert_identical(streamer.load(node.folder / source, via=red), node.tensors[source])
    [mine] = red.models()
    assert mine.name == f"{mine.id}@red-load" and blue.models() == []
    with pytest.raises(streamer.UnknownModelError):
        blue.attach(mine.id)
    for name in (mine.name, mine.id):
        with pytest.raises(streamer.ForbiddenError):
            blue.load(node.folder / source, name=name)
    theirs = blue.load(node.folder / source, progress=lambda _: None)
    assert theirs.id == mine.id
    blue.unload(theirs.id)
    assert_identical(red.attach(mine.id), node.tensors[source])


def test_the_names_that_clients_make_up_are_kept_apart(node):
    red, blue = node.clients["red-load"], node.clients["blue-load"]
    for name in ("follow-0123456789ab", "run-abcd_123-77-0"):
        red.load(node.folder / "red/one", name=name)
        with pytest.raises(streamer.UnknownModelError):
            blue.status(name)
        blue.load(node.folder / "blue/one", name=name)
        assert_identical(red.attach(name), node.tensors["red/one"])
        assert_identical(blue.attach(name), node.tensors["blue/one"])
    kept = red.alias("run-abcd_123-78-0", red.status(name).id)
    assert kept.name == "run-abcd_123-78-0@red-load"


def test_run_works_with_a_scoped_token_and_the_socket_alone(node):
    command = [sys.executable, "-m", "streamer_app", "run", node.folder / "red/two"]
    command += ["--url", node.url, "--token-file", node.folder / "secret/red-load"]
    command += ["--", "sh", "-c", "read line; test -f {}/config.json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, cwd=ROOT) as run:
        [held] = wait_until(node.clients["red-load"].models)
        assert re.fullmatch("run-.*@red-load", held.name)
        assert run.communicate(b"\n")[1] == b"" and run.returncode == 0
    wait_until(lambda: not node.clients["own"].models())


def test_a_name_as_a_source(node):
    with_history(node, "red"), with_history(node, "blue")
    red = node.clients["red-attach"]
    assert_identical(streamer.load("streamer://red/m", via=red), node.tensors["red/two"])
    with pytest.raises(streamer.ForbiddenError):
        streamer.load("streamer://blue/m", via=red)
    url = (
        node.daemon.url.replace("//", f"//:{TOKENS['red-attach']}@")
        + "/models/{}/model.safetensors"
    )
    assert_identical(streamer.load(url.format("red/m")), node.tensors["red/two"])
    with pytest.raises(streamer.DeniedError):
        streamer.load(url.format("blue/m"))


def test_making_room_tells_nothing_of_other_names(node):
    red, blue = node.clients["red-load"], node.clients["blue-admin"]
    for seed, path in enumerate(("red/large", "blue/large")):
        write_model(node.folder / path, seed, mebibytes=7)
    blue.load(node.folder / "blue/large", name="blue/m", pin=True)
    with pytest.raises(streamer.BudgetError, match="pinned"):
        node.clients["own"].load(node.folder / "red/large", name="red/by-operator")
    with pytest.raises(streamer.BudgetError, match=r"^\D+$"):
        red.load(node.folder / "red/large", name="red/m")
    assert "pinned," not in seen_by(node, "red-load") and "pinned," in seen_by(node, "own")
    blue.load(node.folder / "blue/large", name="blue/m", pin=False)
    assert red.load(node.folder / "red/large", name="red/m").warnings == ()
    assert blue.models() == [] and "blue/m" not in seen_by(node, "red-load", "red/m")


def test_a_followed_name_keeps_its_tokens_sources_over_a_restart(node, tmp_path):
    red, channel = node.clients["red-load"], node.folder / "red/channel"
    with streamer.Publisher(node.folder / "blue/secret") as publisher:
        publisher.publish({"w": torch.ones(4)})
    red.load(channel, name="red/fed", follow=True)
    shutil.copytree(node.folder / "state", tmp_path / "state")
    channel.symlink_to(node.folder / "blue/secret")
    with start_daemon(tmp_path, "--state-dir", tmp_path / "state") as restarted:
        for client in (red, streamer.Client(restarted.url)):
            error = wait_until(lambda it=client: it.status("red/fed").following.error)
            assert error.code == "source_not_allowed"
    red.unload("red/fed")
