"""Every collective of a load, each with a time limit."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from streamer.devices import HOST, Device, open_device
from streamer.devices.cuda import CudaDevice, gpu, using
from streamer.errors import OptionError

_GRACE = 3.0  # gloo's own limit comes after ours, and ends an operation that we gave up.

_Start = Callable[[], Sequence["dist.Work"]]


@dataclass(frozen=True)
class Group:
    handle: "dist.ProcessGroup"
    device: Device
    """Where the bytes lie while they are exchanged."""


def open_group(handle: object, destination: Device) -> Group:
    """Call this on the caller's thread, whose current GPU an NCCL group uses."""
    if not dist.is_available() or not isinstance(handle, dist.ProcessGroup):
        raise OptionError(
            "group must be a process group that this rank is in, such as "
            f"torch.distributed.group.WORLD, not {type(handle).__name__}"
        )
    config = dist.get_backend_config(handle)
    backends = dict(pair.split(":") for pair in config.split(","))
    nccl = backends.get("cuda") == "nccl"
    if nccl and isinstance(destination, CudaDevice):
        return Group(handle, destination)
    if "cpu" in backends:
        return Group(handle, HOST)
    if nccl:
        return Group(handle, open_device("cuda"))
    raise OptionError(f"group must use gloo or NCCL, not {config}")


class Collectives:
    """Raises `RuntimeError` if the backend fails, and `TimeoutError` if `given_up` or time does."""

    def __init__(self, group: Group, timeout: float, given_up: Callable[[], bool]) -> None:
        self._handle = group.handle
        self._nccl = not group.device.is_host
        index = group.device.index
        self._where = "cpu" if index is None else group.device.name
        self._stream = None if index is None else gpu(index).collective_stream
        self._timeout = timeout
        self._given_up = given_up

    def gather_numbers(self, number: int) -> list[int]:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=self._timeout + _GRACE)
        with self._placed():
            numbers = torch.zeros(self._handle.size(), dtype=torch.int64, device=self._where)
            numbers[self._handle.rank()] = number
            self._complete(lambda: [self._handle.allreduce([numbers], options)])
            return numbers.tolist()

    def gather_bytes(self, data: bytes, sizes: Sequence[int]) -> dict[int, bytes]:
        """From the ranks whose size is not zero."""
        with self._placed():
            buffers = {
                rank: torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self._where)
                if rank == self._handle.rank()
                else torch.empty(size, dtype=torch.uint8, device=self._where)
                for rank, size in enumerate(sizes)
                if size
            }
            self.broadcast(buffers)
            return {rank: buffer.cpu().numpy().tobytes() for rank, buffer in buffers.items()}

    def broadcast(self, buffers: Mapping[int, torch.Tensor]) -> None:
        """Fill each buffer from the rank that is its key."""

        def send_from(rank: int) -> "dist.Work":
            options = dist.BroadcastOptions()
            options.rootRank = rank
            options.timeout = timedelta(seconds=self._timeout + _GRACE)
            return self._handle.broadcast([buffers[rank]], options)

        with self._placed():
            self._complete(lambda: [send_from(rank) for rank in sorted(buffers)])

    def abandon(self) -> None:
        """Abort a collective that we gave up on. Its kernel would spin, and block unpinning."""

        def abort() -> None:
            with suppress(RuntimeError):  # Its watchdog was first.
                self._handle._get_backend(torch.device("cuda")).abort()

        if self._nccl:
            threading.Thread(target=abort, name="streamer-abort", daemon=True).start()

    def _complete(self, start: _Start) -> None:
        began = time.monotonic()
        # Polled, since NCCL's `wait` does not wait and gloo's cannot be interrupted.
        for work in self._start_on_thread(start, began) if self._nccl else start():
            self._poll(work.is_completed, began)
            work.wait()
        if self._given_up():  # An abort ends NCCL's kernels early, with whatever they then hold.
            raise TimeoutError

    def _start_on_thread(self, start: _Start, began: float) -> Sequence["dist.Work"]:
        """Start on another thread, since NCCL's first call blocks until every rank connects."""
        works: Future[Sequence[dist.Work]] = Future()

        def run() -> None:
            try:
                with self._placed():
                    works.set_result(start())
            except Exception as error:
                works.set_exception(error)

        thread = threading.Thread(target=run, name="streamer-nccl", daemon=True)
        thread.start()
        self._poll(works.done, began)
        thread.join()
        return works.result()

    def _poll(self, done: Callable[[], bool], began: float) -> None:
        while not done():
            waited = time.monotonic() - began
            if waited > self._timeout or self._given_up():
                raise TimeoutError
            time.sleep(min(max(waited / 16, 1e-4), 0.01))

    def _placed(self) -> AbstractContextManager[None]:
        return nullcontext() if self._stream is None else using(self._stream)
