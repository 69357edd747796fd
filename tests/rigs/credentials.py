"""Tokens and certificates, in folders that change as a mounted Secret does."""

import json
import os
import secrets
import socket
import tempfile
from contextlib import contextmanager
from pathlib import Path

from streamer.protocol import attach as wire
from streamer.protocol.http_client import DirectConnection


def mount(folder, files):
    """As the kubelet: each file is a link through `..data`, which is swapped in one step."""
    folder.mkdir(exist_ok=True)
    version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
    for name, data in files.items():
        (version / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    (folder / "..new").symlink_to(version.name)
    os.replace(folder / "..new", folder / "..data")
    for name in files:
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")


def new_token():
    return secrets.token_hex(16)


def tokens_json(*entries):
    return json.dumps({"version": 1, "tokens": entries})


@contextmanager
def asking(url, token, method, path, body=None):
    """A reply whose body is still to be read. The URL may be `https://` or `unix://`."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    if body is not None:
        body, headers["Content-Type"] = json.dumps(body).encode(), "application/json"
    with DirectConnection(None, url, connect_timeout=60, timeout=60) as connection:
        connection.request(method, path, body, headers)
        with connection.getresponse() as reply:
            yield reply


def ask(url, token, method, path, body=None):
    """As `(status, JSON or bytes)`. Of a stream of events, it gives the first."""
    with asking(url, token, method, path, body) as reply:
        kind = reply.headers.get("Content-Type", "")
        if "event-stream" in kind:
            return reply.status, json.loads(reply.readline().removeprefix(b"data:"))
        data = reply.read()
        return reply.status, json.loads(data) if data and "json" in kind else data


@contextmanager
def attaching(path, token, name, **fields):
    """The first frame that the socket answers with. The lease lasts as long as the body."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path))
        request = {"protocol": 1, "name": name, "token": token, **fields}
        connection.sendall(wire.frame(json.dumps(request).encode()))
        answer = json.loads(wire.receive_frame(connection, fds := []))
        for fd in fds:
            os.close(fd)
        assert len(fds) == ("code" not in answer)
        yield answer
