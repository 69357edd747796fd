"""The contenders. Each does its imports and set-up, then returns the function that is timed."""

import mmap
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

MiB = 1 << 20


def ours(source, device="cpu", config=None, **options):
    import streamer
    import streamer.sources.http

    if source.startswith("s3:"):
        import streamer.sources.s3

    # Or a fallback would be published under the name of what it fell back from.
    warnings.simplefilter("error", streamer.StreamerWarning)
    load, config = streamer.load, streamer.Config(**config or {})
    return lambda: load(source, device=device, config=config, **options)


def daemon_load(source, url, device="cpu"):
    import streamer

    def run():
        streamer.Client(url).load(source, name="timed", device=device)
        return lambda: attach_and_unload(streamer.Client(url))

    def attach_and_unload(client):
        tensors = client.attach("timed")
        client.unload("timed", force=True)
        return tensors

    return run


def attach(source, url, device=None, touch=False):
    import streamer.pipeline
    import streamer.share.attach

    name = streamer.Client(url).load(source, device="cpu").id

    def run():
        tensors = streamer.Client(url).attach(name, device=device)
        for tensor in tensors.values() if touch else ():
            tensor.view(-1).view(torch.uint8).numpy()[:: mmap.PAGESIZE].max()
        return tensors

    return run


def runai(source, device="cpu", **settings):
    os.environ |= {f"RUNAI_STREAMER_{name.upper()}": str(v) for name, v in settings.items()}
    from runai_model_streamer import SafetensorsStreamer

    if source.startswith("s3:"):  # It would otherwise import these on the clock.
        import boto3  # noqa: F401
        import runai_model_streamer_s3  # noqa: F401

    def run():
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(source, device=device)
            return {name: tensor.to(device) for name, tensor in streamer.get_tensors()}

    return run


def tensorizer(source, device="cpu", readers=8):
    from tensorizer import TensorDeserializer

    def run():
        with TensorDeserializer(source, device=device, num_readers=readers) as tensors:
            return dict(tensors)

    return run


def safetensors(source, device="cpu", clone=False, **options):
    from safetensors.torch import load_file

    def run():
        tensors = load_file(source, device, **options)
        return {name: tensor.clone() for name, tensor in tensors.items()} if clone else tensors

    return run


def fastsafetensors(source, device="cpu"):
    from fastsafetensors import SafeTensorsFileLoader

    def run():
        # By default it drops the file from the page cache, which would spoil the next contender.
        loader = SafeTensorsFileLoader(None, device, nogds=True, disable_cache=False)
        loader.add_filenames({0: [source]})
        files = loader.copy_files_to_device()
        return {name: files.get_tensor(name) for name in loader.get_keys()}

    return run


def instanttensor(source, device, **settings):
    os.environ |= {f"INSTANTTENSOR_{name.upper()}": value for name, value in settings.items()}
    from instanttensor import safe_open

    def run():
        with safe_open([source], framework="pt", device=torch.device(device), copy=True) as file:
            return dict(file.tensors())

    return run


def torch_load(source, device="cpu"):
    return lambda: torch.load(source, map_location=device, weights_only=True)


def preadv_floor(source, shared=False):
    """Nothing but the kernel's copy: threads of `preadv` into huge pages."""
    from streamer import memory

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
    """Nothing but the bus: the file, already in pinned memory, copied to the card."""
    pinned = torch.from_numpy(np.fromfile(source, np.uint8)).pin_memory()
    target = torch.empty_like(pinned, device=device)

    def run():
        target.copy_(pinned, non_blocking=True)
        return lambda: _tensors_in(target.cpu().numpy(), source)

    return run


def _tensors_in(file_bytes, source):
    from safetensors import safe_open

    position = 8 + int.from_bytes(file_bytes[:8].tobytes(), "little")
    tensors = {}
    with safe_open(source, "pt") as file:
        for name in file.offset_keys():
            nbytes = file.get_tensor(name).nbytes
            tensors[name] = torch.from_numpy(file_bytes[position : position + nbytes])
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
