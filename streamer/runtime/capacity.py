"""How much host memory this process uses, and how much more it may take."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_NO_LIMIT = 1 << 60
_ROW = re.compile(r"^(\w+):?[ \t]+(\d+)\b", re.MULTILINE)
_RESIDENT = re.compile(r"\nVm(RSS|HWM):\s+(\d+)")


class Resident(NamedTuple):
    now: int
    high_water: int


class CgroupMemory(NamedTuple):
    limit: int
    used: int
    """Without the page cache, which the kernel gives up on demand."""


def resident_memory() -> Resident:
    status = dict(_RESIDENT.findall(_read("/proc/self/status")))
    return Resident(int(status.get("RSS", 0)) * 1024, int(status.get("HWM", 0)) * 1024)


def available_memory(root: Path = Path("/")) -> int:
    """What can be allocated before the machine, or any enclosing cgroup, runs out."""
    machine = _read_table(root / "proc/meminfo").get("MemAvailable", 1 << 52) * 1024
    return max(0, min([machine, *(group.limit - group.used for group in cgroups(root))]))


def cgroups(root: Path = Path("/")) -> Iterator[CgroupMemory]:
    """Each memory limit that applies to this process, under cgroup v1 or v2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            # Above `memory.high`, the kernel slows a process until it seems to hang.
            mount, limits, usage, prefix = "", ["memory.max", "memory.high"], "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, limits, usage = "memory", ["memory.limit_in_bytes"], "memory.usage_in_bytes"
            prefix = "total_"
        else:
            continue
        own = PurePosixPath(path.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            texts = (_read(folder / name).strip() for name in limits)
            # With no limit, v2 says `max`, and v1 gives a number near 2**63.
            most = min((int(text) for text in texts if text.isdigit()), default=_NO_LIMIT)
            if most < _NO_LIMIT and (used := _read(folder / usage).strip()).isdigit():
                stat = _read_table(folder / "memory.stat")
                cache = sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield CgroupMemory(most, int(used) - cache)


def _read(path: str | Path) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def _read_table(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number in _ROW.findall(_read(path))}
