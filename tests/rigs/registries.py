"""A real registry on loopback, a server for its tokens, and ways to pack and push a model."""

import base64
import gzip
import hashlib
import http.client
import io
import json
import os
import secrets
import subprocess
import tarfile
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import zstandard

from tests.rigs import processes
from tests.rigs.origin import Answer, Handler, start_origin

USER, PASSWORD, REFRESH_TOKEN = "reader", "registry-secret", "refresh-secret"
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
IMAGE = "application/vnd.oci.image.config.v1+json"
TAR = "application/vnd.oci.image.layer.v1.tar"
TITLE, FILEPATH = "org.opencontainers.image.title", "org.cncf.model.filepath"
COMPRESS = {
    "": lambda data: data,
    "+gzip": lambda data: gzip.compress(data, 1, mtime=0),
    "+zstd": lambda data: zstandard.compress(data, 1),
}


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


@dataclass
class Blob:
    data: bytes
    type: str = TAR
    notes: dict = field(default_factory=dict)

    @property
    def descriptor(self):
        fields = {"mediaType": self.type, "digest": digest_of(self.data), "size": len(self.data)}
        return fields | ({"annotations": self.notes} if self.notes else {})


@dataclass
class Package:
    layers: list
    config_type: str = IMAGE

    @property
    def config(self):
        return Blob(b"{}", self.config_type)

    @property
    def manifest(self):
        layers = [it.descriptor for it in self.layers]
        fields = {"schemaVersion": 2, "mediaType": MANIFEST, "config": self.config.descriptor}
        return json.dumps(fields | {"layers": layers}).encode()


def files_in(folder, prefix=""):
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {f"{prefix}{path.relative_to(folder)}": path.read_bytes() for path in paths}


def tar_of(files, format=tarfile.PAX_FORMAT):
    """Each value is a file's bytes, `None` for a folder, or a link's type and target."""
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", format=format) as archive:
        for path, content in files.items():
            info = tarfile.TarInfo(path)
            if isinstance(content, bytes):
                info.size = len(content)
            else:
                info.type, info.linkname = content or (tarfile.DIRTYPE, "")
            archive.addfile(info, io.BytesIO(content) if info.size else None)
    return data.getvalue()


def layer(files, compression=""):
    return Blob(COMPRESS[compression](tar_of(files)), TAR + compression)


def as_artifact(folder):
    """As `oras push` packs files."""
    layers = [Blob(data, TAR, {TITLE: path}) for path, data in files_in(folder).items()]
    return Package(layers, "application/vnd.oci.empty.v1+json")


def as_image(folder, prefix="", compression=""):
    base = layer({"bin/sh": b"#!", "etc/udev/hwdb.bin": b"?", "usr/lib/site-packages/a.pth": b""})
    return Package([base, layer(files_in(folder, prefix), compression)])


def as_modelpack(folder, kind):
    """`kind` is `raw`, `tar`, `tar+gzip` or `tar+zstd`."""
    layers = []
    for path, data in files_in(folder).items():
        packed = data if kind == "raw" else COMPRESS[kind[3:]](tar_of({"./": None, path: data}))
        role = "weight.config" if path.endswith(".json") else "weight"
        layers.append(
            Blob(packed, f"application/vnd.cncf.model.{role}.v1.{kind}", {FILEPATH: path})
        )
    return Package(layers, "application/vnd.cncf.model.config.v1+json")


