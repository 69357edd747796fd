import os
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from urllib.parse import quote

import huggingface_hub.constants  # noqa: F401 (it must read its variables before a test sets them)
import pytest

from streamer import Config
from streamer.runtime.job import Job
from streamer.sources import SCHEMES, Scheme
from streamer.sources.cache import Locator
from tests.conftest import require_program
from tests.rigs import file_servers, registries
from tests.rigs.origin import start_origin
from tests.sources import stores


@pytest.fixture(autouse=True)
def no_accounts(monkeypatch, tmp_path):
    """No store is reached with the user's own settings, or asked for credentials."""
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    monkeypatch.delenv("REGISTRY_AUTH_FILE", raising=False)
    for name in list(os.environ):
        if name.startswith(("GOOGLE_", "AZURE_", "STORAGE_EMULATOR", "HF_TOKEN", "HF_OIDC")):
            monkeypatch.delenv(name)


@pytest.fixture
def job():
    job = Job(Config())
    yield job
    job.close()


@pytest.fixture
def sleeps(monkeypatch):
    """The backoffs that a load asks for, which are not waited out."""
    asked = []
    monkeypatch.setattr(Job, "sleep", lambda _, seconds: asked.append(seconds))
    return asked


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with stores.start_hub(tmp_path / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.api.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        yield hub


@pytest.fixture
def buckets(tmp_path, monkeypatch):
    """Serves each folder in `tmp_path` as a public bucket, by `s3://` and by `gs://`."""
    with start_origin(tmp_path, stores.BucketHandler) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield server


@pytest.fixture(scope="session")
def azurite_server(tmp_path_factory):
    require_program("azurite-blob")
    with stores.start_azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server


@pytest.fixture
def azurite(azurite_server, monkeypatch):
    for name, value in azurite_server.environment.items():
        monkeypatch.setenv(name, value)
    return azurite_server


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    """A real registry that needs no login."""
    require_program("docker-registry")
    with registries.start_registry(tmp_path_factory.mktemp("registry")) as server:
        yield server


@pytest.fixture(scope="session")
def ftp(tmp_path_factory):
    """Serves every test's `tmp_path`, under its own path."""
    with file_servers.start_ftp(
        tmp_path_factory.mktemp("ftp"), tmp_path_factory.getbasetemp()
    ) as it:
        yield it


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Adds `toy://`, by the one line that any new scheme takes."""
    monkeypatch.setitem(SCHEMES, "toy", Scheme("tests.sources.toy:ToyLocation", ("TOY_",)))
    monkeypatch.setenv("TOY_URL", str(tmp_path))


@dataclass
class Store:
    """Write files under `folder`, then `publish` them."""

    folder: Path
    address: Callable[[str], str]
    upload: Callable[[str, bytes], object] = lambda path, data: None
    remote: bool = True
    lists: bool = True
    config: Config = field(default_factory=Config)

    def publish(self, path=""):
        """The source string for `path`."""
        for file in self.folder.rglob("*"):
            if file.is_file():
                self.upload(str(file.relative_to(self.folder)), file.read_bytes())
        return self.address(path)

    def locate(self, job, path):
        """As a load does it: through the cache, if the job has one."""
        source = self.publish(path)
        return Locator(job, [source]).locate(source)


def on_disk(need, folder, spell=str):
    return Store(folder, lambda path: spell(folder / path), remote=False)


def on_nginx(need, folder, tls=False):
    nginx = need("nginx")
    need("monkeypatch").setenv("SSL_CERT_FILE", str(nginx.certificate))
    base, inner = nginx.tls_url if tls else nginx.url, folder.relative_to(nginx.root)
    return Store(folder, lambda path: f"{base}/{quote(str(inner / path))}", lists=False)


def on_minio(need, folder, signed=False):
    client, prefix = need("minio").client, secrets.token_hex(4)

    def upload(path, data):
        client.put_object(Bucket="models", Key=f"{prefix}/{path}", Body=data)

    def address(path):
        if not signed:
            return f"s3://models/{prefix}/{path}"
        key = {"Bucket": "models", "Key": f"{prefix}/{path}"}
        return client.generate_presigned_url("get_object", key)

    return Store(folder, address, upload, lists=not signed)


def on_azurite(need, folder, signed=False):
    azurite, prefix = need("azurite"), secrets.token_hex(4)

    def upload(path, data):
        azurite.put(f"/{prefix}/{path}", data)

    def address(path):
        if not signed:
            return f"az://models/{prefix}/{path}"
        return f"{azurite.url}/models/{prefix}/{quote(path)}?{azurite.signature()}"

    return Store(folder, address, upload, lists=not signed)


def on_hub(need, folder):
    return Store(need("hub").commit(), lambda path: f"hf://org/repo/{path}")


def on_registry(need, folder, pack):
    registry, repository = need("registry"), f"models/{secrets.token_hex(4)}"
    return Store(folder, lambda path: f"{registry.push(repository, pack(folder))}/{path}")


def on_ftp(need, folder):
    ftp = need("ftp")

    def backdate(path, _):
        """A file of this second would be waited for."""
        status = (folder / path).stat()
        if status.st_mtime > time.time() - 60:
            os.utime(folder / path, ns=(0, status.st_mtime_ns - 3600 * 10**9))

    return Store(folder, lambda path: f"{ftp.url(folder)}/{path}", backdate)


def in_bucket(need, folder, scheme, fixture):
    need(fixture)
    return Store(folder, lambda path: f"{scheme}://{folder.name}/{path}")


def cached(need, folder, origin):
    return replace(STORES[origin](need, folder), config=Config(cache_dir=folder.parent / "cache"))


# Each takes `request.getfixturevalue` and an empty folder. A line here runs the whole contract.
STORES = {
    "disk": on_disk,
    "file": partial(on_disk, spell=Path.as_uri),
    "http": on_nginx,
    "https": partial(on_nginx, tls=True),
    "s3": on_minio,
    "presigned": partial(on_minio, signed=True),
    "hf": on_hub,
    "gs": partial(in_bucket, scheme="gs", fixture="buckets"),
    "az": on_azurite,
    "sas": partial(on_azurite, signed=True),
    "oci": partial(on_registry, pack=registries.as_artifact),
    "oci-image": partial(on_registry, pack=registries.as_image),
    "fsspec": on_ftp,
    "toy": partial(in_bucket, scheme="toy", fixture="toy"),
    "cached-http": partial(cached, origin="http"),
    "cached-gs": partial(cached, origin="gs"),
    "cached-oci": partial(cached, origin="oci-image"),
    "cached-toy": partial(cached, origin="toy"),
}


def make_store(need, kind):
    folder = need("tmp_path") / "bucket"
    folder.mkdir()
    return STORES[kind](need, folder)


@pytest.fixture(params=STORES)
def store(request):
    return make_store(request.getfixturevalue, request.param)
