"""Quantising in flight with torchao equals loading first and quantising after."""

import weakref

import pytest
import torch
import transformers
from accelerate import init_empty_weights
from torch import nn
from torchao.quantization import Int8Tensor, Int8WeightOnlyConfig, PerRow, quantize_

import streamer
from streamer.errors import OptionError
from tests.integrations.reference import edit_config, load_reference, logits
from tests.rigs.tensors import assert_identical, write


def int8(name, tensor):
    return Int8Tensor.from_hp(tensor, PerRow()) if name.endswith("_proj.weight") else tensor


def unpacked(model):
    tensors = {}
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, Int8Tensor):
            tensors |= {f"{name}.qdata": tensor.qdata, f"{name}.scale": tensor.scale}
        else:
            tensors[name] = tensor
    return tensors


def test_smollm(smollm, tmp_path):
    # Its first layers stand for all thirty, which the example quantises.
    layers = ["model.layers.[01].*", "model.embed_tokens.*", "model.norm.*"]
    write(streamer.load(smollm, include=layers), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((smollm / "config.json").read_bytes())
    edit_config(tmp_path, num_hidden_layers=2)
    reference = load_reference(tmp_path)
    config = Int8WeightOnlyConfig(version=2, set_inductor_config=False)
    quantize_(reference, config, lambda module, name: name.endswith("_proj"))
    assert sum(name.endswith(".qdata") for name in unpacked(reference)) == 14
    with init_empty_weights():
        built = transformers.AutoModelForCausalLM.from_config(reference.config).eval()
    streamer.load_into(built, tmp_path, transform=int8)
    expected = logits(reference)
    for model in (built, streamer.from_pretrained(tmp_path, transform=int8)):
        assert_identical(unpacked(model), unpacked(reference))
        assert torch.equal(logits(model), expected)
        assert model.lm_head.weight is model.model.embed_tokens.weight


def test_an_existing_module_sheds_each_weight_as_its_replacement_arrives(tmp_path):
    module = nn.ModuleDict({f"n{n}_proj": nn.Linear(64, 64, bias=False) for n in range(8)})
    state = {name: torch.randn(64, 64) for name in module.state_dict()}
    file = write(state, tmp_path / "model.safetensors")
    old, alive = [weakref.ref(weight) for weight in module.parameters()], []

    def counting(name, tensor):
        alive.append(sum(weight() is not None for weight in old))
        return int8(name, tensor)

    streamer.load_into(module, file, transform=counting)
    assert alive == [8, 7, 6, 5, 4, 3, 2, 1]
    with pytest.raises(OptionError, match=r"Int8Tensor.*pass a transform"):
        streamer.load_into(module, file)
    streamer.load_into(module, file, transform=lambda name, tensor: int8(name, -tensor))
    for name, weight in module.named_parameters():
        assert torch.equal(weight.qdata, int8(name, -state[name]).qdata)
