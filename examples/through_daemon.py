"""Share one copy of the weights: `streamer serve`, then python examples/through_daemon.py [SOURCE]

Each further process that runs this maps the daemon's memory, and reads no weights.
"""

import sys

from transformers import AutoTokenizer

import streamer

source = sys.argv[1] if sys.argv[1:] else "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
client = streamer.Client()  # $STREAMER_URL, or else http://127.0.0.1:8470
model = streamer.from_pretrained(source, via=client)

tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
prompt = tokenizer("The capital of France is", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=3)[0]))
