"""Starting libFuzzer, as every fuzzer here does."""

import sys
from pathlib import Path

import atheris


def run(fuzz, seeds, corpus, flags):
    """`seeds` are the first inputs, by their file names in the folder `corpus`."""
    Path(corpus).mkdir(parents=True, exist_ok=True)
    for name, data in seeds.items():
        Path(corpus, name).write_bytes(data)
    defaults = ["-timeout=20", "-rss_limit_mb=1500", f"-artifact_prefix={corpus}/"]
    atheris.Setup([sys.argv[0], corpus, *defaults, *flags], fuzz)
    atheris.Fuzz()
