"""The loader with SGLang's own models: what it loads, and what it refuses."""

import json
import re
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

import streamer
from tests.integrations.reference import edit_config, edit_weights
from tests.rigs.processes import run_python

from .rig import Failed, import_sglang, parameters, save

import_sglang()

LAYER = "model.layers.1"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
VISION = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "in_chans": 3}
FAMILIES = {
    "dense": ("Llama", {}),
    "tied, with biases": ("Qwen2", {"tie_word_embeddings": True}),
    "experts": ("Qwen3Moe", EXPERTS),
    "norms with an offset": ("Gemma2", {"head_dim": 32, "hidden_act": "gelu_pytorch_tanh"}),
    "transposed": ("GPT2", {}),
    "loaded on threads": (
        "DeepseekV3",
        {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        | {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
        | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "q_lora_rank": 32}
        | {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}},
    ),
    "multimodal": (
        "Qwen2VL",
        {"vision_config": VISION} | {"rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}},
    ),
}


def save_family(folder, name):
    family, changes = FAMILIES[name]
    return save(folder, family, **changes)


def remove(folder, pattern):
    names = [it for it in load_file(folder / "model.safetensors") if re.search(pattern, it)]
    assert names
    edit_weights(folder, dict.fromkeys(names))


def quantise(folder):
    changes = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            scale = weight.float().abs().amax(1, keepdim=True) / 127
            changes |= {name: (weight / scale).round().to(torch.int8), f"{name}_scale": scale}
    edit_weights(folder, changes)
    edit_config(folder, quantization_config={"quant_method": "w8a8_int8", "ignore": ["lm_head"]})
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_parameters_are_those_of_the_default_loader(family, tmp_path):
    folder = save_family(tmp_path, family)
    assert parameters(folder) == parameters(folder, "auto")


@pytest.mark.parametrize(
    ("family", "pattern", "named"),
    [
        ("dense", "1.mlp.down_proj", f"{LAYER}.mlp.down_proj.weight"),
        ("dense", "1.input_layernorm", f"{LAYER}.input_layernorm.weight"),
        ("dense", "lm_head", "lm_head.weight"),
        ("dense", "1.self_attn.k_proj", f"{LAYER}.self_attn.k_proj.weight"),
        ("dense", "up_proj", f"{LAYER}.mlp.up_proj.weight"),
        ("tied, with biases", "1.self_attn.v_proj.bias", f"{LAYER}.self_attn.v_proj.bias"),
        ("experts", "1.mlp.experts.2.up_proj", f"{LAYER}.mlp.experts.2.up_proj.weight"),
        ("experts", "experts.3", f"{LAYER}.mlp.experts.3.down_proj.weight"),
        ("loaded on threads", "1.self_attn.q_a_proj", f"{LAYER}.self_attn.fused_qkv_a_proj"),
        ("multimodal", "visual.merger", "visual.merger.ln_q.weight"),
    ],
)
def test_what_is_missing_is_named(family, pattern, named, tmp_path):
    remove(save_family(tmp_path, family), pattern)
    with pytest.raises(Failed, match=f"FormatError: .* is incomplete.*{re.escape(named)}"):
        parameters(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("GPT2", {}, "lacks .*embed_tokens"),
        ("Qwen3", {"head_dim": 32}, "no place for.*q_norm.weight"),
        ("Qwen2", {}, "no place for.*q_proj.bias"),
        ("Llama", {"num_hidden_layers": 3}, "no place for.*layers.2"),
        ("Llama", {"intermediate_size": 256}, "only a part of.*up_proj"),
        ("Llama", {"intermediate_size": 64}, "part of .*down_proj"),
        ("Llama", {"vocab_size": 64}, "failed at '(lm_head|model.embed_tokens).weight'"),
    ],
)
def test_another_architecture_is_refused(family, changes, named, tmp_path):
    other = save(tmp_path / "other", family, **changes)
    shutil.copy(save(tmp_path / "llama") / "config.json", other)
    with pytest.raises(Failed, match=f"FormatError: .*{named}"):
        parameters(other)


def test_narrower_experts_are_not_padded_out(tmp_path):
    save(tmp_path, "Qwen3Moe", **EXPERTS)
    edit_config(tmp_path, moe_intermediate_size=64)
    with pytest.raises(Failed, match=r"part of .*experts\.w2_weight"):
        parameters(tmp_path)


@pytest.mark.parametrize("family", ["dense", "experts"])
def test_a_quantised_model_loads_and_needs_its_scales(family, tmp_path, monkeypatch):
    from sglang.srt.model_loader.loader import DefaultModelLoader

    # The repacking that follows a load needs kernels.
    monkeypatch.setattr(DefaultModelLoader, "postprocess_weights", staticmethod(lambda *_: None))
    quantise(save_family(tmp_path, family))
    assert parameters(tmp_path) == parameters(tmp_path, "auto")
    remove(tmp_path, "1.self_attn.k_proj.weight_scale")
    with pytest.raises(Failed, match=f"{LAYER}.self_attn.k_proj.weight_scale"):
        parameters(tmp_path)


def test_the_check_can_be_waived_and_the_default_loader_has_none(tmp_path):
    remove(save(tmp_path), "model.norm")
    waived = json.dumps({"enable_weights_track": False})
    assert parameters(tmp_path, model_loader_extra_config=waived) == parameters(tmp_path, "auto")


def test_the_settings_name_a_source_and_are_checked(tmp_path):
    first, second = save(tmp_path / "first"), save(tmp_path / "second", seed=1)
    settings = json.dumps({"source": str(second), "config": {"readers": 2}})
    assert parameters(first, model_loader_extra_config=settings) == parameters(second, "auto")
    with pytest.raises(Failed, match=r"OptionError.*unknown key 'sauce'"):
        parameters(first, model_loader_extra_config='{"sauce": ""}')


def test_a_daemon_that_the_settings_name_holds_the_weights(shared_daemon, origin, tmp_path):
    save(tmp_path, hidden_size=128)
    settings = json.dumps({"via": shared_daemon.url})
    assert parameters(f"{origin.url}/", model_loader_extra_config=settings) == parameters(
        tmp_path, "auto"
    )
    assert streamer.Client(shared_daemon.url).models()


def test_an_unsupported_sglang_is_left_alone(tmp_path):
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang/__init__.py").touch()
    script = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        from streamer.integrations.sglang import register
        register()
        print("torch" in sys.modules)
    """
    assert run_python(script, python=sys.executable) == "False\n"
