"""What the disk cache costs and gains: `python -m benchmarks.cache [ORIGIN...]`.

Dense is loaded without the cache, into an empty one, and from a full one, in turn.
"""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import streamer

from . import checkpoints
from .measure import touch_free_memory
from .rig import Rig

ROUNDS = 3
ORIGINS = {
    "1GB/s": lambda rig: (rig.shaped, 12),
    "shaped": lambda rig: (rig.shaped, None),
    "nginx": lambda rig: (f"{rig.nginx.url}/models", None),
}


def timed(url: str, config: streamer.Config) -> float:
    touch_free_memory()
    started = time.perf_counter()
    tensors = streamer.load(url, config=config)
    return sum(t.nbytes for t in tensors.values()) / (time.perf_counter() - started) / 1e9


def one_round(file: Path, url: str, readers: int | None) -> tuple[float, ...]:
    cache = Path(tempfile.mkdtemp(dir=file.parent))
    caching = streamer.Config(readers=readers, cache_dir=cache)
    try:
        plain, filling = timed(url, streamer.Config(readers=readers)), timed(url, caching)
        kept = sum(path.stat().st_size for path in cache.glob("*/*/*/*")) / file.stat().st_size
        return plain, filling, timed(url, caching), kept
    finally:
        shutil.rmtree(cache)


def main(names: list[str]) -> None:
    file = checkpoints.dense()
    with Rig(file.parent) as rig:
        for name in names or ORIGINS:
            base, readers = ORIGINS[name](rig)
            rounds = [one_round(file, f"{base}/{file.name}", readers) for _ in range(ROUNDS)]
            plain, filling, full, kept = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"{name}: {plain:.2f} GB/s plain, {filling:.2f} caching ({filling / plain:.2f}x, "
                f"{kept:.0%} kept), {full:.2f} cached ({full / plain:.2f}x)",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
