"""Making sure that the ranks load the same thing, and agreeing on who reads which bytes."""

import hashlib
import json
from collections.abc import Sequence

from streamer.config import Config
from streamer.errors import IntegrityError, OptionError
from streamer.formats.index import Index, TensorEntry
from streamer.planning.partition import RangeRequest
from streamer.planning.route import Route, number_sources, plan_route, range_requests
from streamer.planning.selection import Target
from streamer.sources.base import Source
from streamer.spec import LoadSpec

from .ranks import Ranks

_SAME_ARGUMENTS = "give every rank the same"
_SUBJECTS = {
    # First, since the tensors that a load wants can decide which files it opens.
    "tensors": (OptionError, "the tensors to load from", f"{_SAME_ARGUMENTS} include and exclude"),
    "files": (
        IntegrityError,
        "the version of",
        "give every rank the same source, load it again if it was being replaced, and where each "
        "node has a copy of its own, give each node a group of its own",
    ),
    "layout": (IntegrityError, "the layout of", "run one release of streamer on every rank"),
    "settings": (
        OptionError,
        "how to load",
        f"{_SAME_ARGUMENTS} dtype, verify, chunk_bytes and staging_bytes",
    ),
}


def agree_on_route(
    ranks: Ranks, index: Index, targets: Sequence[Target], spec: LoadSpec, config: Config
) -> Route | None:
    """`index` is the whole model's, before any piece is cut. Every rank raises, or none.

    `None` if a daemon holds the model for any rank, so that there is no reading to share.
    """
    numbers = number_sources(index.entries, index.checks)
    if not _require_agreement(ranks, index, spec, config, numbers):
        return None
    mine = range_requests(targets, numbers)
    shared = ranks.all_gather(json.dumps(mine).encode())
    parsed = {text: [RangeRequest(*row) for row in json.loads(text)] for text in set(shared)}
    return plan_route(numbers, [parsed[text] for text in shared], ranks.rank, index.checks, config)


def _require_agreement(
    ranks: Ranks,
    index: Index,
    spec: LoadSpec,
    config: Config,
    numbers: dict[Source, int],
) -> bool:
    """Whether every rank reads the source itself."""

    def layout(entry: TensorEntry) -> object:
        pieces = [(corner, layout(piece)) for corner, piece in entry.pieces]
        return *entry[:3], numbers[entry.source], *entry[4:7], pieces

    facts = {
        "files": [
            (file.size, file.version or (file.name, _digest(bytes(file.head))))
            for file in index.files
        ],
        "layout": list(map(layout, index.entries)),
        # The ranks may want different tensors, as the stages of a pipeline do.
        "tensors": [it and sorted(it) for it in (spec.include, spec.exclude or None)],
        "settings": (
            (spec.dtype, spec.verify, config.chunk_bytes, config.staging_bytes),
            [(source.size, source.sequential) for source in numbers],
            [(numbers[c.source], c.start, c.stop, c.expected, c.always) for c in index.checks],
        ),
    }
    mine = {subject: _digest(fact) for subject, fact in facts.items()}
    mine["held"] = index.files[0].name if "resident" in index.format else ""
    theirs = [json.loads(text) for text in ranks.all_gather(json.dumps(mine).encode())]
    if held := {it["held"] for it in theirs} - {""}:
        if len(held) > 1:
            raise IntegrityError(
                f"the ranks have different weights, {' and '.join(sorted(held))}; load it again "
                "once every rank's daemon holds the same version"
            )
        return False
    for subject, (kind, what, fix) in _SUBJECTS.items():
        if odd := [rank for rank, it in enumerate(theirs) if it[subject] != theirs[0][subject]]:
            raise kind(
                f"{ranks.named([0])} disagrees with {ranks.named(odd)} on {what} "
                f"{index.files[0].name}; {fix}"
            )
    return True


def _digest(fact: object) -> str:
    return hashlib.sha256(repr(fact).encode(errors="replace")).hexdigest()
