"""The contenders. Each does its imports and set-up, then returns the function that is timed."""

import json
import mmap
import os
import pkgutil
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from urllib.request import urlopen

import numpy as np
import torch

MiB = 1 << 20


def ours(source, device="cpu", config=None, **options):
    import streamer

    _import_everything(device)
    # Make a fallback fail, or its figure would be published under the wrong name.
    warnings.simplefilter("error", streamer.StreamerWarning)
    load, config = streamer.load, streamer.Config(**config or {})
    return lambda: load(source, device=device, config=config, **options)


def cached(source, folder, full=False, readers=None):
    """Load through a disk cache, which is empty unless it is to be `full`."""
    cache = tempfile.TemporaryDirectory(dir=folder)
    load = ours(source, config={"cache_dir": cache.name, "readers": readers})
    if full:
        load()

    def run():
        tensors = load()
        return lambda: cache.cleanup() or tensors

    return run


def pretrained(source, by="streamer", url=None, **options):
    """Time a model to its first token, and note when `from_pretrained` returned."""
    from transformers import LlamaForCausalLM

    import streamer

    _import_everything("cpu")
    for name in ("pretrained", "transformers.weights"):
        with suppress(ImportError):  # The release that `against` runs has them in one module.
            import_module(f"streamer.integrations.{name}")
    if url:
        options["via"] = streamer.Client(url)
        options["via"].load(source, device="cpu")
    load = streamer.from_pretrained if by == "streamer" else LlamaForCausalLM.from_pretrained
    prompt = torch.tensor([[1]])

    def run():
        model = load(source, **options)
        run.lap = time.perf_counter()
        with torch.inference_mode():
            model(prompt)
        return lambda: dict(model.named_parameters())

    return run


def load_into(source, device):
    """Fill a module whose parameters are on the GPU already."""
    import streamer

    _import_everything(device)
    warnings.simplefilter("error", streamer.StreamerWarning)
    fill, model = streamer.load_into, _zeroed_module(source, device)

    def run():
        fill(model, source)
        return model.state_dict

    return run


def _import_everything(device):
    """Import what streamer would import on first use, since imports are off the clock."""
    import streamer

    modules = [it.name for it in pkgutil.walk_packages(streamer.__path__, "streamer.")]
    # The integrations import whole frameworks.
    modules = [name for name in modules if ".integrations." not in name]
    if str(device).startswith("cuda"):
        modules += ["cuda.bindings.cufile", "cuda.bindings.driver"]
    for name in ["encodings.idna", *modules]:
        with suppress(ImportError):  # It needs an extra that is not installed.
            import_module(name)


def _zeroed_module(source, device):
    from safetensors.torch import load_file

    model = torch.nn.Module()
    for name, tensor in load_file(source).items():
        *path, leaf = name.split(".")
        owner = model
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, torch.nn.Module())
            owner = getattr(owner, step)
        zeros = torch.zeros_like(tensor, device=device)
        owner.register_parameter(leaf, torch.nn.Parameter(zeros, requires_grad=False))
    return model


def _consumer(use, source, device):
    """What a peer's caller does with its `(name, tensor)` pairs to match a row's task."""
    if use == "keep":
        return dict
    if use == "cast":
        return lambda pairs: {name: tensor.to(torch.float16) for name, tensor in pairs}
    original = os.path.splitext(source)[0] + ".safetensors"
    parameters = _zeroed_module(original, device).state_dict()
    return lambda pairs: {name: parameters[name].copy_(tensor) for name, tensor in pairs}


def daemon_load(source, url, device="cpu", reserve=0):
    import streamer

    def reserved():
        with urlopen(f"{url}/memory") as reply:
            return json.load(reply)["host"].get("reserve", 0)

    def wait_for_reserve():  # Afterwards too, so that its refill is in no other trial.
        while reserved() < reserve:
            time.sleep(0.02)

    _import_everything(device)
    wait_for_reserve()

    def run():
        streamer.Client(url).load(source, name="timed", device=device)
        return lambda: attach_and_unload(streamer.Client(url))

    def attach_and_unload(client):
        tensors = client.attach("timed")
        client.unload("timed", force=True)
        wait_for_reserve()
        return tensors

    return run


def attach(source, url, device=None, touch=False, resident_on="cpu"):
    import streamer

    _import_everything(device)
    name = streamer.Client(url).load(source, device=resident_on).id

    def run():
        tensors = streamer.Client(url).attach(name, device=device)
        for tensor in tensors.values() if touch else ():
            tensor.view(-1).view(torch.uint8).numpy()[:: mmap.PAGESIZE].max()
        return tensors

    return run


