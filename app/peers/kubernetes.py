"""A Service's pods, kept up to date from the Kubernetes API's EndpointSlices."""

import json
import logging
import os
import random
import re
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

from ..logs import event

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_SERVICE = re.compile(r"([a-z0-9-]+)(?:\.([a-z0-9-]+)(?:\.svc(?:\..*)?)?)?")
_FIRST_ANSWER_SECONDS = 2.0
_SILENT_SECONDS = 10
_WATCH_SECONDS = 60
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0


class Endpoint(NamedTuple):
    address: str
    port: int | None
    """None if the slice does not say which of its ports the Service's port leads to."""
    pod: str
    zone: str | None
    terminating: bool


def in_pod() -> bool:
    return bool(os.getenv("KUBERNETES_SERVICE_HOST")) and os.path.exists(ACCOUNT / "token")


class ServiceWatch:
    """Lists the slices once, and then hears of their changes, on a thread of its own."""

    def __init__(self, host: str, port: int) -> None:
        self.zone: str | None = None
        """This pod's own, once it has been among the endpoints."""
        self._host, self._port = host, port
        self._own: set[str] = set()
        """This pod's name, and its address."""
        self._endpoints: list[Endpoint] | None = None
        self._falling_back = False
        self._changing = threading.Lock()
        self._answered, self._closed = threading.Event(), threading.Event()
        self._patient_until = time.monotonic() + _FIRST_ANSWER_SECONDS
        if service := _SERVICE.fullmatch(host):
            threading.Thread(target=self._keep_up, args=service.groups(), daemon=True).start()
        else:
            self._fall_back("it is not SERVICE, SERVICE.NAMESPACE or SERVICE.NAMESPACE.svc")

    def endpoints(self) -> list[Endpoint] | None:
        """None means that DNS must do. It waits only in the watch's first seconds."""
        if not self._answered.wait(self._patient_until - time.monotonic()):
            self._fall_back("the API server has not answered yet", unless_answered=True)
        return self._endpoints

    def close(self) -> None:
        """The thread ends with its present request."""
        self._closed.set()

    def _keep_up(self, service: str, namespace: str | None) -> None:
        pause = _PAUSE_SECONDS
        while not self._closed.is_set():
            try:
                for slices in self._changes(service, namespace):
                    self._publish(slices)
                    pause = _PAUSE_SECONDS
            except Exception as error:  # Whatever went wrong, DNS takes over until it works again.
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                self._fall_back(f"cannot read its EndpointSlices: {error}")
            self._closed.wait(pause * random.uniform(0.5, 1))  # A fleet must not return in step.

    def _changes(self, service: str, namespace: str | None) -> Iterator[dict[str, list[Endpoint]]]:
        """Yields the slices after each change, and ends when they must be listed again."""
        own_namespace = (ACCOUNT / "namespace").read_text().strip()
        self._own.add(f"{own_namespace}/{socket.gethostname()}")
        path = f"/apis/discovery.k8s.io/v1/namespaces/{namespace or own_namespace}/endpointslices"
        path += "?" + urlencode({"labelSelector": f"kubernetes.io/service-name={service}"})
        # Version 0 lets the server answer from its cache, which spares etcd a fleet's lists.
        with self._get(f"{path}&resourceVersion=0", _SILENT_SECONDS) as reply:
            listed = json.load(reply)
        version = listed["metadata"]["resourceVersion"]
        slices = {it["metadata"]["name"]: _read(it, self._port) for it in listed["items"] or ()}
        while not self._closed.is_set():
            seconds = random.randint(_WATCH_SECONDS, 2 * _WATCH_SECONDS)
            query = urlencode({"resourceVersion": version, "timeoutSeconds": seconds})
            watch = f"{path}&watch=1&allowWatchBookmarks=true&{query}"
            with self._get(watch, seconds + _SILENT_SECONDS) as reply:
                yield slices  # Only now, or a role that lacks `watch` would flap to DNS and back.
                for change in map(json.loads, reply):
                    kind, item = change["type"], change["object"]
                    if kind == "ERROR":  # As when the server no longer has that version.
                        return
                    version = item["metadata"]["resourceVersion"]
                    if kind == "DELETED":
                        slices.pop(item["metadata"]["name"], None)
                    elif kind != "BOOKMARK":
                        slices[item["metadata"]["name"]] = _read(item, self._port)
                    yield slices
            self._closed.wait(_PAUSE_SECONDS * random.random())

    @contextmanager
    def _get(self, target: str, silent_seconds: float) -> Iterator[HTTPResponse]:
        """Reads the token and the CA each time, since the kubelet replaces them."""
        token = (ACCOUNT / "token").read_text().strip()
        if not token.isprintable():  # http.client would quote it in its error.
            raise ValueError("the service account's token is damaged")
        context = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Older clusters' CAs lack key ids.
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.getenv("KUBERNETES_SERVICE_PORT")
        http = HTTPSConnection(host, int(port or 443), timeout=_SILENT_SECONDS, context=context)
        with closing(http):
            http.request("GET", target, headers={"Authorization": f"Bearer {token}"})
            self._own.add((sock := http.sock).getsockname()[0])
            with http.getresponse() as reply:
                if reply.status != 200:
                    fix = "; let this pod's service account list and watch them"
                    raise HTTPException(f"HTTP {reply.status}{fix if reply.status == 403 else ''}")
                sock.settimeout(silent_seconds)
                yield reply

    def _publish(self, slices: dict[str, list[Endpoint]]) -> None:
        found = [it for endpoints in slices.values() for it in endpoints]
        if not slices:
            return self._fall_back("no Service of that name has EndpointSlices")
        if any(it.port is None for it in found):
            return self._fall_back(f"its pods have several ports, and none is {self._port}")
        own = (it.zone for it in found if it.pod in self._own or it.address in self._own)
        self.zone = next(own, self.zone)
        # A pod with both families counts once, by the IPv4 address that `--host 0.0.0.0` serves.
        by_pod = {it.pod: it for it in sorted(found, key=lambda it: ":" not in it.address)}
        with self._changing:
            if self._endpoints is None:
                event("peers_from_api", peer=self._host)
            self._endpoints = [it for it in by_pod.values() if not it.terminating]
            self._falling_back = False
            self._answered.set()

    def _fall_back(self, reason: str, *, unless_answered: bool = False) -> None:
        with self._changing:
            if unless_answered and self._answered.is_set():
                return
            if not self._falling_back:
                event("peers_from_dns", logging.WARNING, peer=self._host, message=reason)
            self._endpoints, self._falling_back = None, True
            self._answered.set()


def _read(item: dict[str, Any], port: int) -> list[Endpoint]:
    """A slice's endpoints, ready or not. `port` is the one in the peer's URL."""
    if item["addressType"] not in ("IPv4", "IPv6"):
        return []
    ports = [it["port"] for it in item.get("ports") or () if it.get("port")]
    # Nothing translates a headless Service's ports. Another's may lead to a different one.
    headless = "service.kubernetes.io/headless" in item["metadata"].get("labels", ())
    target = port if headless or port in ports or not ports else None if ports[1:] else ports[0]
    endpoints = []
    for it in item.get("endpoints") or ():
        address, pod = it["addresses"][0], it.get("targetRef")
        name = f"{pod.get('namespace')}/{pod.get('name')}" if pod else f"{address} {target}"
        terminating = bool(it.get("conditions", {}).get("terminating"))
        endpoints.append(Endpoint(address, target, name, it.get("zone"), terminating))
    return endpoints
