"""Extra state comes back as `torch.load` gives it, from one file or from shards."""

import json

import pytest
import torch
from torch import nn

import streamer

pytestmark = pytest.mark.filterwarnings("error::streamer.errors.StreamerWarning")


class Keeper(nn.Module):
    state = None

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def test_it_comes_from_the_shard_that_the_index_names(tmp_path):
    torch.save({"0._extra_state": {"scale": [torch.ones(2)], "step": 2}}, tmp_path / "a.bin")
    torch.save({"0._extra_state": {"step": 1}, "1._extra_state": None}, tmp_path / "b.bin")
    index = {"weight_map": {"0._extra_state": "a.bin", "1._extra_state": "b.bin"}}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    streamer.load_into(model := nn.Sequential(Keeper(), Keeper()), tmp_path)
    assert model[0].state["step"] == 2
    assert torch.equal(model[0].state["scale"][0], torch.ones(2))


def test_it_may_hold_torchs_constants(tmp_path):
    state = [torch.qint8, torch.per_channel_affine, torch.strided, torch.sparse_csr, torch.half]
    torch.save({"_extra_state": state}, path := tmp_path / "m.pt")
    streamer.load_into(model := Keeper(), path)
    assert model.state == torch.load(path, weights_only=True)["_extra_state"]
