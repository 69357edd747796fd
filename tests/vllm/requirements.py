"""Print what the installed vLLM needs in order to load a model on a CPU."""

import re
from importlib.metadata import requires

# These need a GPU, pin another torch, or would pull in a CUDA build of it.
LEFT_OUT = re.compile(
    r"(torch|nvidia-|flashinfer|pynvvideo|tilelang|quack|tokenspeed|humming|instanttensor"
    r"|fastsafetensors|xgrammar|apache-tvm-ffi)",
    re.IGNORECASE,
)

for requirement in requires("vllm"):
    if "extra ==" not in requirement and not LEFT_OUT.match(requirement):
        print(requirement)
