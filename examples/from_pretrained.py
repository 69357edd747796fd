"""A transformers model from any source: python examples/from_pretrained.py [SOURCE]"""

import sys

from transformers import AutoTokenizer

import streamer

source = sys.argv[1] if sys.argv[1:] else "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
model = streamer.from_pretrained(source)

tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
prompt = tokenizer("The capital of France is", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=3)[0]))
