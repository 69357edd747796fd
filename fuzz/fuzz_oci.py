"""Coverage-guided fuzzing of a registry's parsers, from the repository's root:

    python -m fuzz.fuzz_oci CORPUS_FOLDER [libFuzzer flags, as -max_total_time=600]

An input's first byte says what the rest is: a tar, a compressed tar, a manifest, or a challenge.
"""

import sys
from pathlib import Path

import atheris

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
    Path(corpus).mkdir(parents=True, exist_ok=True)
    for kind, (seeds, _) in enumerate(TARGETS):
        for number, seed in enumerate(seeds):
            Path(corpus, f"seed-{kind}-{number}").write_bytes(bytes([kind]) + seed)
    defaults = ["-timeout=20", "-rss_limit_mb=1500", f"-artifact_prefix={corpus}/"]
    atheris.Setup([sys.argv[0], corpus, *defaults, *flags], fuzz)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
