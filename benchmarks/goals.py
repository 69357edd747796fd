"""The goals, each a ratio of two figures from one run."""

from collections.abc import Callable
from dataclasses import dataclass

from .rows import RUNAI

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

    def judge(self, results: dict) -> dict:
        try:
            value = self.figure(results)
        except (KeyError, ValueError):  # A contender was left out.
            value = None
        met = value is not None and (value <= self.bound if self.at_most else value >= self.bound)
        wanted = f"{'at most' if self.at_most else 'at least'} {self.bound:g}"
        return {"row": self.row, "text": self.text, "wanted": wanted, "value": value, "met": met}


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


US, SHAPED = "streamer", "streamer, shaped origin"
GOALS = [
    Goal("warm", "against Run:ai's defaults and tensorizer", speed(US, RUNAI, "tensorizer"), 1.3),
    Goal("warm", "against the fastest peer, tuned", speed(US), 1.8),
    Goal("warm", "against the preadv floor", speed(US, "preadv floor"), 0.85),
    Goal("warm", ".pt against safetensors", speed("streamer, .pt", US), 0.85),
    Goal("warm", ".tensors against safetensors", speed("streamer, .tensors", US), 0.85),
    Goal("warm", "peak MiB above the model", extra_mib(US), 128, at_most=True),
    Goal("cold", "against the fastest peer", speed(US), 0.95),
    Goal("cold", "peak MiB above the model", extra_mib(US), 128, at_most=True),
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
    Goal("many", "against the fastest peer", speed(US), 2.5),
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
    Goal("mmap", "against safetensors' mapping", speed(US), 1),
    Goal("mmap-many", "against safetensors' mapping", speed(US), 1),
    Goal("staging", "GB/s when idle", lambda r: r["idle source and device"]["gbps"], 100),
    *(
        Goal("staging", f"peak over the budget: {it}", share_of_staging(it), 1.1, at_most=True)
        for it in ("Dense, idle device", "ten times Dense, idle device")
    ),
    Goal("gpu", "against the pinned copy", speed(US, "pinned copy"), 0.9),
    Goal("gpu", "against the fastest peer", speed(US), 1),
    Goal("gpu", "GB/s", lambda results: results[US]["gbps"], 18.5),
    Goal("gpu", "attach against the copy", speed("attach from host memory", "pinned copy"), 0.8),
]
