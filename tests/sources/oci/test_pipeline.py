"""What a registry and a store of fsspec's get from the pipeline."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import streamer
from streamer.errors import NotAllowedError, OptionError
from streamer_app.loading.allow import AllowGuard
from tests.app.cli.test_without_torch import PROGRAM
from tests.app.loading.test_allow import allows
from tests.app.running.conftest import run  # noqa: F401 (a fixture)
from tests.rigs.daemons import files_of
from tests.rigs.file_servers import PASSWORD
from tests.rigs.processes import free_port
from tests.rigs.registries import as_artifact, as_image
from tests.rigs.tensors import assert_identical, random_blocks, write

DIGEST = f"sha256:{'0' * 64}"


@pytest.fixture
def on_ftp(ftp, model):
    for path in model.iterdir():
        os.utime(path, (1, 1))
    return ftp.url(model)


@pytest.mark.parametrize(
    ("prefix", "inside", "outside"),
    [
        ("r.test", ["R.test/a", f"r.test/a/b@{DIGEST}/c"], ["r.test:1/a", "r.test.b.test/a"]),
        ("r.test/a/", ["r.test/a", "r.test/a:v1/x", "r.test/a/b"], ["r.test/ab", "r.test/b:v1/a"]),
        ("r.test/a:v1", ["r.test/a:v1/x"], ["r.test/a", "r.test/a/b:v1", f"r.test/a:v1@{DIGEST}"]),
        ("r.test/a:latest", ["r.test/a"], ["r.test/a/latest"]),
        (f"r.test/a@{DIGEST}", [f"r.test/a:v1@{DIGEST}/x"], ["r.test/a:v1"]),
        ("docker.io/ai", ["index.docker.io/ai/m"], ["docker.io/other/m"]),
    ],
)
def test_allow(prefix, inside, outside):
    assert [it for it in inside + outside if allows(f"oci://{prefix}", f"oci://{it}")] == inside


@pytest.mark.parametrize("prefix", ["oci://", "oci://r.test/a:v1/models", "oci://me:pw@r.test"])
def test_a_bad_prefix(prefix):
    with pytest.raises(OptionError):
        AllowGuard([prefix])


def test_daemons_without_torch(start, push, front, model, tensors, ftp, on_ftp, tmp_path):
    ports = [free_port(), free_port()]
    flags = [word for port in ports for word in ("--peer", f"http://127.0.0.1:{port}")]
    flags += ["--allow", f"oci://{front.host}/team", "--allow", ftp.url(model, "")]
    with ThreadPoolExecutor(2) as pool:
        started = list(pool.map(lambda it: start(*flags, "--port", it, program=PROGRAM), ports))
    (daemon, client), (_, other) = started

    for source in (push(as_image(model, "models/")), on_ftp):
        assert client.load(source, name="m", verify=source != on_ftp).verified == (source != on_ftp)
        assert_identical(streamer.load("streamer://m", via=client), tensors)
        assert files_of(client, "m") == {"config.json": (model / "config.json").read_bytes()}
    for source in (ftp.url(tmp_path), f"local://{model}", f"oci://{front.host}/other"):
        with pytest.raises(NotAllowedError):
            client.load(source)
    assert PASSWORD not in daemon.log.read_text() + str(daemon.call("GET", "/models"))

    write(large := random_blocks(2, 2 << 20), tmp_path / "large/model.safetensors")
    client.load(url := push(as_artifact(tmp_path / "large")))
    front.answers.clear()
    other.load(url, name="m")
    assert_identical(streamer.load("streamer://m", via=other), large)
    assert front.served < 1 << 20  # The peer gave the tensors.


def test_run(run, push, model, tensors, on_ftp):  # noqa: F811
    for source in (push(as_artifact(model), "latest").removesuffix(":latest"), on_ftp):
        running = run(source)
        with streamer.open(running.folder) as checkpoint:
            assert checkpoint.info.format == "resident"
            assert_identical(dict(checkpoint.stream(checkpoint.info.tensors)), tensors)
        assert not running.finish()


@pytest.mark.filterwarnings("ignore:.*slow pass")
def test_from_pretrained(push, front, ftp, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setenv("STREAMER_FOLDER_ROOT", str(tmp_path / "folders"))
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=512, **sizes)
    torch.manual_seed(0)
    (saved := transformers.LlamaForCausalLM(config)).save_pretrained(folder := tmp_path / "m")
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    package = as_image(folder, "models/", "+gzip")
    for source in (push(package), ftp.url(folder)):
        assert_identical(streamer.from_pretrained(source).state_dict(), saved.state_dict())
    assert front.served == len(package.manifest) + sum(len(it.data) for it in package.layers)
