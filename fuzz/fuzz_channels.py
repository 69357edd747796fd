"""Coverage-guided fuzzing of a channel's parsers, from the repository's root:

    python -m fuzz.fuzz_channels CORPUS_FOLDER [libFuzzer flags, as -max_total_time=600]

An input's first byte says what the rest is: a piece of a version, a head, or one patch.
"""

import sys
from contextlib import suppress

import atheris
import numpy as np
import zstandard

from .running import run

with atheris.instrument_imports(include=["streamer.formats.channel"]):
    from streamer.formats.channel.head import FOLDER, Head, parse_head
    from streamer.formats.channel.patches import WIDTHS, Kind, apply
    from tests.channels.mutation import read_or_refuse, sealed, seed_pieces

from streamer.errors import FormatError

PIECES = seed_pieces()
SEEDS = [*PIECES, Head("0" * 16, 2, 9, ((1, "1" * 16), (5, "2" * 16))).encode(), bytes(13)]


def fuzz(data):
    number, data = data[0] % len(SEEDS) if data else 0, data[1:]
    if number < len(PIECES):
        read_or_refuse(sealed([*PIECES[:number], data, *PIECES[number + 1 :]]))
    elif number == len(PIECES):
        with suppress(FormatError):
            head = parse_head("input", data)
            assert FOLDER.fullmatch(head.folder(head.oldest))
    elif data:
        kind, width = list(Kind)[data[0] % 3], WIDTHS[data[0] // 3 % 4]
        with suppress(ValueError):
            apply(np.zeros(64, np.uint8), kind, width, zstandard.compress(data[1:], 1))


def main():
    corpus, *flags = sys.argv[1:]
    run(fuzz, {f"seed-{n}": bytes([n]) + seed for n, seed in enumerate(SEEDS)}, corpus, flags)


if __name__ == "__main__":
    main()
