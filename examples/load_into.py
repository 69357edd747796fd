"""Build a model on `meta` and load its weights into it: python examples/load_into.py [SOURCE]"""

import sys

from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import streamer

source = sys.argv[1] if sys.argv[1:] else "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
folder = streamer.model_folder(source)

with init_empty_weights():  # Parameters go on meta. Buffers, which no file holds, are computed.
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()
model.tie_weights()  # That context unties them.
streamer.load_into(model, source)

tokenizer = AutoTokenizer.from_pretrained(folder)
prompt = tokenizer("The capital of France is", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=3)[0]))
