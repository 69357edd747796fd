"""Coverage-guided fuzzing of a registry's parsers, from the repository's root:

    python -m fuzz.fuzz_oci CORPUS_FOLDER [libFuzzer flags, as -max_total_time=600]

An input's first byte says what the rest is: a tar, a compressed tar, a manifest, or a challenge.
"""

import sys

import atheris

from .running import run

with atheris.instrument_imports(include=["streamer.sources.oci"]):
    from streamer.sources.oci.registry import parse_challenge
    from tests.sources.oci.mutation import (
        MANIFESTS,
        PACKED,
        TARS,
        read_layer,
        read_manifest,
        sealed,
    )

TARGETS = [
    (TARS, lambda data: read_layer(sealed(data))),
    (PACKED, read_layer),
    (MANIFESTS, read_manifest),
    (
        [b'Basic realm="a", Bearer realm="https://a/token",service=b,scope="c:pull,push"'],
        lambda data: parse_challenge([data.decode("latin-1")], "bearer"),
    ),
]


def fuzz(data):
    if data:
        TARGETS[data[0] % len(TARGETS)][1](data[1:])


def main():
    corpus, *flags = sys.argv[1:]
    seeds = {
        f"seed-{kind}-{number}": bytes([kind]) + seed
        for kind, (own, _) in enumerate(TARGETS)
        for number, seed in enumerate(own)
    }
    run(fuzz, seeds, corpus, flags)


if __name__ == "__main__":
    main()
