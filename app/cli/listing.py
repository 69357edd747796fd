"""What `streamer ls` prints."""

import shutil
import sys
import textwrap
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from streamer.protocol.status import Following, ModelStatus, Move, following_from_json
from streamer.stats import progress_bytes
from streamer.units import format_size

from ..logs import as_text
from .output import format_rate, print_table, table_lines

_HEAD = ("NAME", "ID", "STATE", "DEVICE", "TIER", "SIZE", "CLIENTS", "SOURCE")
_FAILURES_SHOWN = 5


def print_models(models: Sequence[ModelStatus]) -> None:
    """One line for each model if that fits the terminal, or if the output goes to a program."""
    rows = [_HEAD, *map(_row, models)]
    lines = table_lines(rows)
    if max(map(len, lines)) <= _width():
        print("\n".join(lines))
    else:
        _print_narrow(rows)
    for model in models:
        if note := _note(model):
            _print_wrapped(f"{model.name}: {note}")


def print_history(moves: Sequence[Move]) -> None:
    rows: list[Sequence[object]] = [("TIME", "ID", "VERSION", "BY", "RESIDENT", "SOURCE")]
    for it in moves:
        when = datetime.fromtimestamp(it.time).astimezone().isoformat(" ", "seconds")
        resident = "yes" if it.resident else "no"
        rows.append((when, it.id, it.version or "-", it.cause, resident, it.source))
    print_table(rows)


def move_line(model: ModelStatus) -> str:
    version = f"  version {model.version}" if model.version else ""
    return as_text(f"{model.name}  {model.id}{version}  {model.source}")


def print_activity(activity: dict[str, Any]) -> None:
    """Takes the reply to `GET /activity`."""
    for it in activity["pending"]:
        _print_wrapped(f"{_subject(it)}: waiting for {it['waiting_for']}, {it['seconds']:.0f} s")
    for name, it in activity.get("following", {}).items():
        _print_wrapped(f"{name}: {_following(following_from_json(it))}")
    for it in activity.get("previous", ()):
        _print_wrapped(
            f"{it['name']}: keeps {it['id']} ({format_size(it['bytes'])}) for a rollback"
        )
    for tier, nbytes in activity["unloaded_bytes"].items():
        if nbytes:
            _print_wrapped(f"Clients still hold {format_size(nbytes)} of unloaded models ({tier}).")
    if activity["failures"]:
        print("\nRecent failures:")
    for it in activity["failures"][:_FAILURES_SHOWN]:
        when = f"{it['seconds_ago']:.0f} s ago{_reached(it['bytes'], it['total_bytes'])}"
        _print_wrapped(f"{_subject(it)}, {when}: {it['error']['message']}", "  ")
    if activity["not_ready"]:
        print("\nNot ready, since these preloads are not:")
    for it in activity["not_ready"]:
        _print_wrapped(f"{_subject(it)}: {it['reason']}", "  ")


def _row(model: ModelStatus) -> tuple[str, ...]:
    state, stats = str(model.state), model.stats
    if state == "loading" and stats and stats.total_bytes:
        state += f" {100 * progress_bytes(stats) // stats.total_bytes}%"
    state += f", version {model.version}" if model.version else ""
    state += ", pinned" * model.pinned
    size = format_size(model.bytes)
    cells = model.name, model.id, state, model.device, model.tier, size, model.clients, model.source
    return tuple(map(as_text, cells))


def _print_narrow(rows: Sequence[tuple[str, ...]]) -> None:
    """Put each model's id and source below its row, and a name that is too long above it."""
    room = _width() - 2 - max(map(len, table_lines([row[2:-1] for row in rows])))
    lines = table_lines([(row[0] if len(row[0]) <= room else "", *row[2:-1]) for row in rows])
    print(lines[0])
    for (name, model_id, *_, source), line in zip(rows[1:], lines[1:], strict=True):
        if len(name) > room:
            _print_wrapped(name)
        print(line)
        _print_wrapped(source if name == model_id else f"{model_id}  {source}", "  ")


def _note(model: ModelStatus) -> str | None:
    stats = model.stats
    if model.error:
        reached = _reached(progress_bytes(stats), stats.total_bytes) if stats else ""
        return f"{model.error.message}{reached and f' (failed{reached})'}"
    if model.waiting_for:
        return f"waiting for {model.waiting_for}"
    if model.state != "loading" or not stats or not stats.seconds:
        return None
    arrived = progress_bytes(stats)
    rate = format_rate(arrived / stats.seconds / 1e9)
    return f"{format_size(arrived)} of {format_size(stats.total_bytes)} so far, at {rate}"


def _following(it: Following) -> str:
    notes = [f"follows {it.channel}"]
    notes += ["it has no version yet"] * (it.newest is None and not it.error)
    notes += [f"{it.behind} behind version {it.newest}"] * bool(it.behind)
    notes += ["rolled back until the next version"] * it.rolled_back
    return "; ".join(notes + ([it.error.message] if it.error else []))


def _subject(load: dict[str, Any]) -> str:
    return f"{load['name']} ({load['source']})" if load["name"] else str(load["source"])


def _reached(nbytes: int, total: int) -> str:
    return f" at {format_size(nbytes)} of {format_size(total)}" if total else ""


def _print_wrapped(text: str, indent: str = "") -> None:
    wrapper = textwrap.TextWrapper(_width(), indent, f"{indent}  ", break_on_hyphens=False)
    print(wrapper.fill(as_text(text)))


def _width() -> int:
    return max(20, shutil.get_terminal_size((sys.maxsize, 0)).columns)
