"""Rank 1 stays away from one load, and is killed in the middle of the next."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import streamer

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Or torchrun would stop the survivors.
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    rank, spare, messages = dist.get_rank(), dist.new_group(), []

    def load(group, timeout):
        def transform(name, tensor):
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return tensor

        config = streamer.Config(chunk_bytes=1 << 16, timeout=timeout)
        started = time.monotonic()
        with pytest.raises(streamer.SourceError) as caught:
            streamer.load(folder, group=group, config=config, transform=transform)
        messages.append((str(caught.value), time.monotonic() - started))

    dist.barrier()
    if rank != 1:
        load(spare, timeout=3)
    dist.barrier()
    load(dist.group.WORLD, timeout=600)  # A death is noticed without waiting for this.
    (folder / f"report-{rank}.json").write_text(json.dumps(messages))
