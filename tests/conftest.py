import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import pytest
import torch
from hypothesis import settings

import streamer
from streamer.units import MiB
from tests.rigs import processes
from tests.rigs.origin import start_origin
from tests.rigs.tensors import random_tensor, small_model, write

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The tests already fill the cores, and torch's idle threads would only spin.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"

# No test may find the user's own accounts, or look for a metadata service.
for variable in [name for name in os.environ if name.startswith(("AWS_", "STREAMER_"))]:
    if not variable.startswith("STREAMER_TESTS_"):
        del os.environ[variable]
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "no_proxy": ",".join(filter(None, ["127.0.0.1,localhost", os.environ.get("no_proxy")])),
}


def missing(what):
    """Skip for want of a server or a model, except in CI, which installs them all."""
    if os.environ.get("STREAMER_TESTS_REQUIRE_ALL"):
        pytest.fail(f"{what} is required")
    pytest.skip(f"{what} is not available")


def require_program(name):
    return processes.find_program(name) or missing(name)


def hub_model(repository):
    """A small model's folder in the Hub cache."""
    from huggingface_hub import snapshot_download

    try:
        wanted = ["model.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]
        return Path(snapshot_download(repository, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except Exception as error:
        return missing(f"{repository} ({type(error).__name__})")


@pytest.fixture(scope="session")
def smollm():
    return hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(params=["disk", "nginx", "minio"])
def smollm_source(request, smollm, tmp_path):
    """SmolLM2's folder, as each kind of source."""
    if request.param == "nginx":
        nginx = request.getfixturevalue("nginx")
        (tmp_path / "smol").symlink_to(smollm)
        return f"{nginx.url}/{quote(str(tmp_path.relative_to(nginx.root)))}/smol"
    if request.param == "minio":
        return request.getfixturevalue("minio").upload(smollm, "smol")
    return smollm


@pytest.fixture
def tensors():
    return small_model()


@pytest.fixture
def checkpoint(tensors, tmp_path):
    return write(tensors, tmp_path / "model.safetensors")


@pytest.fixture
def origin(tmp_path):
    """Serves `tmp_path`."""
    with start_origin(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def nginx(tmp_path_factory):
    """Serves every test's `tmp_path`."""
    require_program("nginx")
    require_program("openssl")
    folder = tmp_path_factory.mktemp("nginx")
    with processes.start_nginx(folder, tmp_path_factory.getbasetemp()) as server:
        yield server


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    require_program("minio")
    folder = tmp_path_factory.mktemp("minio")
    with processes.start_minio(folder) as server:
        yield server
    shutil.rmtree(folder)


@pytest.fixture
def minio(minio_server, monkeypatch):
    """MinIO, with this process set up to use it."""
    for name, value in minio_server.environment.items():
        monkeypatch.setenv(name, value)
    return minio_server


@pytest.fixture(scope="session")
def shared_daemon(tmp_path_factory):
    with processes.start_daemon(tmp_path_factory.mktemp("daemon")) as running:
        yield running


@pytest.fixture
def daemon(shared_daemon):
    """A daemon that holds no model."""
    yield shared_daemon
    client = streamer.Client(shared_daemon.url)
    for model_id in {model.id for model in client.models()}:
        client.unload(model_id, force=True)


@pytest.fixture
def client(daemon):
    return streamer.Client(daemon.url)


@pytest.fixture
def start(tmp_path):
    """Starts daemons of the test's own, each as `(daemon, client)`."""
    with ExitStack() as stack:

        def start(*flags, **options):
            daemon = stack.enter_context(processes.start_daemon(tmp_path, *flags, **options))
            return daemon, streamer.Client(daemon.url)

        yield start


@pytest.fixture
def sized(tmp_path):
    """Writes `NAME.safetensors` with exactly so many MiB of weights, as `(path, tensors)`."""

    def sized(name, mebibytes, seed=None):
        seed = sum(name.encode()) if seed is None else seed
        tensors = {"w": random_tensor((mebibytes * MiB,), torch.uint8, seed)}
        return write(tensors, tmp_path / f"{name}.safetensors"), tensors

    return sized
