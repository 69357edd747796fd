"""Releases whose pods the real controllers make, and whose containers run as they are written."""

import json
import re
import socket
import sys
from contextlib import ExitStack

import pytest
import torch

import streamer
from streamer_app.peers import kubernetes
from streamer_app.peers.members import Members
from tests.cluster.rig import CHART, ZONES, containers
from tests.rigs.daemons import events, write_model
from tests.rigs.processes import ROOT, answers, wait_until

# It takes the place of vLLM, and says what it was given.
ENGINE = f"""#!{sys.executable}
import json, sys, streamer
print(json.dumps([*sys.argv[3:], int(streamer.load(sys.argv[2])["w"].sum())]))
"""
UNLOAD = ["streamer", "unload", "--force", "team-llama"]
SMALL = {"daemon": {"hostMemory": "64Mi"}, "cache": {"size": "64Mi"}}


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def model(cluster, origin, tmp_path):
    """A model's URL, and the sum of its weights, which wait at the origin for `origin.gate`."""
    (cluster.folder / "bin").mkdir(exist_ok=True)
    (cluster.folder / "bin/vllm").write_text(ENGINE)
    (cluster.folder / "bin/vllm").chmod(0o755)
    (tmp_path / "llama").mkdir()
    weights = write_model(tmp_path / "llama", seed=1, mebibytes=8)["w"]

    def meddle(answer):
        answer.headers["ETag"] = f'"{64 * "a"}"'  # A digest, or a late peer would read again.
        if answer.start and len(answer.body) > 1 << 16:
            answer.cut, answer.then = 0, "resume"

    origin.meddle = meddle
    return f"{origin.url}/llama/", int(weights.sum())


def logged(daemon, kind):
    def lines():
        assert daemon.process.poll() is None, daemon.log.read_text()
        return daemon.log.read_text().endswith("}\n") and events(daemon, kind)

    return wait_until(lines)[0]


def served(engine):
    """The model's name and the sum of its weights, as the engine got them."""
    assert engine.process.wait() == 0, engine.log.read_text()
    load_format, name, total = json.loads(engine.log.read_text().splitlines()[-1])
    assert load_format == "--load-format=streamer"
    return name.removeprefix("--served-model-name="), total


def test_sidecars_find_each_other_and_are_ready_only_with_their_weights(
    cluster, stack, origin, model, monkeypatch
):
    values = SMALL | {"preload": {"llama": model[0]}, "engine": {"image": "engine", "replicas": 3}}
    cluster.install("team", "llama", values)
    pods = cluster.pods("team", "llama", ZONES)
    first, second = (stack.enter_context(cluster.start(pod, "streamer")) for pod in pods[:2])
    logged(first, "started")
    engine = stack.enter_context(cluster.start(pods[0], "engine"))
    probe = containers(pods[0]["spec"])["streamer"]["readinessProbe"]["httpGet"]["path"]
    for daemon in first, second:
        logged(daemon, "peers_from_api")
        logged(daemon, "loading")
        assert daemon.call("GET", probe)[0] == 503
    assert engine.process.poll() is None, engine.log.read_text()
    origin.gate.set()
    wait_until(lambda: answers(first.url, probe) and answers(second.url, probe))
    assert events(first, "taken_from_peers") + events(second, "taken_from_peers")
    assert served(engine) == ("llama", model[1])

    # What the first pod sees of slices that the real controller writes.
    monkeypatch.setattr(kubernetes, "ACCOUNT", cluster.volume(pods[0], "account"))
    monkeypatch.setattr(socket, "gethostname", lambda: pods[0]["metadata"]["name"])
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    members = Members([url := "http://streamer-llama-peers:8470"])
    stack.callback(members._watches[url].close)

    def seen():
        return {peer.address: peer.near for peer in members._look_up(url)}

    one, two, three = (pod["status"]["podIP"] for pod in pods)
    wait_until(lambda: seen() == {one: True, two: True, three: False})
    cluster.kubectl("delete", "pod", pods[2]["metadata"]["name"], "-n", "team", "--wait=false")
    wait_until(lambda: seen() == {one: True, two: True})
    assert three in json.dumps(cluster.get("team", "endpointslices"))  # It is only terminating.

    token = cluster.get("team", "secret", "streamer-llama-token")["data"]
    cluster.install("team", "llama", values)
    assert cluster.get("team", "secret", "streamer-llama-token")["data"] == token


def test_the_role_grants_nothing_else(cluster):
    cluster.install("team", "role", {"mode": "node"})

    def rights(account, namespace):
        account = f"--as=system:serviceaccount:team:{account}"
        lines = cluster.kubectl("auth", "can-i", "--list", account, "-n", namespace).stdout
        return {" ".join(line.split()) for line in lines.splitlines()}

    granted = rights("streamer-role", "team") - rights("default", "team")
    assert granted == {"endpointslices.discovery.k8s.io [] [] [list watch]"}
    assert rights("streamer-role", "nodes") == rights("default", "nodes")


def test_without_the_role_a_daemon_is_refused_and_uses_dns(cluster, stack, origin, model):
    values = SMALL | {"preload": {"llama": model[0]}, "engine": {"image": "engine", "replicas": 2}}
    cluster.install("team", "bare", values | {"rbac": {"create": False}})
    pods = cluster.pods("team", "bare", ["node-1", "node-2"])
    hosts = f"{pods[0]['status']['podIP']} streamer-bare-peers.team.svc\n"
    origin.gate.set()
    for pod in pods:
        daemon = stack.enter_context(cluster.start(pod, "streamer", hosts))
        logged(daemon, "ready")
        [line] = events(daemon, "peers_from_dns", "peers_from_api")
        assert "HTTP 403" in line["message"]
    assert logged(daemon, "taken_from_peers")["complete"]


