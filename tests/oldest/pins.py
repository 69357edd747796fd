"""Prints each requirement of the package and its extras, pinned to its lower bound."""

import re
import tomllib
from pathlib import Path

# `gds` and `transformers` are left out, since each raises another bound.
EXTRAS = ("cuda", "crypto", "gcs", "azure")

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = (line for name in EXTRAS for line in project["optional-dependencies"][name])
for line in sorted({*project["dependencies"], *extras}):
    name, bound = re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", line).groups()
    print(f"{name}=={bound}")
