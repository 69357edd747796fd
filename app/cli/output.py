"""Printing for people and for programs."""

import json
from collections.abc import Sequence

from streamer.stats import MemoryUse, Stats
from streamer.units import format_size

from ..logs import as_text


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    print("\n".join(table_lines(rows)))


def table_lines(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[as_text(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def format_rate(gbps: float) -> str:
    """In a unit in which a slow load does not look like a hung one."""
    if gbps >= 0.005:
        return f"{gbps:.2f} GB/s"
    return f"{gbps * 1e3:.1f} MB/s" if gbps >= 0.001 else f"{gbps * 1e6:.1f} kB/s"


def print_stats(stats: Stats) -> None:
    def rate(nbytes: int, seconds: float, gbps: float) -> str:
        return f"{format_size(nbytes)} in {seconds:.3f} s, {format_rate(gbps)}"

    copied = rate(stats.copy_bytes, stats.copy_seconds, stats.copy_gbps)
    print_table(
        [
            ("overall", rate(stats.bytes, stats.seconds, stats.gbps)),
            ("reading", rate(stats.read_bytes, stats.read_seconds, stats.read_gbps)),
            ("copy to device", copied if stats.copy_bytes else "none"),
            ("waiting for buffers", f"{stats.buffer_wait_seconds:.3f} s"),
            ("host memory", _memory(stats.host_memory)),
            ("GPU memory", _memory(stats.gpu_memory) if stats.gpu_memory else "not used"),
            ("path", f"{stats.path}; {stats.tensors} tensors, {stats.retries} retries"),
        ]
    )


def _memory(use: MemoryUse) -> str:
    before, peak, after = map(format_size, (use.before, use.peak, use.after))
    return f"{before} before, {peak} at peak, {after} after"
