"""The check of experts, which needs no engine."""

import pytest

from streamer.integrations.engines.experts import missing_expert_tensors


def layer(prefix, *parts):
    return [f"{prefix}.experts.{number}.{part}" for number in range(2) for part in parts]


WHOLE = [name for n in (0, 1) for name in layer(f"layers.{n}", "gate.weight", "up.weight")]


@pytest.mark.parametrize("gone", ["0.experts.1.up", "0.experts.0", "1.experts.1", "nothing"])
def test_a_tensor_or_an_expert(gone):
    lost = [name for name in WHOLE if gone in name]
    assert missing_expert_tensors(set(WHOLE) - set(lost), 2) == lost


def test_one_projection_of_every_expert_in_a_layer():
    lost = layer("layers.1", "up.weight")
    assert missing_expert_tensors(set(WHOLE) - set(lost), 2) == lost


def test_layers_may_differ_in_quantisation_and_towers_in_design():
    packed = layer("layers.2", "gate.packed", "gate.scale", "up.packed", "up.scale")
    assert missing_expert_tensors([*WHOLE, *packed, *layer("vision.0", "fc.weight")], 2) == []


def test_a_draft_model_may_have_fewer_experts_than_the_main_layers():
    draft = ["mtp.0.experts.0.gate.weight"]
    assert missing_expert_tensors([*draft, *WHOLE], 2) == []
    assert missing_expert_tensors([*draft, *layer("layers.0", "up.weight")], 2) == []
    assert missing_expert_tensors([*draft, *WHOLE], 3)[0] == "layers.0.experts.2.gate.weight"
