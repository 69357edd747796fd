"""Stand-ins for GPUs, so that the GPU tier's logic runs without one.

A GPU's memory is a memfd, and its copies are `LateDevice`'s. No CUDA call is exercised.
Run as a module, this is the `streamer` command with the GPUs named in `TEST_GPUS`.
"""

import os
import sys
from pathlib import Path

import pytest
import torch

from streamer.devices import cuda, memory, vmm
from streamer.errors import DeviceError
from streamer.units import GiB, align
from streamer_app.store import evictor
from tests.rigs.late_device import LateDevice
from tests.rigs.processes import wait_until


def install(patch, uuids, on_context):
    """`on_context` is given a GPU's UUID wherever the real thing would make a context on it."""

    class FakeGpu(LateDevice):
        def __init__(self, index):
            self.index = index or 0
            if self.index >= len(uuids):
                raise DeviceError(f"cannot load to cuda:{index}")
            super().__init__(f"cuda:{self.index}", capacity=64 * GiB)
            on_context(uuids[self.index])

    def create(gpu, nbytes):
        if uuids[gpu] == "unshareable":
            raise DeviceError("cannot share GPU memory: cuMemCreate gave CUDA_ERROR_NOT_SUPPORTED")
        fd, size = os.memfd_create(f"gpu-{uuids[gpu]}"), align(max(nbytes, 1), 2 << 20)
        os.ftruncate(fd, size)
        return fd, size

    def map_descriptor(gpu, fd, size, *, writable, keep=None):
        assert f"gpu-{uuids[gpu]} " in os.readlink(f"/proc/self/fd/{fd}"), "the wrong gpu"
        on_context(uuids[gpu])
        mapping = memory.map_shared(fd, size) if writable else memory.map_private(fd, size, keep)
        return torch.from_numpy(mapping)

    patch.setattr(cuda, "CudaDevice", FakeGpu)
    patch.setattr(cuda, "gpu_count", lambda: len(uuids))
    patch.setattr(cuda, "gpu_uuid", uuids.__getitem__)
    patch.setattr(vmm, "create", create)
    patch.setattr(vmm, "map_descriptor", map_descriptor)


def hold_moves(gate):
    """A move to the host makes the file `gate`, and waits until someone removes it."""
    copy_to_host = evictor.copy_to_host

    def held(*arguments):
        gate.touch()
        wait_until(lambda: not gate.exists())
        copy_to_host(*arguments)

    evictor.copy_to_host = held


if __name__ == "__main__":
    from streamer_app.cli import main

    if "TEST_MOVE_GATE" in os.environ:
        hold_moves(Path(os.environ["TEST_MOVE_GATE"]))
    install(
        pytest.MonkeyPatch(),
        os.environ["TEST_GPUS"].split(),
        lambda uuid: sys.stderr.write(f"context on {uuid}\n"),
    )
    main()