def runai(source, device="cpu", use="keep", **settings):
    os.environ |= {f"RUNAI_STREAMER_{name.upper()}": str(v) for name, v in settings.items()}
    from runai_model_streamer import SafetensorsStreamer

    if source.startswith("s3:"):  # It would otherwise import these on the clock.
        import boto3  # noqa: F401
        import runai_model_streamer_s3  # noqa: F401

    consume = _consumer(use, source, device)

    def run():
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(source, device=device)
            return consume((name, tensor.to(device)) for name, tensor in streamer.get_tensors())

    return run


def tensorizer(source, device="cpu", use="keep", readers=8):
    from tensorizer import TensorDeserializer

    consume = _consumer(use, source, device)

    def run():
        with TensorDeserializer(source, device=device, num_readers=readers) as tensors:
            return consume(tensors.items())

    return run


def safetensors(source, device="cpu", use="keep", clone=False, **options):
    from safetensors.torch import load_file

    consume = _consumer(use, source, device)

    def run():
        tensors = load_file(source, device, **options)
        return consume((name, it.clone() if clone else it) for name, it in tensors.items())

    return run


def fastsafetensors(source, device="cpu", use="keep", buffered=False, nogds=True, **options):
    if buffered:  # By default its reads bypass the page cache.
        os.environ["FASTSAFETENSORS_ODIRECT"] = "0"
    from fastsafetensors import SafeTensorsFileLoader

    consume = _consumer(use, source, device)

    def run():
        # By default it drops the file from the page cache, which would spoil the next contender.
        loader = SafeTensorsFileLoader(None, device, nogds=nogds, disable_cache=False, **options)
        loader.add_filenames({0: [source]})
        files = loader.copy_files_to_device()
        return consume((name, files.get_tensor(name)) for name in loader.get_keys())

    return run


def instanttensor(source, device, use="keep", **settings):
    os.environ |= {f"INSTANTTENSOR_{name.upper()}": str(v) for name, v in settings.items()}
    from instanttensor import safe_open

    consume = _consumer(use, source, device)

    def run():
        # Without `copy` it lends views of its ring buffer, which is enough for a cast or a fill.
        with safe_open([source], "pt", torch.device(device), copy=use == "keep") as file:
            return consume(file.tensors())

    return run


def torch_load(source, device="cpu"):
    return lambda: torch.load(source, map_location=device, weights_only=True)


def torch_distributed(source):
    """Allocating the tensors is timed, as it is for the others."""
    import torch.distributed.checkpoint as dcp

    from tests.formats.distributed import torch_load

    return lambda: torch_load(dcp.FileSystemReader(source))


def preadv_floor(source, shared=False):
    """Nothing but the kernel's copy: threads of `preadv` into huge pages."""
    from streamer.devices import memory

    size, piece = os.path.getsize(source), 2 * MiB if shared else 16 * MiB

    def run():
        if shared:
            os.ftruncate(memfd := os.memfd_create("floor"), size)
        region = memory.map_shared(memfd, size) if shared else memory.allocate(size)

        def read(first):
            for start in range(first, min(first + 16 * MiB, size), piece):
                if shared and start + piece <= size:
                    memory.make_huge(memory.address_of(region) + start)
                os.preadv(file.fileno(), [region[start : start + piece]], start)

        with open(source, "rb") as file, ThreadPoolExecutor(min(16, 2 * os.cpu_count())) as pool:
            list(pool.map(read, range(0, size, 16 * MiB)))
        return lambda: _tensors_in(region, source)

    return run


def pinned_copy(source, device):
    """Nothing but the bus: the file, already in pinned memory, copied to the GPU."""
    pinned = torch.from_numpy(np.fromfile(source, np.uint8)).pin_memory()
    target = torch.empty_like(pinned, device=device)
    # A first copy takes one-time costs off the floor. It is wiped, so that the check can fail.
    target.copy_(pinned).zero_()

    def run():
        target.copy_(pinned, non_blocking=True)
        return lambda: _tensors_in(target, source)

    return run


def _tensors_in(file_bytes, source):
    from safetensors import safe_open

    file_bytes = torch.as_tensor(file_bytes)
    position = 8 + int.from_bytes(bytes(file_bytes[:8].tolist()), "little")
    tensors = {}
    with safe_open(source, "pt") as file:
        for name in file.offset_keys():
            nbytes = file.get_tensor(name).nbytes
            tensors[name] = file_bytes[position : position + nbytes]
            position += nbytes
    return tensors


def idle_pipeline(source, gigabytes):
    """The staged pipeline between a source and a device that do nothing."""
    from .idle import run_idle

    return lambda: run_idle(gigabytes * 10**9)


def drain(source):
    """Stream through the staging pool to a device that keeps nothing."""
    import streamer

    from .idle import IdleDevice

    stream = streamer.stream
    return lambda: sum(tensor.nbytes for _, tensor in stream(source, device=IdleDevice()))
