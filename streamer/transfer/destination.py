"""Where a plan's blocks go."""

from collections.abc import Callable

from streamer.devices.memory import Memory
from streamer.planning.blocks import Block

Release = Callable[[], None]
Prefault = Callable[[int, int], None]
"""Given an address and a length, readies that host memory just before it is read into."""


class Destination:
    """Subclass it and write `receive`. By default, blocks get fresh memory and are then dropped."""

    bounded = False
    """Reading stays within a window of the blocks that have been released."""
    kept = False
    """The consumer is likely to keep every block, so several may share a GPU allocation."""
    counted = True
    """The blocks count towards the job's progress, which blocks of raw bytes do not."""
    has_memory = False
    """`memory_for` gives the blocks their memory, and the destination has made sure of room."""
    tensor_bytes = 0
    """The host memory that it takes for each tensor, besides the tensor's bytes."""
    prefault: Prefault | None = None

    def memory_for(self, block: Block) -> Memory:
        """Flat bytes for a block that is one allocation."""
        raise NotImplementedError

    def receive(self, block: Block, memory: list[Memory], release: Release) -> None:
        """Take a complete block with its allocations, and call `release` once it is consumed.

        Blocks come in no set order, on one worker thread at a time. This may block.
        """
        release()