@dataclass
class Registry:
    host: str
    storage: Path

    def push(self, repository, package, tag="v1"):
        """Returns its `oci://` URL."""
        for blob in [package.config, *package.layers]:
            digest = digest_of(blob.data)
            if self._call("HEAD", f"/v2/{repository}/blobs/{digest}").status != 200:
                upload = self._call("POST", f"/v2/{repository}/blobs/uploads/").headers["Location"]
                assert self._call("PUT", f"{upload}&digest={digest}", blob.data).status == 201
        return self.put_manifest(repository, package.manifest, MANIFEST, tag)

    def put_manifest(self, repository, data, kind, tag="v1"):
        reply = self._call("PUT", f"/v2/{repository}/manifests/{tag}", data, {"Content-Type": kind})
        assert reply.status == 201
        return f"oci://{self.host}/{repository}:{tag}"

    def oras(self, verb, reference, *arguments, cwd):
        """Runs the real tool, with none of the user's settings."""
        command = [processes.find_program("oras"), verb, "--plain-http", f"{self.host}/{reference}"]
        environment = os.environ | {"DOCKER_CONFIG": str(self.storage.parent / "docker")}
        done = subprocess.run([*command, *arguments], cwd=cwd, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr
        return f"oci://{self.host}/{reference}"

    def stored(self, data):
        """The file in which the registry keeps a blob."""
        digest = hashlib.sha256(data).hexdigest()
        return self.storage / f"docker/registry/v2/blobs/sha256/{digest[:2]}/{digest}/data"

    def _call(self, method, url, body=None, headers=None):
        with closing(http.client.HTTPConnection(self.host, timeout=60)) as connection:
            connection.request(method, url, body, headers or {})
            (reply := connection.getresponse()).read()
            return reply


@contextmanager
def start_registry(folder, storage=None, auth=None, tls=None):
    """`auth` and `tls` are those parts of its configuration."""
    host, storage = f"127.0.0.1:{processes.free_port()}", storage or folder / "data"
    config = {
        "version": "0.1",
        "log": {"level": "info", "accesslog": {"disabled": True}},
        "storage": {"filesystem": {"rootdirectory": str(storage)}},
        "http": {"addr": host, "secret": "test"} | ({"tls": tls} if tls else {}),
    } | ({"auth": auth} if auth else {})
    (folder / "config.yml").write_text(json.dumps(config))
    command = [processes.find_program("docker-registry"), "serve", folder / "config.yml"]
    with processes.running(command, log := folder / "log") as process:

        def listens():
            assert process.poll() is None, log.read_text()
            return "listening on" in log.read_text()

        processes.wait_until(listens)
        yield Registry(host, storage)


def htpasswd(folder):
    import bcrypt

    hashed = bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)).decode()  # It runs per request.
    (folder / "htpasswd").write_text(f"{USER}:{hashed}\n")
    return {"htpasswd": {"realm": "127.0.0.1", "path": str(folder / "htpasswd")}}


class _TokenHandler(Handler):
    """Anyone may pull from `public/`, and the user may do anything."""

    do_POST = Handler.do_GET

    def answer(self, path):
        import jwt

        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        query, given = parse_qs(body or urlsplit(self.path).query), self.headers["Authorization"]
        is_user = given == f"Basic {BASIC}" or query.get("refresh_token") == [REFRESH_TOKEN]
        if (given or body) and not is_user:
            return Answer(path, self, 0, 401, {}, b"")
        access = [
            {"type": kind, "name": name, "actions": actions.split(",") if is_user else ["pull"]}
            for kind, name, actions in (
                it.split(":") for it in " ".join(query.get("scope", ())).split()
            )
            if is_user or name.startswith("public/")
        ]
        now, folder = int(time.time()), self.server.root
        claims = {"iss": "tests", "aud": query["service"][0], "access": access}
        claims |= {"nbf": now - 60, "exp": now + 600, "jti": secrets.token_hex(8)}
        chain = {"x5c": ["".join((folder / "cert.pem").read_text().splitlines()[1:-1])]}
        token = jwt.encode(claims, (folder / "key.pem").read_text(), "ES256", chain)
        reply = {"access_token" if body else "token": token}
        return Answer(path, self, 0, 200, {}, json.dumps(reply).encode())


@contextmanager
def start_token_server(folder):
    """Its `auth` is what a registry needs to trust it."""
    processes.make_certificate(folder)
    with start_origin(folder, _TokenHandler) as server:
        settings = {"realm": f"{server.url}/token", "service": "registry", "issuer": "tests"}
        server.auth = {"token": settings | {"rootcertbundle": str(folder / "cert.pem")}}
        yield server


class _FrontHandler(Handler):
    def answer(self, path):
        with closing(http.client.HTTPConnection(self.server.behind, timeout=60)) as connection:
            connection.request("GET", self.path, headers=dict(self.headers))
            reply = connection.getresponse()
            start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
            headers = {k: it for k, it in reply.getheaders() if k != "Content-Length"}
            return Answer(path, self, start, reply.status, headers, reply.read())


@contextmanager
def start_front(registry):
    """An `Origin` that passes requests on to a registry, to count them and to meddle."""
    with start_origin(None, _FrontHandler) as front:
        front.behind, front.host = registry.host, front.url.removeprefix("http://")
        front.to = lambda url: url.replace(registry.host, front.host)
        yield front
