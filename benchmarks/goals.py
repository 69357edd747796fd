"""The goals, each a ratio of two figures from one run."""

from collections.abc import Callable
from dataclasses import dataclass

from .measure import TO_RETURN
from .rows import ATTACH_FROM_HOST, PINNED_COPY, RESERVED, RUNAI

MiB = 1 << 20
STAGING = 256 * MiB

Figure = Callable[[dict], float]


@dataclass(frozen=True)
class Goal:
    row: str
    text: str
    figure: Figure
    bound: float
    at_most: bool = False
    every_peer: bool = False
    """It cannot be met while a peer has no figure."""

    def judge(self, row: dict, floors: dict, rehearsal: bool) -> dict:
        """`met` is None if the run cannot decide it, and `note` then says why."""
        wanted = f"{'at most' if self.at_most else 'at least'} {self.bound:g}"
        goal = {"row": self.row, "text": self.text, "wanted": wanted, "value": None, "met": None}
        if rehearsal:
            return goal | {"note": "not judged in a rehearsal"}
        try:
            value = self.figure(floors | row["results"])
        except (KeyError, ValueError):  # A contender was left out.
            return goal | {"note": "a figure is missing"}
        met = value <= self.bound if self.at_most else value >= self.bound
        if met and self.every_peer and (missing := row["missing_peers"]):
            return goal | {"value": value, "note": f"undecided without {', '.join(missing)}"}
        return goal | {"value": value, "met": met}


def speed(label: str, *rivals: str) -> Figure:
    """Against the fastest of `rivals`, or of all the peers."""

    def figure(results: dict) -> float:
        names = rivals or [name for name, result in results.items() if result["role"] == "peer"]
        return results[label]["gbps"] / max(results[name]["gbps"] for name in names)

    return figure


def time_ratio(label: str, other: str) -> Figure:
    return lambda results: results[label]["seconds"] / results[other]["seconds"]


def extra_mib(label: str) -> Figure:
    return lambda results: (results[label]["peak_bytes"] - results[label]["bytes"]) / MiB


def share_of_staging(label: str) -> Figure:
    return lambda results: results[label]["peak_bytes"] / STAGING


def ahead_of_peers(row: str) -> Goal:
    return Goal(row, "against the fastest peer", speed(US), 1, every_peer=True)


def warm_gpu_goals(row: str) -> list[Goal]:
    return [
        Goal(row, "against the pinned copy", speed(US, PINNED_COPY), 0.9),
        ahead_of_peers(row),
        Goal(row, "GB/s, against tensorizer's published figure", lambda it: it[US]["gbps"], 18.5),
    ]


def attach_goal(row: str) -> Goal:
    return Goal(row, "attach against the pinned copy", speed(ATTACH_FROM_HOST, PINNED_COPY), 0.8)


US, SHAPED, STOCK = "streamer", "streamer, shaped origin", "transformers"
GOALS = [
    Goal("warm", "against Run:ai's defaults and tensorizer", speed(US, RUNAI, "tensorizer"), 1.3),
    Goal("warm", "against the fastest peer, tuned", speed(US), 0.95),
    Goal("warm", "against the preadv floor", speed(US, "preadv floor"), 0.9),
    Goal("warm", ".pt against safetensors", speed("streamer, .pt", US), 0.85),
    Goal("warm", ".tensors against safetensors", speed("streamer, .tensors", US), 0.85),
    Goal("warm", "peak MiB above the model", extra_mib(US), 128, at_most=True),
    Goal("cold", "against the fastest peer", speed(US), 0.95),
    Goal("cold", "peak MiB above the model", extra_mib(US), 128, at_most=True),
    Goal("cast", "against the fastest peer", speed(US), 2),
    Goal("pretrained", "the defaults, against transformers", speed(US, STOCK), 0.9),
    *(
        Goal("pretrained", f"{way}{lap}, against transformers", speed(way + lap, STOCK + lap), 1)
        for way in ("mmap=True", "via=")
        for lap in ("", TO_RETURN)
    ),
    Goal("pretrained-cold", "the defaults, against transformers", speed(US, STOCK), 1.3),
    Goal("http", "against the fastest peer", speed(US), 3),
    Goal("http", "as S3, against the fastest peer", speed("streamer, as S3"), 3),
    Goal("http", "shaped origin against unshaped", speed(SHAPED, US), 0.8),
    Goal(
        "http",
        "time with 1% stalling against none",
        time_ratio("streamer, shaped, 1% stalling", SHAPED),
        1.25,
        at_most=True,
    ),
    Goal("https", "against the fastest peer", speed(US), 1),
    Goal("many", "against the fastest peer", speed(US), 3.5),
    Goal(
        "many",
        "time for ten times the tensors",
        time_ratio(US, "streamer, a tenth as many"),
        12,
        at_most=True,
    ),
    Goal("many", "peak MiB above the model", extra_mib(US), 128, at_most=True),
    Goal(
        "daemon", "POST /load against the floor", speed("POST /load", "shared-memory floor"), 0.85
    ),
    Goal("daemon", "attach against the fastest peer's load", speed("attach"), 50),
    Goal("reserve", "POST /load against tuned Run:ai", speed(RESERVED), 1.5),
    Goal("cache", "filling it, against no cache", speed("filling the cache", "no cache"), 0.8),
    Goal("mmap", "against safetensors' mapping", speed(US), 1),
    Goal("mmap-many", "against safetensors' mapping", speed(US), 1),
    Goal("staging", "GB/s when idle", lambda r: r["idle source and device"]["gbps"], 100),
    *(
        Goal("staging", f"peak over the budget: {it}", share_of_staging(it), 1.1, at_most=True)
        for it in ("Dense, idle device", "ten times Dense, idle device")
    ),
    *warm_gpu_goals("gpu"),
    attach_goal("gpu"),
]
GPU_GOALS = [
    *warm_gpu_goals("dense"),
    *warm_gpu_goals("large"),
    *map(ahead_of_peers, ("large-cold", "many", "cast", "load-into")),
    attach_goal("attach"),
    *map(ahead_of_peers, ("http", "https")),
]
