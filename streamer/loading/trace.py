"""A load's timeline, in the Chrome trace format that Perfetto opens."""

import json
from collections.abc import Sequence
from typing import Any

from streamer.formats.index import Index
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import Job
from streamer.runtime.meter import Meter

from . import pipeline
from .options import Options


def traced_load(sources: Sequence[str], options: Options) -> str:
    """Load, drop the tensors and return the timeline."""
    meters = []

    async def open_index(job: Job) -> Index:
        meters.append(meter := job.meter)
        for timer in (meter.reading, meter.waiting, meter.copying):
            timer.marks = []
        return await pipeline.open_index(job, sources, options)

    run_blocking(pipeline.collect(open_index, options))
    return json.dumps(_timeline(meters[0]))


def _timeline(meter: Meter) -> dict[str, Any]:
    """One track for each reader and each buffer."""
    events: list[dict[str, Any]] = []
    tracks: dict[int, int] = {}
    kinds = (
        ("read", "reader", meter.reading),
        ("wait for a buffer", "reader", meter.waiting),
        ("copy", "buffer", meter.copying),
    )
    for name, owner, timer in kinds:
        started: dict[int, float] = {}
        for key, moment in timer.marks or ():
            microseconds = (moment - meter.started) * 1e6
            if key not in started:
                started[key] = microseconds
                continue
            if key not in tracks:
                tracks[key] = len(tracks) + 1
                label = {"name": f"{owner} {tracks[key]}"}
                events.append({"ph": "M", "name": "thread_name", "tid": tracks[key], "args": label})
            start = started.pop(key)
            span = {"ts": start, "dur": microseconds - start}
            events.append({"ph": "X", "name": name, "tid": tracks[key], **span})
    return {"traceEvents": [event | {"pid": 1} for event in events]}
