"""SmolLM2 is bit-identical to safetensors' own reading, by every route."""

from urllib.parse import quote

import pytest
from safetensors.torch import load_file

import streamer
from tests.rigs.processes import start_daemon
from tests.rigs.tensors import assert_identical


@pytest.fixture(params=["disk", "nginx", "minio"])
def source(request, smollm, tmp_path):
    if request.param == "nginx":
        nginx = request.getfixturevalue("nginx")
        (tmp_path / "smol").symlink_to(smollm)
        return f"{nginx.url}/{quote(str(tmp_path.relative_to(nginx.root)))}/smol"
    if request.param == "minio":
        return request.getfixturevalue("minio").upload(smollm, "smol")
    return smollm


def test_directly_and_through_the_daemon(source, smollm, tmp_path):
    expected = load_file(smollm / "model.safetensors")
    assert len(expected) == 272
    assert_identical(streamer.load(source), expected)
    with start_daemon(tmp_path) as daemon:
        client = streamer.Client(daemon.url)
        client.load(source, name="smol", device="cpu")
        assert_identical(client.attach("smol"), expected)
