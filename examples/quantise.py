"""Quantise each weight to int8 as it arrives: python examples/quantise.py [SOURCE]"""

import sys

from torchao.quantization import Int8Tensor, PerRow
from transformers import AutoTokenizer

import streamer


def int8(name, tensor):
    return Int8Tensor.from_hp(tensor, PerRow()) if name.endswith("_proj.weight") else tensor


source = sys.argv[1] if sys.argv[1:] else "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
model = streamer.from_pretrained(source, transform=int8)
print(sum(isinstance(weight, Int8Tensor) for weight in model.parameters()), "weights are int8")

tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
prompt = tokenizer("The capital of France is", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=3)[0]))
