"""Each variant of the chart, as Helm, the API server, the daemon's parser and promtool see it."""

import json
import os
import re
import sys

import pytest
import yaml
from typer.main import get_command

from streamer.units import parse_size
from streamer_app.cli import cli
from streamer_app.cli.variables import unknown_variables
from streamer_app.server.settings import read_settings
from tests.cluster.rig import CHART, command_of, containers, render, run
from tests.docker.test_manifests import DOCKER, MANIFESTS, flags_of
from tests.rigs.processes import ROOT

AWKWARD = "a: b, #c 'd' \"e\" $(STREAMER_URL) $$ {{ .Values }} é"
NOTE = """#!{python} -S
import json, sys
print(json.dumps(sys.argv[1:]))
sys.exit({status} if sys.argv[2].startswith("--channel") else 0)
"""
SIDECAR = {"preload": {"llama": "s3://models/llama"}, "engine": {"image": "engine"}}
EVERYTHING = {
    "imagePullSecrets": [{"name": "registry"}],
    "preload": {AWKWARD: f"s3://models/{AWKWARD}", "007": "hf://org/repo@main"},
    "follow": {"true": "s3://runs/policy"},
    "daemon": {
        "host": "::",
        "hostMemory": "1Ti",
        "allow": ["s3://models", f"s3://{AWKWARD}"],
        "args": ["--max-loads", "8"],
        "env": [{"name": "AWS_REGION", "value": "no"}],
        "envFrom": [{"secretRef": {"name": "keys"}}],
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    },
    "cache": {"size": "40Gi"},
    "engine": {"image": "engine", "model": AWKWARD, "args": [AWKWARD], "replicas": None},
    "secrets": {"token": "1", "scopedTokens": "null", "tls": "true"},
    "serviceAccount": {"annotations": {"eks.amazonaws.com/role-arn": AWKWARD}},
    "networkPolicy": {"from": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]},
    "monitoring": {"podMonitor": True, "alerts": True, "dashboard": True, "labels": {"a": "1"}},
    "pod": {
        "labels": {"azure.workload.identity/use": "true", "app.kubernetes.io/name": "other"},
        "annotations": {"note": AWKWARD},
        "nodeSelector": {"gpu": "true"},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "priorityClassName": "high",
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
    },
}
OFF = {"peers": {"enabled": False}, "networkPolicy": {"enabled": False}}
OFF |= {"serviceAccount": {"name": "own"}, "secrets": {"token": "own"}}
CLAIMED = {"cache": {"size": "1Gi", "volume": {"persistentVolumeClaim": {"claimName": "cache"}}}}
CLIENT = {"mode": "client", "node": {"claim": "streamer"}}
TEAM = {"token": {"secret": "team"}}
VARIANTS = {
    "sidecar": SIDECAR,
    "sidecar-off": SIDECAR | OFF,
    "sidecar-claimed": SIDECAR | CLAIMED,
    "sidecar-everything": EVERYTHING,
    "node": {"mode": "node"},
    "node-off": {"mode": "node", "node": {"chown": False}} | OFF | CLAIMED,
    "node-everything": EVERYTHING | {"mode": "node", "node": {"namespaces": ["team", "nodes"]}},
    "client": CLIENT | {"engine": {"image": "engine", "model": "llama"} | TEAM},
    "client-everything": EVERYTHING | CLIENT | {"engine": EVERYTHING["engine"] | TEAM},
}


def pods(items):
    return [it["spec"]["template"] for it in items if it["kind"] in ("Deployment", "DaemonSet")]


def only(items, kind):
    [item] = [it for it in items if it["kind"] == kind]
    return item


@pytest.mark.parametrize("name", VARIANTS)
def test_it_is_admitted_and_only_the_node_daemon_is_beyond_the_restricted_level(cluster, name):
    values = VARIANTS[name]
    run("helm", "lint", "--strict", CHART, "-f", "-", text=json.dumps(values))
    items = render(values, release="1." + "x" * 51)
    warnings = cluster.create(items, "--dry-run=server", "--validate=strict").stderr
    if values.get("mode") != "node":
        assert warnings == ""
        return
    [warning] = warnings.splitlines()
    beyond = {"restricted volume types"}
    if values.get("node", {}).get("chown", True):
        beyond |= {"unrestricted capabilities", "runAsNonRoot != true", "runAsUser=0"}
    reasons = re.sub(r" \(.*?\)", "", warning.partition('"restricted:latest": ')[2])
    assert set(reasons.split(", ")) == beyond
    assert set(re.findall(r'containers? "(\w+)"', warning)) <= {"chown"}


