"""A real control plane, and a stand-in for the kubelet that runs containers under bubblewrap."""

import base64
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from tests.rigs.processes import ROOT, Daemon, free_port, running, wait_until

CHART = ROOT / "docker/chart"
LABEL = "app.kubernetes.io"
ZONES = {"node-1": "a", "node-2": "a", "node-3": "b"}
CONTROLLERS = "deployment,replicaset,daemonset,endpointslice,persistentvolume-binder"
CONTROLLERS += ",serviceaccount,root-ca-cert-publisher"


def run(*command, text=None, check=True):
    done = subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def render(values, namespace="team", release="llama"):
    command = ["helm", "template", release, CHART, "-n", namespace, "-f", "-"]
    return list(filter(None, yaml.safe_load_all(run(*command, text=json.dumps(values)).stdout)))


def expand(word, env):
    """As the kubelet does with a container's command, arguments and variables."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda it: env.get(it[1], it[0]) if it[1] else "$", word)


def command_of(container):
    env = {}
    for variable in container.get("env", ()):
        env[variable["name"]] = expand(variable["value"], env)
    words = [*container.get("command", ["streamer"]), *container.get("args", ())]
    return [expand(word, env) for word in words], env


def containers(spec):
    return {it["name"]: it for it in [*spec.get("initContainers", ()), *spec["containers"]]}


def resource(version, kind, name, labels=None, **fields):
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


def definition(kind):
    """It stands in for the Prometheus operator's own, and so checks no field."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1", "served": True, "storage": True, "schema": schema}
    spec = {"group": group, "scope": "Namespaced", "versions": [version]}
    spec["names"] = {"kind": kind, "plural": plural}
    name = f"{plural}.{group}"
    return resource("apiextensions.k8s.io/v1", "CustomResourceDefinition", name, spec=spec)


class Cluster:
    def __init__(self, folder, port):
        self.folder, self.port, self.config = folder, port, folder / "config"
        self._addresses = (f"10.77.0.{number}" for number in itertools.count(2))

    def kubectl(self, *words, **options):
        own = "--kubeconfig", self.config, "--cache-dir", self.folder / "kubectl"
        return run("kubectl", *own, *words, **options)

    def get(self, namespace, *words):
        return json.loads(self.kubectl("get", "-n", namespace, *words, "-o", "json").stdout)

    def create(self, items, *flags, **options):
        return self.kubectl("create", "-f", "-", *flags, text=yaml.safe_dump_all(items), **options)

    def install(self, namespace, release, values):
        command = ["helm", "upgrade", "--install", release, CHART, "-n", namespace, "-f", "-"]
        run(*command, "--kubeconfig", self.config, text=json.dumps(values))

    def pods(self, namespace, release, nodes, component="daemon,engine"):
        """Wait for the controllers to make them, and give each a node and an address."""
        labels = f"{LABEL}/instance={release},{LABEL}/component in ({component})"
        query = namespace, "pods", "-l", labels
        pods = wait_until(lambda: len(it := self.get(*query)["items"]) == len(nodes) and it)
        for pod, node in zip(pods, nodes, strict=True):
            name = pod["metadata"]["name"]
            for term in re.findall(r"node-\d", json.dumps(pod["spec"].get("affinity"))):
                node = term  # A DaemonSet's pod is meant for one node.
            self.create([resource("v1", "Binding", name, target={"name": node})], "-n", namespace)
            pod["spec"]["nodeName"], pod["status"] = node, {"podIP": next(self._addresses)}
            patch = json.dumps({"status": pod["status"]})
            self.kubectl("patch", "pod", name, "-n", namespace, "--subresource=status", "-p", patch)
        return pods

    def volume(self, pod, name):
        """The folder that holds it."""
        namespace, spec = pod["metadata"]["namespace"], pod["spec"]
        [volume] = [it for it in spec["volumes"] if it["name"] == name]
        if claim := volume.get("persistentVolumeClaim"):
            query = namespace, "pvc", claim["claimName"]
            wait_until(lambda: self.get(*query)["status"]["phase"] == "Bound")
            volume = self.get(namespace, "pv", self.get(*query)["spec"]["volumeName"])["spec"]
        folder = self.folder / pod["metadata"]["name"] / name
        if "hostPath" in volume:
            folder = self.folder / spec["nodeName"] / volume["hostPath"]["path"].lstrip("/")
        if not folder.exists():
            folder.mkdir(parents=True)
            for source in volume.get("projected", {}).get("sources", [volume]):
                for path, text in self._files(namespace, spec, source).items():
                    (folder / path).write_text(text)
        return folder

    def _files(self, namespace, spec, source):
        if it := source.get("serviceAccountToken"):
            token = self.kubectl("create", "token", spec["serviceAccountName"], "-n", namespace)
            return {it["path"]: token.stdout}
        if it := source.get("downwardAPI"):
            fields = {"metadata.namespace": namespace}
            return {item["path"]: fields[item["fieldRef"]["fieldPath"]] for item in it["items"]}
        if it := source.get("configMap"):
            data = self.get(namespace, "configmap", it["name"])["data"]
        elif it := source.get("secret"):
            data = self.get(namespace, "secret", it["secretName"])["data"]
            data = {key: base64.b64decode(value).decode() for key, value in data.items()}
        else:
            return {}
        return {item["path"]: data[item["key"]] for item in it["items"]} if "items" in it else data

    @contextmanager
    def start(self, pod, name, hosts="", command=None):
        """Run a container on a read-only root. This machine's programs stand in for its image."""
        container, address = containers(pod["spec"])[name], pod["status"]["podIP"]
        words, env = command_of(container)
        words = command or words
        if words[:2] == ["streamer", "serve"]:
            words.append(f"--host={address}")  # The pods share one network namespace.
        own = self.folder / pod["metadata"]["name"] / f"{name}-{time.monotonic_ns()}"
        (own / "etc/streamer").mkdir(parents=True)
        (own / "etc/hosts").write_text(hosts)
        shutil.copy("/etc/ld.so.cache", own / "etc")
        box = ["bwrap", "--die-with-parent", "--unshare-uts", "--hostname", pod["metadata"]["name"]]
        box += ["--ro-bind", "/", "/", "--dev", "/dev", "--bind", own / "etc", "/etc"]
        box += ["--tmpfs", "/run", "--tmpfs", "/var/lib", "--tmpfs", "/var/cache"]
        for mount in container["volumeMounts"]:
            folder, path = self.volume(pod, mount["name"]), os.path.realpath(mount["mountPath"])
            if path == "/tmp":  # It would hide the tests' own files.
                env["TMPDIR"] = path = "/run/tmp"
            box += ["--ro-bind" if mount.get("readOnly") else "--bind", folder, path]
        env |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(self.port)}
        env["PATH"] = f"{self.folder / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}"
        with running([*box, *words], own / "log", env=os.environ | env) as process:
            yield Daemon(process, f"http://{address}:8470", own / "log")