def test_node_daemons_with_tls_serve_a_restricted_pod_with_a_scoped_token(
    cluster, stack, origin, model, secrets
):
    scopes = secrets / "scoped/tokens.json"
    scopes.write_text(scopes.read_text().replace("http://127.0.0.1:8080", origin.url))
    for namespace, name, path in [
        ("nodes", "tls", "tls"),
        ("nodes", "scoped", "scoped"),
        ("team", "team", "scoped/team"),
    ]:
        secret = "create", "secret", "generic", name, f"--from-file={secrets / path}"
        cluster.kubectl(*secret, "-n", namespace)
    values = SMALL | {"mode": "node", "node": {"namespaces": ["team"]}}
    values["secrets"] = {"tls": "tls", "scopedTokens": "scoped"}
    cluster.install("nodes", "streamer", values)
    nodes = {pod["spec"]["nodeName"]: pod for pod in cluster.pods("nodes", "streamer", ZONES)}
    used = ["node-1", "node-3"]
    daemons = [stack.enter_context(cluster.start(nodes[it], "streamer")) for it in used]
    engine = {"image": "engine", "replicas": 2, "token": {"secret": "team", "key": "team"}}
    values = {"mode": "client", "node": {"claim": "streamer"}, "engine": engine}
    cluster.install("team", "chat", values | {"preload": {"team-llama": model[0]}})
    pods = cluster.pods("team", "chat", used)
    for daemon in daemons:
        logged(daemon, "started")
        logged(daemon, "peers_from_api")

    first = stack.enter_context(cluster.start(pods[0], "engine"))
    logged(daemons[0], "loading")
    assert first.process.poll() is None and "--load-format" not in first.log.read_text()
    origin.gate.set()
    second = stack.enter_context(cluster.start(pods[1], "engine"))
    assert served(first) == served(second) == ("team-llama", model[1])
    assert events(daemons[0], "taken_from_peers") + events(daemons[1], "taken_from_peers")

    # An engine that restarts asks again, since the daemon may have let its model go.
    stack.enter_context(cluster.start(pods[0], "engine", command=UNLOAD)).process.wait()
    logged(daemons[0], "unloaded")
    assert served(stack.enter_context(cluster.start(pods[0], "engine")))[1] == model[1]


def test_an_upgrade_starts_no_engine_on_the_weights_of_the_release_before(
    cluster, stack, origin, model, tmp_path
):
    values = SMALL | {"mode": "node", "peers": {"enabled": False}}
    values["pod"] = {"nodeSelector": {"topology.kubernetes.io/zone": "b"}}
    origin.gate.set()
    cluster.install("nodes", "own", values | {"preload": {"llama": model[0]}})
    [old] = cluster.pods("nodes", "own", ["node-3"])
    (tmp_path / "new").mkdir()
    weights = write_model(tmp_path / "new", seed=2)["w"]
    values |= {"preload": {"llama": f"{origin.url}/new/"}, "engine": {"image": "engine"}}
    with cluster.start(old, "streamer") as daemon:
        logged(daemon, "ready")
        cluster.install("nodes", "own", values)
        [pod] = cluster.pods("nodes", "own", ["node-3"], component="engine")
        engine = stack.enter_context(cluster.start(pod, "engine"))
        wait_until(lambda: "not from" in engine.log.read_text())
    cluster.kubectl("delete", "pod", old["metadata"]["name"], "-n", "nodes", "--force")
    [new] = cluster.pods("nodes", "own", ["node-3"], component="daemon")
    stack.enter_context(cluster.start(new, "streamer"))
    assert served(engine) == ("llama", int(weights.sum()))


def test_the_alerts_and_the_dashboard_use_what_a_daemon_exports(start, secrets, tmp_path):
    with streamer.Publisher(tmp_path / "channel") as publisher:
        publisher.publish({"w": torch.zeros(4)})
    token = (token_file := secrets / "token/token").read_text()
    daemon, _ = start("--follow", f"policy={tmp_path / 'channel'}", "--token-file", token_file)
    wait_until(lambda: answers(daemon.url, "/readyz"))
    with pytest.raises(streamer.StreamerError):
        streamer.Client(daemon.url, token).load(tmp_path / "absent")
    exported = {"up": set()}
    _, metrics = daemon.call("GET", "/metrics", headers={"Authorization": f"Bearer {token}"})
    for line in metrics.decode().splitlines():
        exported[re.split("[{ ]", line)[0]] = set(re.findall(r'(\w+)="', line))
    alerts = (CHART / "files/alerts.yaml").read_text().split("- alert:")[1:]
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    queries = [f"{t['expr']} {t['legendFormat']}" for it in panels for t in it["targets"]]
    source = "".join(path.read_text() for path in (ROOT / "app").rglob("*.py"))
    for text in alerts + queries:
        names = re.findall(r'(\w+)\{job="\$job"', text)
        assert names and {*names, *re.findall(r"streamer_\w+", text)} <= exported.keys(), text
        labels = re.findall(r'(\w+)=~?"|by \((\w+)\)|\{\{(\w+)\}\}|\$labels\.(\w+)', text)
        known = {"job", "pod"}.union(*map(exported.get, names))
        assert set(map("".join, labels)) <= known, text
        for kinds in re.findall(r'event=~?"(.*?)"', text):
            assert all(f'"{kind}"' in source for kind in kinds.split("|"))
