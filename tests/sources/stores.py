"""Loopback stand-ins for the stores that cannot run here, and Azurite."""

import base64
import hashlib
import hmac
import json
import os
import re
import secrets
import selectors
import socket
from contextlib import contextmanager, suppress
from urllib.parse import parse_qs, quote, urlencode, urlsplit
from xml.sax.saxutils import escape

from tests.rigs import processes
from tests.rigs.origin import Answer, Handler, start_origin

PAGE = 3


def _query(handler):
    return {name: values[0] for name, values in parse_qs(urlsplit(handler.path).query).items()}


class BucketHandler(Handler):
    """The XML API that S3 and GCS share: each folder in the root is a bucket."""

    def answer(self, path):
        query = _query(self)
        if "list-type" in query:
            return Answer(path, self, 0, 200, {}, self._listing(path.strip("/"), query))
        answer = super().answer(path)
        if etag := answer.headers.get("ETag"):
            answer.headers["Last-Modified"] = "Mon, 01 Jan 2024 00:00:00 GMT"
            answer.headers["x-goog-generation"] = etag.strip('"').partition("-")[2]
            if self.headers.get("If-Match", etag) != etag:
                answer.refuse(412)
        return answer

    def _listing(self, bucket, query):
        prefix, first = query.get("prefix", ""), int(query.get("continuation-token", 0))
        folder = self.server.root / bucket / prefix
        files = sorted(folder.iterdir()) if folder.is_dir() else []
        rows = [
            f"<CommonPrefixes><Prefix>{escape(prefix + file.name)}/</Prefix></CommonPrefixes>"
            if file.is_dir()
            else f"<Contents><Key>{escape(prefix + file.name)}</Key><Size>1</Size>"
            "<LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
            for file in files[first : first + PAGE]
        ]
        if first + PAGE < len(files):
            rows.append("<IsTruncated>true</IsTruncated>")
            rows.append(f"<NextContinuationToken>{first + PAGE}</NextContinuationToken>")
        return f"<ListBucketResult>{''.join(rows)}</ListBucketResult>".encode()


def _etag(file):
    data = file.read_bytes()
    if file.suffix == ".json":
        return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    return hashlib.sha256(data).hexdigest()


def _tree_entry(file):
    if file.is_dir():
        return {"type": "directory", "oid": "0" * 40}
    if file.suffix == ".json":
        return {"type": "file", "oid": _etag(file), "size": file.stat().st_size}
    size = file.stat().st_size
    large = {"oid": _etag(file), "size": size, "pointerSize": 130}
    return {"type": "file", "oid": "1" * 40, "size": size, "lfs": large}


class Hub:
    """One repository, whose large files lie on a CDN behind signed URLs."""

    def __init__(self, api, cdn):
        self.api, self.cdn = api, cdn
        self.refs = {}
        self.type, self.id = "models", "org/repo"
        self.token = None
        self.refusal = "GatedRepo"
        """The answer to a request without `token`. A private repository's is `RepoNotFound`."""
        self.signatures = set()
        api.hub = cdn.hub = self

    def commit(self, ref="main"):
        """Move `ref` to a new commit, and return the folder for its files."""
        self.refs[ref] = secrets.token_hex(20)
        folder = self.api.root / self.refs[ref]
        folder.mkdir()
        return folder

    def resolves(self):
        return [answer for answer in self.api.answers if "/resolve/" in answer.path]


class _HubHandler(Handler):
    def answer(self, path):
        hub, answer = self.server.hub, Answer(path, self, 0, 200, {}, b"")
        site = "" if hub.type == "models" else f"/{hub.type}"
        roots = f"/api/{hub.type}|/api/resolve-cache|{site}(?=/{hub.id}/resolve/)"
        route = re.fullmatch(rf"(?:{roots})/{hub.id}/(\w+)/(.*)", path)
        if not route or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            answer.refuse(401, X_Error_Code=hub.refusal if route else "RepoNotFound")
            return answer
        verb, rest = route.groups()
        revision, _, inner = (rest, "", "") if verb == "revision" else rest.partition("/")
        commit = hub.refs.get(revision, revision)
        file = self.server.root / commit / inner
        if not (self.server.root / commit).is_dir():
            answer.refuse(404, X_Error_Code="RevisionNotFound")
        elif verb == "revision":
            answer.body = json.dumps({"id": hub.id, "sha": commit}).encode()
        elif verb == "tree" and file.is_dir():
            self._tree(answer, file, self.server.root / commit)
        elif verb == "tree" or not file.is_file():
            answer.refuse(404, X_Error_Code="EntryNotFound")
        elif verb == "small":
            answer = super().answer(f"/{commit}/{inner}")
            answer.headers |= {"ETag": f'"{_etag(file)}"', "X-Repo-Commit": commit}
        else:
            target = f"/api/resolve-cache/{hub.id}/small/{commit}/{quote(inner)}"
            if file.suffix != ".json":
                # The real signature is bound to the range that was asked for, if any.
                hub.signatures.add((signature := secrets.token_hex(8), self.headers["Range"]))
                target = f"{hub.cdn.url}/{commit}/{quote(inner)}?Signature={signature}"
            linked = {"X_Linked_Etag": f'"{_etag(file)}"', "X_Linked_Size": file.stat().st_size}
            answer.refuse(302, Location=target, X_Repo_Commit=commit, **linked)
        return answer

    def _tree(self, answer, folder, root):
        files, first = sorted(folder.iterdir()), int(_query(self).get("cursor", 0))
        rows = [
            {"path": str(file.relative_to(root)), **_tree_entry(file)}
            for file in files[first : first + PAGE]
        ]
        answer.body = json.dumps(rows).encode()
        if first + PAGE < len(files):
            following = f"{self.server.url}{quote(answer.path)}?cursor={first + PAGE}"
            answer.headers["Link"] = f'<{following}>; rel="next"'


