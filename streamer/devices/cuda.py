"""Every CUDA runtime call of the pipeline. (Sharing between processes is in `vmm`.)"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch

from ..errors import BudgetError, DeviceError
from ..memory import Bytes, address_of
from ..sizes import format_size
from .base import Device, Event

_REGISTER_PORTABLE = 1  # Pinned for every card, not just the current one.


class CudaDevice(Device):
    """A card, as seen from the thread that makes this object.

    Tensors are allocated on that thread's current stream, so that the caching allocator treats
    them as the caller's own, and are filled on a stream of ours.
    """

    alignment = 256
    is_host = False

    def __init__(self, index: int | None) -> None:
        self.index = _require_card(index)
        self.name = f"cuda:{self.index}"
        with cuda_faults():
            self._callers = torch.cuda.current_stream(self.index)
            self._copies = torch.cuda.Stream(self.index)  # type: ignore[no-untyped-call]

    def available(self) -> int:
        cached = torch.cuda.memory_reserved(self.index) - torch.cuda.memory_allocated(self.index)
        return self._memory()[0] + cached

    def used(self) -> int:
        free, total = self._memory()
        return total - free

    def allocate(self, nbytes: int) -> torch.Tensor:
        with self._on(self._callers):
            block = torch.empty(nbytes, dtype=torch.uint8, device=self.name)
        # The allocator may have recycled memory that the caller's queued kernels still use.
        self.follow_caller()
        return block

    def follow_caller(self) -> None:
        with self._on(self._copies):
            self._copies.wait_stream(self._callers)

    @contextmanager
    def pinned(self, memory: Bytes) -> Iterator[None]:
        # Not `pin_memory()`, which rounds up to a power of two and never gives the memory back.
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        address = address_of(memory)
        with self._on(self._copies):
            code = int(runtime.cudaHostRegister(address, memory.nbytes, _REGISTER_PORTABLE))
        if code:
            raise BudgetError(
                f"cannot pin {format_size(memory.nbytes)} of host memory (CUDA error {code}); "
                "lower Config.staging_bytes, or raise `ulimit -l`"
            )
        try:
            yield
        finally:
            with self._on(self._copies):
                runtime.cudaHostUnregister(address)

    def copy(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Event:
        with self._on(self._copies):
            for destination, staged in pairs:
                if destination.dtype == staged.dtype:
                    destination.copy_(staged, non_blocking=True)
                else:
                    destination.copy_(staged.to(self.name, non_blocking=True))
            # Blocking, or waiting for it would spin a core.
            event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            event.record(self._copies)
        return event

    def drain(self) -> None:
        with self._on(self._copies):
            self._copies.synchronize()

    @contextmanager
    def _on(self, stream: torch.cuda.Stream) -> Iterator[None]:
        with cuda_faults(), _using(stream):
            yield

    def _memory(self) -> tuple[int, int]:
        with cuda_faults():
            return torch.cuda.mem_get_info(self.index)


@contextmanager
def cuda_faults() -> Iterator[None]:
    """torch reports every CUDA error as a `RuntimeError`."""
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        if "out of memory" in cause:
            raise BudgetError(f"{cause[:300]}; free some, or load in a narrower dtype") from None
        raise DeviceError(f"the GPU failed: {cause}; check it with `streamer doctor`") from error


def callers_stream(device: str) -> Callable[[], AbstractContextManager[None]]:
    """Lets another thread take on this one's stream for `device`, or for its current card."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return nullcontext
    return partial(_using, torch.cuda.current_stream(device if "cuda" in device else None))


@contextmanager
def _using(stream: torch.cuda.Stream) -> Iterator[None]:
    # The card first: a new thread starts on card 0, and must not make a context there.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def card_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def card_uuid(index: int) -> str:
    """Processes number their cards differently, but agree on this."""
    with cuda_faults():
        return str(torch.cuda.get_device_properties(index).uuid)


def card_with_uuid(uuid: str | None) -> int | None:
    return next(
        (card for card in range(card_count() if uuid else 0) if card_uuid(card) == uuid), None
    )


def settle(tensor: torch.Tensor) -> None:
    """Wait for this thread's work on `tensor`, so that any stream may use it."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()


def _require_card(index: int | None) -> int:
    count = card_count()
    if not count:
        cause = "no GPU is visible" if torch.version.cuda else "this torch was built without CUDA"
        raise DeviceError(f"cannot load to cuda: {cause}; fix that, or ask for device='cpu'")
    if index is not None and index >= count:
        raise DeviceError(f"cannot load to cuda:{index}: choose from cuda:0 to cuda:{count - 1}")
    with cuda_faults():
        return torch.cuda.current_device() if index is None else index
