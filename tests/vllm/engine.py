"""Building vLLM's real models on a CPU, where its wheel loads them but cannot run them."""

import gc
import json
import os

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}

from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import ModelRegistry, distributed
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import base_loader, get_model
from vllm.model_executor.model_loader.reload import inplace
from vllm.utils.argparse_utils import FlexibleArgumentParser

if not torch.cuda.is_initialized():
    import vllm.v1.worker.cpu.shm  # noqa: F401 (it lets the CUDA wheel work on a CPU)

FOLLOWING = ["--weight-transfer-config", '{"backend": "streamer"}']
EXTENSION = "streamer.integrations.vllm.updates.WorkerExtension"

# vLLM would start a process to look at each class that is not imported yet.
for name in [
    f"{it}ForCausalLM" for it in ("Llama", "EagleLlama", "Mistral", "Mixtral", "Qwen3")
] + [f"{it}ForConditionalGeneration" for it in ("Pixtral", "Llava")]:
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
parser = cache(lambda: EngineArgs.add_cli_args(FlexibleArgumentParser()))
parser()
gc.freeze()  # vLLM collects twice in each load.


def configure(model, *flags, load_format="streamer", **settings):
    given = ["--model", str(model), "--load-format", load_format, "--enforce-eager"]
    given += ["--dtype", "bfloat16", "--max-model-len", "64", "--skip-tokenizer-init"]
    given += ["--model-loader-extra-config", json.dumps(settings), *flags]
    return EngineArgs.from_cli_args(parser().parse_args(given)).create_engine_config()


@contextmanager
def ranks(config, store, rank=0):
    """`config` must have experts, or vLLM does not make the groups that they need."""
    sizes = config.parallel_config
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(sizes.world_size, rank, store.as_uri(), 0, "gloo")
        distributed.initialize_model_parallel(
            sizes.tensor_parallel_size, sizes.pipeline_parallel_size
        )
    yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def build(config, model_config=None):
    config.compilation_config.static_forward_context.clear()
    chosen = model_config or config.model_config
    # The wheel lacks the CPU kernels that repack experts and quantised weights after a load.
    repack = base_loader.process_weights_after_loading
    repack = mock.Mock() if chosen.is_moe or chosen.quantization else repack
    with (
        mock.patch.object(base_loader, "process_weights_after_loading", repack),
        set_current_vllm_config(config),
    ):
        return get_model(vllm_config=config, model_config=model_config)


def parameters(model):
    return {name: weight.detach().cpu().clone() for name, weight in model.named_parameters()}


def addresses(model):
    return {name: weight.data_ptr() for name, weight in model.named_parameters()}


def ours(model, *flags, **settings):
    return parameters(build(configure(model, *flags, **settings)))


def default(model, *flags):
    found = parameters(build(configure(model, *flags, load_format="auto")))
    # vLLM may repack weights, and a comparison of what it emptied would prove nothing.
    assert all(weight.numel() for name, weight in found.items() if name.endswith("weight"))
    return found


def reload(config, model, path=None):
    with set_current_vllm_config(config):
        inplace.reload_weights(config, model, None, path and str(path), True)


def worker(config, model):
    """vLLM's own worker, with our extension, around a loaded model and with no model runner."""
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.worker.gpu_worker import Worker

    it = type("Extended", (Worker, resolve_obj_by_qualname(EXTENSION)), {})(config, 0, 0, "")
    it.init_worker_extension()
    it.model_runner = SimpleNamespace(get_model=lambda: model, on_target_weights_replaced=dict)
    create = partial(WeightTransferEngineFactory.create_engine, config.weight_transfer_config)
    it.weight_transfer_engine = create(config, next(model.parameters()).device, model)
    return it


def core(worker):
    """vLLM's own engine core, as far as pausing goes, with no requests and this one worker."""
    from vllm.v1.engine.core import CheckpointState, EngineCore

    def call(method, args=()):
        return method == "synchronize_device" or getattr(worker, method)(*args)

    worker.vllm_config.cache_config.enable_extensible_kv_cache = True  # As it is on a GPU.
    it = object.__new__(EngineCore)
    it.model_executor = SimpleNamespace(vllm_config=worker.vllm_config, collective_rpc=call)
    it.scheduler, it._reset_caches, it._kv_cache_reclaimable = mock.Mock(), mock.Mock(), False
    it._checkpoint_state = CheckpointState.RUNNING
    return it


def update(worker, **info):
    worker.start_weight_update()
    worker.update_weights(info)
    worker.finish_weight_update()
