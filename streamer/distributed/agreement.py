"""Making sure that the ranks load the same thing, before any takes bytes from another."""

import hashlib
import json
from collections.abc import Sequence

from streamer.errors import IntegrityError, OptionError
from streamer.formats.index import Index
from streamer.loading.options import Options
from streamer.planning.route import number_sources
from streamer.planning.selection import Target

from .ranks import Ranks

_SAME_ARGUMENTS = "give every rank the same"
_SUBJECTS = {
    "files": (
        IntegrityError,
        "the version of",
        "give every rank the same source, load it again if it was being replaced, and where each "
        "node has a copy of its own, give each node a group of its own",
    ),
    "layout": (IntegrityError, "the layout of", "run one release of streamer on every rank"),
    "tensors": (OptionError, "the tensors to load from", f"{_SAME_ARGUMENTS} include and exclude"),
    "settings": (
        OptionError,
        "how to load",
        f"{_SAME_ARGUMENTS} dtype, verify, chunk_bytes and staging_bytes",
    ),
}


def agree(ranks: Ranks, index: Index, targets: Sequence[Target], options: Options) -> None:
    """`index` is the whole model's, before any piece is cut. Every rank raises, or none."""
    numbers = number_sources(index)
    config = options.config
    facts = {
        "files": [
            (file.size, file.version or (file.name, _digest(bytes(file.head))))
            for file in index.files
        ],
        "layout": [(*e[:3], numbers[e.source], *e[4:]) for e in index.entries],
        "tensors": sorted(target.entry.name for target in targets),
        "settings": (
            (options.dtype, options.verify, config.chunk_bytes, config.staging_bytes),
            [(source.size, source.sequential) for source in numbers],
            [(numbers[c.source], c.start, c.stop, c.expected, c.always) for c in index.checks],
        ),
    }
    mine = {subject: _digest(fact) for subject, fact in facts.items()}
    theirs = [json.loads(text) for text in ranks.share(json.dumps(mine).encode())]
    for subject, (kind, what, fix) in _SUBJECTS.items():
        if odd := [rank for rank, it in enumerate(theirs) if it[subject] != theirs[0][subject]]:
            raise kind(
                f"{ranks.named([0])} disagrees with {ranks.named(odd)} on {what} "
                f"{index.files[0].name}; {fix}"
            )


def _digest(fact: object) -> str:
    return hashlib.sha256(repr(fact).encode(errors="replace")).hexdigest()
