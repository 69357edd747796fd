"""Small checkpoints of each kind that vLLM loads in a way of its own."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file

from tests.integrations.reference import edit_config, edit_weights, save_tiny
from tests.rigs.tensors import write

TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 128}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2}
VISION = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8, "num_channels": 3}


def weights_of(folder):
    return {name: it.clone() for name, it in load_file(folder / "model.safetensors").items()}


def dense(folder, family="Mistral", **changes):
    """Norms and biases are random too, so that one that was never loaded shows."""
    save_tiny(folder, family, **TEXT | changes)
    edit_weights(folder, {name: torch.randn_like(it) for name, it in weights_of(folder).items()})
    return folder


def llama(folder):
    """vLLM builds this one from transformers' own code."""
    return dense(folder, "Llama")


def moe(folder, **changes):
    return dense(folder, "Mixtral", num_local_experts=4, **changes)


def tied(folder):
    return dense(folder, "Qwen3", tie_word_embeddings=True, head_dim=32)


def own_head(folder):
    """Its config says that the head is tied, and it is not."""
    edit_config(dense(folder), tie_word_embeddings=True)
    return folder


def multimodal(folder):
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**TEXT, architectures=["LlamaForCausalLM"]),
        vision_config=transformers.CLIPVisionConfig(**VISION, hidden_act="relu"),
        image_token_index=5,
        vision_feature_layer=-1,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # vLLM knows the tower by the names that it has on the Hub.
    tower = re.compile(r"^vision_tower\.(?!vision_model)")
    named = {tower.sub(r"\g<0>vision_model.", name): it for name, it in weights_of(folder).items()}
    write(named, folder / "model.safetensors", {"format": "pt"})
    return folder


def mistral(folder):
    """Pixtral, in Mistral's own layout. vLLM's class for it does not report what it loads."""
    square, norm, up, down = (64, 64), (64,), (96, 64), (64, 96)
    layer = {f"attention.w{it}": square for it in "qkvo"} | {"attention_norm": norm}
    layer |= {"feed_forward.w1": up, "feed_forward.w2": down, "feed_forward.w3": up}
    layer |= {"ffn_norm": norm}
    stacks = ["layers.0", "layers.1", "vision_encoder.transformer.layers.0"]
    shapes = {f"{stack}.{name}": shape for stack in stacks for name, shape in layer.items()}
    shapes |= {"tok_embeddings": (128, 64), "output": (128, 64), "norm": norm}
    shapes |= {"vision_encoder.patch_conv": (64, 3, 8, 8), "vision_encoder.ln_pre": norm}
    shapes |= {f"vision_language_adapter.w_{it}": square for it in ("in", "out")}
    tensors = {f"{name}.weight": torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    write(tensors, folder / "consolidated.safetensors")
    vision = VISION | {"rope_theta": 1e4, "image_token_id": 5, "adapter_bias": False}
    params = {"dim": 64, "n_layers": 2, "head_dim": 32, "hidden_dim": 96, "n_heads": 2}
    params |= {"n_kv_heads": 2, "rope_theta": 1e4, "norm_eps": 1e-5, "vocab_size": 128}
    params |= {"max_position_embeddings": 64, "vision_encoder": vision}
    (folder / "params.json").write_text(json.dumps(params))
    return folder


def both_layouts(folder):
    return mistral(multimodal(folder))


def _quantised(folder, config, tensors_for, **changes):
    sizes = {"hidden_size": 128, "intermediate_size": 256} | changes
    for name, weight in weights_of(dense(folder, **sizes)).items():
        if name.endswith("_proj.weight") and (parts := tensors_for(name, *weight.shape)):
            stem = name.removesuffix("weight")
            edit_weights(folder, {name: None} | {stem + part: it for part, it in parts.items()})
    edit_config(folder, quantization_config=config)
    return folder


def fp8(folder, **changes):
    def tensors(_, rows, columns):
        weight = torch.randn(rows, columns).to(torch.float8_e4m3fn)
        return {"weight": weight, "weight_scale": torch.rand(()), "input_scale": torch.rand(())}

    config = {"quant_method": "fp8", "activation_scheme": "static"}
    return _quantised(folder, config, tensors, **changes)


def awq(folder):
    """vLLM reads the file's header to learn that the last layer is not quantised."""

    def tensors(name, rows, columns):
        packed = lambda count: torch.randint(1 << 30, (count, rows // 8), dtype=torch.int32)  # noqa: E731
        parts = {"qweight": packed(columns), "qzeros": packed(columns // 64)}
        return "layers.0" in name and parts | {"scales": torch.rand(columns // 64, rows).half()}

    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}
    return _quantised(folder, config | {"version": "gemm"}, tensors)


KINDS = {
    it.__name__: it
    for it in (dense, llama, moe, tied, own_head, multimodal, mistral, both_layouts, fp8, awq)
}
