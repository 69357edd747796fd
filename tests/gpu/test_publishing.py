import pytest
import torch

import streamer
from tests.channels.rig import stepped
from tests.rigs.tensors import assert_identical, random_tensor, small_model


@pytest.mark.parametrize("as_pairs", [False, True])
def test_publishing_from_a_gpu_and_loading_onto_one(tmp_path, as_pairs):
    model, versions = small_model() | {"large": random_tensor((1500, 2049), torch.float32)}, {}
    with streamer.Publisher(tmp_path) as publisher:
        for step in range(3):
            model = stepped(model, step)
            given = {name: it if name == "mask" else it.cuda() for name, it in model.items()}
            given |= {"tied": given["large"], "transposed": given["layers.0.gate"].t()}
            version = publisher.publish(iter(given.items()) if as_pairs else given)
            versions[version] = given
    for version, expected in versions.items():
        got = streamer.load(tmp_path, version=version, device="cuda")
        assert all(tensor.is_cuda for tensor in got.values())
        assert_identical(got, expected)
