"""Members from an API server that misbehaves on demand. tests/cluster has the real one."""

import json
import queue
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest

from streamer.config import Config
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import open_job
from streamer_app.peers import kubernetes, members
from tests.conftest import require_program
from tests.rigs.endpoints import endpoint, endpoint_slice
from tests.rigs.processes import free_port, make_certificate, wait_until

DNS = {"from-dns port 8470": True}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        api, url = self.server.api, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        api.requests.append(query | {"path": url.path, "token": self.headers["Authorization"]})
        api.awake.wait()
        self.send_response(api.statuses["watch" in query])
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        listed = [api.junk or {"metadata": {"resourceVersion": "1"}, "items": api.slices}]
        watching = "watch" in query and api.statuses[1] == 200
        for item in iter(api.changes.get, None) if watching else listed:
            line = json.dumps(item).encode() + b"\n"
            self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


@pytest.fixture
def api(tmp_path, monkeypatch):
    require_program("openssl")
    make_certificate(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    (tmp_path / "cert.pem").rename(tmp_path / "ca.crt")
    (tmp_path / "token").write_text("first\n")
    (tmp_path / "namespace").write_text("team")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.handle_error = lambda *_: None
    server.api = api = SimpleNamespace(requests=[], events=[], statuses=[200, 200], junk=None)
    api.slices = [endpoint_slice("a", [endpoint(1)])]
    api.changes, api.awake, watches = queue.Queue(), threading.Event(), []
    api.awake.set()
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.server_port))
    monkeypatch.setattr(kubernetes, "ACCOUNT", tmp_path)
    monkeypatch.setattr(kubernetes, "_FIRST_ANSWER_SECONDS", 50)
    monkeypatch.setattr(kubernetes, "_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(kubernetes, "event", lambda *kind, **it: api.events.append((kind[0], it)))
    monkeypatch.setattr(members, "peers_at", lambda url: [members.Peer(url, "from-dns")])
    before = set(threading.enumerate())

    def finder(url="http://peers:8470"):
        group = members.Members([url])
        watches.extend(group._watches.values())

        async def find():
            async with open_job(Config()) as job:
                return {str(peer): peer.near for peer in await group.find(job)}

        return lambda: run_blocking(find())

    api.finder = finder
    yield api
    for watch in watches:
        watch.close()
    api.awake.set()
    for _ in range(4):
        api.changes.put(None)
    for thread in set(threading.enumerate()) - before:
        if thread.name.endswith("(_keep_up)"):
            thread.join()
    server.shutdown()
    server.server_close()


def at(*numbers, port=8470):
    return {f"10.77.0.{number} port {port}": True for number in numbers}


def change(kind, name, *numbers, version="2"):
    item = endpoint_slice(name, [endpoint(number) for number in numbers])
    item["metadata"]["resourceVersion"] = version
    return {"type": kind, "object": item}


def test_members_and_their_zones(api):
    own = endpoint(1, zone="a", pod=socket.gethostname())
    others = [endpoint(2, zone="a", ready=False), endpoint(3, zone="b"), endpoint(4)]
    api.slices = [
        endpoint_slice("a", [own, *others, endpoint(5, zone="a", terminating=True)]),
        endpoint_slice("again", [endpoint(2, zone="a")]),
        endpoint_slice("six", [endpoint(2) | {"addresses": ["fd00::2"]}]) | {"addressType": "IPv6"},
        endpoint_slice("empty", None) | {"ports": None},
    ]
    assert api.finder()() == at(1, 2, 4) | {"10.77.0.3 port 8470": False}


def test_all_are_near_to_a_pod_of_unknown_zone(api):
    api.slices = [endpoint_slice("a", [endpoint(1, zone="a"), endpoint(2, zone="b")])]
    assert api.finder()() == at(1, 2)


@pytest.mark.parametrize(
    ("ports", "headless", "expected"),
    [
        ([9000], True, at(1)),
        ([9000], False, at(1, port=9000)),
        ([9000, 8470], False, at(1)),
        ([9000, 9001], False, DNS),
    ],
)
def test_ports(api, ports, headless, expected):
    api.slices = [endpoint_slice("a", [endpoint(1)], ports=ports, headless=headless)]
    assert api.finder()() == expected


@pytest.mark.parametrize(
    ("host", "namespace"),
    [("peers", "team"), ("Peers.b", "b"), ("peers.b.svc", "b"), ("peers.b.svc.my.zone.", "b")],
)
def test_forms_of_a_name(api, host, namespace):
    assert api.finder(f"http://{host}:8470")() == at(1)
    assert api.requests[0]["path"].endswith(f"/namespaces/{namespace}/endpointslices")
    assert api.requests[0]["labelSelector"] == "kubernetes.io/service-name=peers"


@pytest.mark.parametrize(
    ("host", "lines"), [("10.0.0.1", 0), ("[::1]", 0), ("localhost", 0), ("pod.peers.b.svc", 1)]
)
def test_other_hosts_are_not_asked_about(api, host, lines):
    assert api.finder(f"http://{host}:8470")() == DNS
    assert (api.requests, len(api.events)) == ([], lines)


def test_outside_a_pod(api, tmp_path):
    (tmp_path / "token").unlink()
    assert (api.finder()(), api.requests, api.events) == (DNS, [], [])


def test_it_lists_once_and_watches_with_the_newest_token(api, tmp_path):
    find = api.finder()
    assert find() == at(1)
    api.changes.put(change("ADDED", "b", 2, 3))
    wait_until(lambda: find() == at(1, 2, 3))
    (tmp_path / "token").write_text("second")
    for item in change("BOOKMARK", "", version="7"), None, change("DELETED", "a", 1):
        api.changes.put(item)
    wait_until(lambda: find() == at(2, 3))
    assert [("watch" in it, it["resourceVersion"], it["token"]) for it in api.requests] == [
        (False, "0", "Bearer first"),
        (True, "1", "Bearer first"),
        (True, "7", "Bearer second"),
    ]


def test_an_expired_version_is_listed_again(api):
    find = api.finder()
    assert find() == at(1)
    api.slices = [endpoint_slice("b", [endpoint(2)])]
    api.changes.put({"type": "ERROR", "object": {"code": 410}})
    wait_until(lambda: find() == at(2))
    assert [kind for kind, _ in api.events] == ["peers_from_api"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"statuses": [403, 403]}, "list and watch"),
        ({"statuses": [200, 403]}, "list and watch"),
        ({"statuses": [429, 200]}, "HTTP 429"),
        ({"junk": ["junk"]}, "cannot read"),
    ],
)
def test_a_refusal_is_logged_once_and_outlived(api, fault, words):
    vars(api).update(fault)
    find = api.finder()
    wait_until(lambda: len(api.requests) > 4)
    assert find() == DNS
    [(kind, fields)] = api.events
    assert kind == "peers_from_dns" and words in fields["message"]
    api.statuses, api.junk = [200, 200], None
    wait_until(lambda: find() == at(1))


def test_a_service_that_comes_later(api):
    api.slices = []
    find = api.finder()
    assert find() == DNS and "no Service" in api.events[0][1]["message"]
    api.changes.put(change("ADDED", "a", 1))
    wait_until(lambda: find() == at(1))


def test_a_frozen_server_holds_no_load_up(api, monkeypatch):
    monkeypatch.setattr(kubernetes, "_FIRST_ANSWER_SECONDS", 0.05)
    api.awake.clear()
    find = api.finder()
    assert (find(), find(), len(api.events)) == (DNS, DNS, 1)
    api.awake.set()
    wait_until(lambda: find() == at(1))


def test_a_dead_server(api, monkeypatch):
    find = api.finder()
    assert find() == at(1)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(free_port()))
    api.changes.put(None)
    wait_until(lambda: find() == DNS)


def test_a_server_that_the_ca_does_not_vouch_for_gets_no_token(api, tmp_path):
    make_certificate(tmp_path)
    (tmp_path / "cert.pem").replace(tmp_path / "ca.crt")
    assert (api.finder()(), api.requests) == (DNS, [])