class _CdnHandler(Handler):
    def answer(self, path):
        answer = super().answer(path)
        if (_query(self).get("Signature"), None) not in self.server.hub.signatures:
            answer.refuse(403)
        return answer


@contextmanager
def start_hub(root):
    root.mkdir()
    with start_origin(root, _HubHandler) as api, start_origin(root, _CdnHandler) as cdn:
        # Older releases of huggingface_hub tell the two apart by their hosts alone.
        cdn.url = cdn.url.replace("127.0.0.1", "localhost")
        yield Hub(api, cdn)


class ProxyHandler(Handler):
    """A proxy that leads to loopback whatever the host, on the port that was asked for."""

    def do_CONNECT(self):
        if self._admits():
            self.send_response(200)
            self.end_headers()
            self._relay(int(self.path.rpartition(":")[2]), b"")

    def do_GET(self):
        if self._admits():
            url = urlsplit(self.path)
            del self.headers["Proxy-Authorization"]
            self.headers["Connection"] = "close"
            fields = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
            self._relay(url.port, f"{self.command} {url.path} HTTP/1.1\r\n{fields}\r\n".encode())

    do_HEAD = do_GET

    def _admits(self):
        self.server.answers.append(Answer(self.path, self, 0, 200, {}, b""))
        expected = f"Basic {base64.b64encode(b'user:pr@xy-secret').decode()}"
        if not (admitted := self.headers["Proxy-Authorization"] == expected):
            self.send_error(407)
        return admitted

    def _relay(self, port, first):
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", port)) as server, suppress(OSError):
            server.sendall(first)
            peers = {server: self.connection, self.connection: server}
            with selectors.DefaultSelector() as selector:
                for peer in [server] if first else peers:
                    selector.register(peer, selectors.EVENT_READ)
                while data := (ready := selector.select()[0][0].fileobj).recv(1 << 18):
                    peers[ready].sendall(data)


class Azurite:
    account, container = "streamer", "models"
    key = base64.b64encode(b"streamer-test-key").decode()

    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}/{self.account}"
        self.environment = {
            "AZURE_STORAGE_ACCOUNT_NAME": self.account,
            "AZURE_STORAGE_ACCOUNT_KEY": self.key,
            "AZURE_STORAGE_ENDPOINT": self.url,
        }

    def signature(self):
        """A shared access signature for the whole account."""
        fields = {"sp": "rwlc", "ss": "b", "srt": "sco", "st": "", "se": "2099-01-01T00:00:00Z"}
        text = "\n".join([self.account, *fields.values(), "", "", "2019-12-12", ""])
        digest = hmac.digest(base64.b64decode(self.key), text.encode(), "sha256")
        fields |= {"sv": "2019-12-12", "sig": base64.b64encode(digest).decode()}
        return urlencode({name: value for name, value in fields.items() if value})

    def put(self, path, body=b"", query=""):
        url = urlsplit(self.url)
        target = f"{url.path}/{self.container}{quote(path)}?{query}{self.signature()}"
        headers = {"x-ms-blob-type": "BlockBlob"} if path else {}
        status, reply = processes.call(url.netloc, "PUT", target, body, headers)
        assert status == 201, reply


@contextmanager
def start_azurite(folder):
    port = processes.free_port()
    command = [
        processes.find_program("azurite-blob"),
        "--blobHost",
        "127.0.0.1",
        "--blobPort",
        port,
    ]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{Azurite.account}:{Azurite.key}"}
    with processes.running(command, folder / "log", env=environment, cwd=folder):
        processes.wait_until(lambda: "listens" in (folder / "log").read_text())
        azurite = Azurite(port)
        azurite.put("", query="restype=container&")
        yield azurite
