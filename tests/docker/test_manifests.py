"""docker/: valid by Kubernetes' schemas, and in agreement with the daemon's own flags."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from streamer.units import parse_size
from streamer_app.cli import cli
from streamer_app.loading.allow import AllowGuard
from streamer_app.server.settings import Settings
from tests.conftest import missing, require_program
from tests.docker.pod_rules import objections

DOCKER = Path(__file__).parents[2] / "docker"
MANIFESTS = ["vllm.yaml", "peers.yaml", "shared-gpu.yaml"]


def read(name, old="", new=""):
    text = (DOCKER / "kubernetes" / name).read_text()
    assert old in text
    return {item["kind"]: item for item in yaml.safe_load_all(text.replace(old, new, 1))}


def pod_of(items):
    return items["Deployment"]["spec"]["template"]["spec"]


def flags_of(arguments):
    """As `streamer serve` reads them."""
    serve = get_command(cli).commands[arguments[0]]
    return serve.make_context("serve", arguments[1:]).params


def test_every_manifest_is_checked():
    assert sorted(path.name for path in (DOCKER / "kubernetes").iterdir()) == sorted(MANIFESTS)


@pytest.mark.parametrize("name", MANIFESTS)
def test_the_schema(name):
    try:
        from kubernetes_validate import ValidationError, validate
    except ImportError:
        missing("kubernetes-validate")
    for item in read(name).values():
        validate(item, "1.34", strict=True)
    with pytest.raises(ValidationError):
        validate(read(name, "livenessProbe", "lifeProbe")["Deployment"], "1.34", strict=True)


@pytest.mark.parametrize("name", MANIFESTS)
def test_what_the_schema_misses(name):
    assert list(objections(pod_of(read(name)))) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("restartPolicy: Always", "restartPolicy: always"),
        ("medium: Memory", "medium: RAM"),
        ("{name: socket, mountPath", "{name: sock, mountPath"),
        ("port: streamer}", "port: http}"),
        ("claims: [{name: gpu}]", "claims: [{name: card}]"),
        ("emptyDir: {}", "hostPath: {path: /tmp}"),
        ("runAsUser: 10002", "runAsUser: 0"),
        ("RuntimeDefault", "Unconfined"),
        ("drop: [ALL]", "drop: [ALL], add: [IPC_LOCK]"),
        ("allowPrivilegeEscalation: false", "allowPrivilegeEscalation: true"),
        ("enableServiceLinks: false", "hostIPC: true"),
    ],
)
def test_the_rules_catch_a_slip(old, new):
    assert len(list(objections(pod_of(read("shared-gpu.yaml", old, new))))) >= 1


@pytest.mark.parametrize("name", MANIFESTS)
def test_the_sidecar_can_work(name):
    pod = pod_of(read(name))
    (sidecar,), (app,) = pod["initContainers"], pod["containers"]
    flags = flags_of(sidecar["args"])
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounts, app_mounts = (
        {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        for container in (sidecar, app)
    )
    assert sidecar["restartPolicy"] == "Always" and pod["enableServiceLinks"] is False
    assert flags["host"] == "0.0.0.0"
    assert "STREAMER_SOCKET=/run/streamer/" in (DOCKER / "Dockerfile").read_text()
    for folder in ("/run/streamer", str(Path(flags["token_file"]).parent)):
        assert mounts[folder] == app_mounts[folder]
    assert {"name": "STREAMER_TOKEN_FILE", "value": str(flags["token_file"])} in app["env"]
    budget = parse_size(flags["host_memory"])
    assert budget < parse_size(sidecar["resources"]["limits"]["memory"])
    if flags["state_dir"]:
        state = mounts[str(flags["state_dir"])]["emptyDir"]
        assert state["medium"] == "Memory" and parse_size(state["sizeLimit"]) >= budget
    if flags["cache_dir"]:
        cache = mounts[str(flags["cache_dir"])]["emptyDir"]
        assert parse_size(cache["sizeLimit"]) > parse_size(flags["cache_size"])
    source = flags["preload"][0].partition("=")[2]
    AllowGuard(flags["allow"]).check_url(source, source)
    if app["name"] == "vllm":
        assert source == f"hf://{app['command'][-1]}"
        via = json.loads(app["args"][1].partition("=")[2])["via"]
        assert via == f"http://127.0.0.1:{sidecar['ports'][0]['containerPort']}"


def test_peers_find_each_other():
    items = read("peers.yaml")
    service, template = items["Service"], items["Deployment"]["spec"]["template"]
    (peer,) = flags_of(template["spec"]["initContainers"][0]["args"])["peer"]
    assert peer == f"http://{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"] == template["metadata"]["labels"]


def test_both_containers_claim_one_gpu():
    items = read("shared-gpu.yaml")
    pod = pod_of(items)
    (claim,) = pod["resourceClaims"]
    assert claim["resourceClaimTemplateName"] == items["ResourceClaimTemplate"]["metadata"]["name"]
    for container in pod["initContainers"] + pod["containers"]:
        assert container["resources"]["claims"] == [{"name": claim["name"]}]


def test_the_compose_file():
    command = [require_program("docker-compose"), "-f", DOCKER / "compose.yaml", "config"]
    daemon = yaml.safe_load(subprocess.check_output(command))["services"]["streamer"]
    assert daemon["read_only"] and flags_of(daemon["command"])["preload"]
    assert set(daemon["environment"]) <= {f"STREAMER_{n.upper()}" for n in Settings.model_fields}
