"""Tiny checkpoints, and SGLang's engines and models in processes of their own.

SGLang takes many seconds to import, and keeps one configuration for each process. So the tests
import it once, and fork.
"""

import importlib.util
import multiprocessing
import os
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
import transformers

from tests.rigs.processes import free_port

_FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gpt2", "deepseek_v2", "qwen2_vl")
_MODELS = Path(importlib.util.find_spec("sglang").origin).parent / "srt/models"
os.environ |= {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0|0|0",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    # Otherwise each start imports hundreds of models.
    "SGLANG_DISABLED_MODEL_ARCHS": ",".join({it.stem for it in _MODELS.iterdir()} - {*_FAMILIES}),
}
torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.

ON_A_CPU = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "disable_overlap_schedule": True,
    "skip_tokenizer_init": True,
    "sleep_on_idle": True,
    "max_total_tokens": 1024,
    "context_length": 512,
}
# In bfloat16, the order in which ranks add would be enough to change a token.
SERVING = ON_A_CPU | {"dtype": "float32"}
REQUEST = {
    "input_ids": [5, 17, 3, 99, 42, 7, 64, 21],
    "sampling_params": {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True},
    "return_logprob": True,
}


def import_sglang():
    """What every child needs. Its plugins are not loaded yet."""
    for name in ("entrypoints.engine", *(f"models.{it}" for it in _FAMILIES)):
        importlib.import_module(f"sglang.srt.{name}")
    importlib.import_module("streamer.api.checkpoint")


def save(folder, family="Llama", seed=0, **changes):
    """Its weights are large enough for each to sway the tokens, norms and biases included."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 128}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(**sizes | heads | changes)
    torch.manual_seed(seed)
    is_multimodal = "vision_config" in changes
    auto = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
    model = getattr(transformers, auto).from_config(config, dtype=torch.bfloat16)
    for weight in model.parameters():
        weight.data.normal_(weight.ndim == 1, 0.2)
    model.save_pretrained(folder)
    return folder


def answer_of(reply):
    """The tokens, each with its logprob."""
    return [(token, logprob) for logprob, token, _ in reply["meta_info"]["output_token_logprobs"]]


class Failed(Exception):
    """What a forked process raised, as text."""


@contextmanager
def forked(make):
    """Yields `call`, which runs a module-level function on what `make()` gave in a child."""
    ours, theirs = multiprocessing.Pipe()

    def serve():
        try:
            made = make()
            theirs.send((True, None))
            while True:
                function, arguments = theirs.recv()
                theirs.send((True, function(made, *arguments)))
        except BaseException as error:
            traceback.print_exc()
            theirs.send((False, f"{type(error).__name__}: {error}"))

    def receive():
        while not ours.poll(0.1):
            if not child.is_alive() and not ours.poll():
                raise Failed("the process died")
        succeeded, result = ours.recv()
        if not succeeded:
            raise Failed(result)
        return result

    def call(function, *arguments):
        ours.send((function, arguments))
        return receive()

    child = multiprocessing.get_context("fork").Process(target=serve)
    child.start()
    try:
        receive()
        yield call
    finally:
        kill_tree(child.pid)
        child.join()


def kill_tree(pid):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def engine(model, load_format="streamer", **arguments):
    """A stock `Engine`, except that it forks its schedulers."""
    from sglang.srt.entrypoints.engine import Engine

    def start():
        multiprocessing.set_start_method("fork", force=True)
        pytest.MonkeyPatch().setattr(multiprocessing, "set_start_method", lambda *_, **__: None)
        return Engine(model_path=str(model), load_format=load_format, **SERVING | arguments)

    return forked(start)


def generate(engine):
    return answer_of(engine.generate(**REQUEST))


def build_model(model, load_format="streamer", device="cpu", **arguments):
    """Load a model in this process, as a scheduler does. Returns it, and its config."""
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed.bootstrap import init_parallel_runtime
    from sglang.srt.model_executor.model_runner_components.load_model_utils import (
        build_model_selection_load_config,
    )
    from sglang.srt.model_loader.loader import get_model_loader
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    given = ServerArgs(model_path=str(model), load_format=load_format, **ON_A_CPU | arguments)
    publish(given, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    config = ModelConfig.from_server_args(given)
    if not torch.distributed.is_initialized():
        init_parallel_runtime(server_args=given, device="cpu", dist_port=free_port())
    loader = get_model_loader(build_model_selection_load_config(None), config)
    if device != "cpu":  # Constructors run kernels that the stand-in lacks.
        built = loader.construct_model(model_config=config, device_config=DeviceConfig("cpu"))
        for parameter in built.parameters():
            parameter.data = torch.empty_like(parameter, device=device)
        loader.construct_model = lambda **_: built
    return loader.load_model(model_config=config, device_config=DeviceConfig(device)), config


def bytes_of(built):
    parameters = built[0].named_parameters()
    return {
        n: it.detach().cpu().flatten().view(torch.uint8).numpy().tobytes() for n, it in parameters
    }


def parameters(model, load_format="streamer", **arguments):
    with forked(lambda: build_model(model, load_format, **arguments)) as call:
        return call(bytes_of)
