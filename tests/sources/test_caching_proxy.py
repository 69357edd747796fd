"""Loads through nginx's slice cache, which stands for any proxy that caches ranges."""

import hashlib

import pytest
import torch

import streamer
from tests.conftest import require_program
from tests.rigs.processes import free_port, start_nginx
from tests.rigs.tensors import assert_identical, cast, random_blocks, write_sharded

SLICES = """
    proxy_cache_path slices keys_zone=slices:1m;
    server {{
        listen 127.0.0.1:{port};
        location / {{
            slice 1m; proxy_set_header Range $slice_range; proxy_http_version 1.1;
            proxy_cache slices; proxy_cache_key $uri$is_args$args$slice_range;
            proxy_cache_valid 200 206 1h; proxy_pass {origin};
        }}
    }}"""


@pytest.fixture
def proxy(origin, tmp_path_factory):
    require_program("nginx")

    def tag_strongly(answer):
        tag = hashlib.sha256(answer.headers.get("ETag", "").encode()).hexdigest()
        answer.headers["ETag"] = f'"{tag}"'

    origin.meddle, folder, port = tag_strongly, tmp_path_factory.mktemp("proxy"), free_port()
    with start_nginx(folder, folder, SLICES.format(port=port, origin=origin.url)):
        yield f"http://127.0.0.1:{port}"


@pytest.mark.parametrize("as_forward_proxy", [False, True])
def test_later_loads_take_nothing_from_the_origin(origin, proxy, monkeypatch, as_forward_proxy):
    tensors = random_blocks(6, 3 << 20) | {"bias": torch.rand(1000)}
    write_sharded(tensors, origin.root / "model", 2)
    source = f"{origin.url if as_forward_proxy else proxy}/model"
    if as_forward_proxy:
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
    assert_identical(streamer.load(source), tensors)
    assert origin.served >= 18 << 20
    origin.answers.clear()
    # Other settings cut other ranges, as on a node with another device.
    loaded = streamer.load(source, dtype="bfloat16", config=streamer.Config(chunk_bytes=300_000))
    assert_identical(loaded, cast(tensors, torch.bfloat16))
    assert origin.served == 0
