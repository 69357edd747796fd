"""transformers' own loader, to compare with."""

import json

import torch
import transformers
from safetensors.torch import load_file

from tests.rigs.tensors import write

TOKENS = torch.tensor([[5, 17, 3, 99, 42, 7]])


def load_reference(folder, model_class=None, **arguments):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    return aligned(
        (model_class or getattr(transformers, name)).from_pretrained(folder, **arguments)
    )


def aligned(model):
    for parameter in model.parameters():
        # They lie where the file put them, and alignment alone can change a product's last bits.
        parameter.data = parameter.data.clone()
    return model


@torch.no_grad()
def logits(model):
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(TOKENS, **extra).logits


def save_tiny(folder, family="Llama", **changes):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 128}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = getattr(transformers, f"{family}Config")(**(sizes | heads | changes))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def edit_weights(folder, changes, name="model.safetensors"):
    """`None` removes a tensor."""
    file = folder / name
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()} | changes
    write({name: t for name, t in tensors.items() if t is not None}, file, {"format": "pt"})


def edit_config(folder, name="config.json", **changes):
    file = folder / name
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