@contextmanager
def start_cluster(folder):
    etcd, etcd_peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    cluster, key, ca = Cluster(folder, free_port()), folder / "key", folder / "apiserver.crt"
    run("openssl", "genrsa", "-out", key, 2048)
    (folder / "tokens").write_text("admin-token,admin,1,system:masters\n")
    server = {"server": f"https://127.0.0.1:{cluster.port}", "certificate-authority": str(ca)}
    config = {"apiVersion": "v1", "kind": "Config", "current-context": "test"}
    config["clusters"] = [{"name": "test", "cluster": server}]
    config["users"] = [{"name": "test", "user": {"token": "admin-token"}}]
    config["contexts"] = [{"name": "test", "context": {"cluster": "test", "user": "test"}}]
    cluster.config.touch(0o600)
    cluster.config.write_text(json.dumps(config))
    with ExitStack() as stack:

        def start(program, flags):
            command = [program, *(f"--{name}={value}" for name, value in flags.items())]
            process = stack.enter_context(running(command, folder / f"{program}.log"))
            stack.callback(process.kill)  # The API server would wait for its watches.

        urls = {"listen-client-urls": etcd, "advertise-client-urls": etcd}
        urls |= {"listen-peer-urls": etcd_peers}
        start("etcd", urls | {"data-dir": folder / "etcd", "unsafe-no-fsync": "true"})
        start(
            "kube-apiserver",
            {
                "etcd-servers": etcd,
                "bind-address": "127.0.0.1",
                "advertise-address": "127.0.0.1",
                "secure-port": cluster.port,
                "endpoint-reconciler-type": "none",
                "cert-dir": folder,
                "token-auth-file": folder / "tokens",
                "authorization-mode": "RBAC",
                "service-account-key-file": key,
                "service-account-signing-key-file": key,
                "service-account-issuer": "https://127.0.0.1",
                "disable-admission-plugins": "TaintNodesByCondition",  # No kubelet would lift them.
            },
        )
        wait_until(lambda: ca.exists() and "Serving securely" in _log(folder))
        wait_until(lambda: not cluster.kubectl("get", "--raw=/readyz", check=False).returncode)
        flags = {"kubeconfig": cluster.config, "controllers": CONTROLLERS, "root-ca-file": ca}
        start("kube-controller-manager", flags | {"leader-elect": "false", "secure-port": 0})
        level = {f"pod-security.kubernetes.io/{it}": "restricted" for it in ("enforce", "warn")}
        items = [resource("v1", "Namespace", "team", level), resource("v1", "Namespace", "nodes")]
        items.append(resource("v1", "Namespace", "chat"))  # The guide's.
        for node, zone in ZONES.items():
            items.append(resource("v1", "Node", node, {"topology.kubernetes.io/zone": zone}))
        cluster.create([*items, definition("PodMonitor"), definition("PrometheusRule")])
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield cluster


def _log(folder):
    return (folder / "kube-apiserver.log").read_text()