def test_the_values_in_the_guide_are_admitted(cluster):
    blocks = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/guides/kubernetes.md").read_text())
    assert len(blocks) == 3
    for values in map(yaml.safe_load, blocks):
        values.get("engine", {})["image"] = "engine"
        cluster.create(render(values), "--dry-run=server", "--validate=strict")


@pytest.mark.parametrize("name", MANIFESTS)
def test_the_manifests_beside_the_chart_are_admitted(cluster, name):
    items = yaml.safe_load_all((DOCKER / "kubernetes" / name).read_text())
    assert cluster.create(items, "--dry-run=server", "-n", "team").stderr == ""


@pytest.mark.parametrize("name", [it for it in VARIANTS if "client" not in it])
def test_the_daemon_accepts_its_flags_and_variables(name, secrets, monkeypatch):
    values = VARIANTS[name]
    spec = pods(render(values))[0]["spec"]
    daemon = containers(spec)["streamer"]
    words, env = command_of(daemon)
    for variable, value in env.items():
        monkeypatch.setenv(variable, value.replace("/etc/streamer", str(secrets)))
    flags = flags_of([word.replace("/etc/streamer", str(secrets)) for word in words[1:]])
    settings = read_settings(**{key: value for key, value in flags.items() if value != ()})
    assert unknown_variables(get_command(cli)) == []
    for flag in ("preload", "follow"):
        given = {it.name: it.source for it in getattr(settings, flag)}
        assert given == values.get(flag, {})
    assert settings.allow == values.get("daemon", {}).get("allow", [])
    mounts = daemon["volumeMounts"]
    for path in re.findall(r"(?m)^--[a-z-]+=(/.*)", "\n".join(words)):
        assert any(path.startswith(it["mountPath"]) and "subPath" not in it for it in mounts)
    sizes = {it["name"]: it.get("emptyDir", {}).get("sizeLimit") for it in spec["volumes"]}
    limit = parse_size(daemon["resources"]["limits"]["memory"])
    assert settings.host_memory < parse_size(sizes["state"]) < limit
    assert not sizes.get("cache") or settings.cache_size < parse_size(sizes["cache"])


def calls_before_the_engine(values, folder, status=0):
    """Run the engine's command with a `streamer` that notes its arguments, and read those."""
    (folder / "streamer").write_text(NOTE.format(python=sys.executable, status=status))
    (folder / "streamer").chmod(0o755)
    words, _ = command_of(containers(pods(render(values))[-1]["spec"])["engine"])
    printed = run("env", f"PATH={folder}:{os.environ['PATH']}", *words).stdout
    *calls, engine = map(json.loads, printed.splitlines())
    assert engine[:2] == ["run", f"streamer://{values['engine']['model']}"]
    assert engine[-1] == words[-1]
    return [(call[0], flags_of(call)) for call in calls]


@pytest.mark.parametrize("follows", [True, False])
def test_a_client_asks_for_its_models_and_undoes_no_rollback(follows, tmp_path):
    calls = calls_before_the_engine(VARIANTS["client-everything"], tmp_path, int(not follows))
    loads = {it["name"]: (*it["sources"], it["follow"]) for verb, it in calls if verb == "load"}
    wanted = {name: (source, False) for name, source in EVERYTHING["preload"].items()}
    assert loads == wanted | ({} if follows else {"true": ("s3://runs/policy", True)})
    assert (calls[-1][0], calls[-1][1]["name"]) == ("ready", AWKWARD)


@pytest.mark.parametrize(
    ("model", "source", "channel"),
    [(AWKWARD, f"s3://models/{AWKWARD}", None), ("true", None, "s3://runs/policy")],
    ids=["preloaded", "followed"],
)
def test_an_engine_waits_for_the_source_of_its_own_release(model, source, channel, tmp_path):
    values = VARIANTS["node-everything"] | {"engine": EVERYTHING["engine"] | {"model": model}}
    [(verb, flags)] = calls_before_the_engine(values, tmp_path)
    assert (verb, flags["name"]) == ("ready", model)
    assert (flags["source"], flags["channel"]) == (source, channel)


