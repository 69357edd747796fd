import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote

import huggingface_hub.constants  # noqa: F401 (it must read its variables before a test sets them)
import pytest

from streamer import Config
from streamer.runtime.job import Job
from tests.conftest import require_program
from tests.rigs.origin import start_origin
from tests.sources import stores

KINDS = ["disk", "file", "http", "https", "s3", "presigned", "hf", "gs", "az", "sas"]


@pytest.fixture(autouse=True)
def no_accounts(monkeypatch):
    """No store is reached with the user's own settings, or asked for credentials."""
    for name in list(os.environ):
        if name.startswith(("GOOGLE_", "AZURE_", "STORAGE_EMULATOR", "HF_TOKEN", "HF_OIDC")):
            monkeypatch.delenv(name)


@pytest.fixture
def job():
    job = Job(Config())
    yield job
    job.close()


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


@dataclass
class Store:
    """Write files under `folder`, then `publish` them."""

    kind: str
    folder: object
    address: Callable[[str], str]
    upload: Callable[[str, bytes], object] = lambda path, data: None

    @property
    def lists(self):
        return self.kind in ("disk", "file", "s3", "hf", "gs", "az")

    def publish(self, path=""):
        """The source string for `path`."""
        for file in self.folder.rglob("*"):
            if file.is_file():
                self.upload(str(file.relative_to(self.folder)), file.read_bytes())
        return self.address(path)


@pytest.fixture(params=KINDS)
def store(request, tmp_path, monkeypatch):
    kind, need = request.param, request.getfixturevalue
    folder, prefix = tmp_path / "bucket", secrets.token_hex(4)
    folder.mkdir()
    if kind == "disk":
        return Store(kind, folder, lambda path: str(folder / path))
    if kind == "file":
        return Store(kind, folder, lambda path: (folder / path).as_uri())
    if kind in ("http", "https"):
        nginx = need("nginx")
        monkeypatch.setenv("SSL_CERT_FILE", str(nginx.certificate))
        base = nginx.url if kind == "http" else nginx.tls_url
        return Store(
            kind, folder, lambda p: f"{base}/{quote(str((folder / p).relative_to(nginx.root)))}"
        )
    if kind == "hf":
        return Store(kind, need("hub").commit(), lambda path: f"hf://org/repo/{path}")
    if kind == "gs":
        need("buckets")
        return Store(kind, folder, lambda path: f"gs://bucket/{path}")
    if kind in ("az", "sas"):
        azurite = need("azurite")

        def address(path):
            if kind == "az":
                return f"az://models/{prefix}/{path}"
            return f"{azurite.url}/models/{prefix}/{quote(path)}?{azurite.signature()}"

        return Store(kind, folder, address, lambda p, data: azurite.put(f"/{prefix}/{p}", data))
    client = need("minio").client

    def locate(path):
        if kind == "s3":
            return f"s3://models/{prefix}/{path}"
        key = {"Bucket": "models", "Key": f"{prefix}/{path}"}
        return client.generate_presigned_url("get_object", key)

    def upload(path, data):
        client.put_object(Bucket="models", Key=f"{prefix}/{path}", Body=data)

    return Store(kind, folder, locate, upload)
