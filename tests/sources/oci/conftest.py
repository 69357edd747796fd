import json
import secrets

import pytest

from tests.rigs import registries
from tests.rigs.tensors import write_sharded


@pytest.fixture
def model(tensors, tmp_path):
    write_sharded(tensors, folder := tmp_path / "llama")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


@pytest.fixture
def repository():
    return f"team/{secrets.token_hex(4)}"


@pytest.fixture
def front(registry):
    with registries.start_front(registry) as server:
        yield server


@pytest.fixture
def push(registry, front, repository):
    """Gives the URL that leads through `front`."""
    return lambda package, tag="v1": front.to(registry.push(repository, package, tag))


@pytest.fixture
def docker_config(tmp_path):
    def write(**config):
        (tmp_path / "docker").mkdir(exist_ok=True)
        (tmp_path / "docker/config.json").write_text(json.dumps(config))

    return write