@pytest.mark.parametrize("name", ["sidecar-everything", "node-everything"])
def test_selectors_pick_the_pods_with_a_daemon(name):
    items = render(VARIANTS[name])
    [peers] = [it["spec"] for it in items if it["metadata"]["name"].endswith("-peers")]
    policy = only(items, "NetworkPolicy")["spec"]
    [rule] = [it for it in policy["ingress"] if it["ports"] == [{"port": 8470}]]
    others = [policy["podSelector"], rule["from"][0]["podSelector"]]
    others.append(only(items, "PodMonitor")["spec"]["selector"])
    assert all(it["matchLabels"] == peers["selector"] for it in others)
    for pod in pods(items):
        is_picked = peers["selector"].items() <= pod["metadata"]["labels"].items()
        assert is_picked == ("streamer" in containers(pod["spec"]))


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({}, "no model"),
        ({"preload": {"a": "s3://b"}}, "engine.image"),
        (SIDECAR | {"follow": {"b": "s3://b"}}, "engine.model"),
        (SIDECAR | {"engine": {"image": "engine", "model": "other"}}, "engine.model"),
        (SIDECAR | {"follow": {"llama": "s3://b"}}, "both"),
        (SIDECAR | {"mode": "client"}, "node.claim"),
        (SIDECAR | {"preloads": {}}, "preloads"),
        (SIDECAR | {"preload": {"a=b": "s3://b"}}, "a=b"),
        (SIDECAR | {"daemon": {"hostMemory": 20}}, "hostMemory"),
    ],
)
def test_a_mistake_is_named(values, words):
    with pytest.raises(AssertionError, match=words):
        render(values)


def test_promtool_accepts_the_alerts_and_each_fires_only_when_it_should(tmp_path):
    items = render(EVERYTHING)
    rules = only(items, "PrometheusRule")["spec"]
    [dashboard] = map(json.loads, only(items, "ConfigMap")["data"].values())
    queries = [it["expr"] for panel in dashboard["panels"] for it in panel["targets"]]
    panels = {"name": "panels", "rules": [{"record": "a", "expr": it} for it in queries]}
    (tmp_path / "alerts").write_text(json.dumps(rules))
    (tmp_path / "panels").write_text(json.dumps({"groups": [panels]}))
    run("promtool", "check", "rules", "--lint=none", tmp_path / "alerts", tmp_path / "panels")
    cases = {  # Each has a series, with its values by the minute in a sick pod and a sound one.
        "Down": ("up{", "0x40", "1x40"),
        "LoadsFailing": ("streamer_load_failures_total{", "_x35 1x5", "1x40"),
        "LoadStuck": ('streamer_models{state="loading",', "1x40", "0x30 1x10"),
        "FollowFailing": ("streamer_follow_failing{", "1x40", "0x38 1x2"),
        "FollowBehind": ("streamer_follow_versions_behind{", "0+1x40", "1x40"),
        "EvictingOften": ('streamer_events_total{event="evicted",', "0+1x40", "9x40"),
        "CredentialsStale": ("streamer_credentials_stale{", "1x40", "0x38 1x2"),
    }
    firing = {it["alert"] for it in rules["groups"][0]["rules"]}
    assert firing == {f"Streamer{name}" for name in cases}
    series = [
        {"series": f'{start}job="team/streamer-llama",pod="{pod}"}}', "values": values}
        for start, *both in cases.values()
        for pod, values in zip(("sick", "sound"), both, strict=True)
    ]
    check = {"expr": 'count by (alertname, pod) (ALERTS{alertstate="firing"})', "eval_time": "40m"}
    labels = [f'{{alertname="{name}",pod="sick"}}' for name in firing]
    check["exp_samples"] = [{"labels": it, "value": 1} for it in labels]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "test").write_text(json.dumps({"rule_files": ["alerts"], "tests": [test]}))
    run("promtool", "test", "rules", tmp_path / "test")
