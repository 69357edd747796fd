"""Gather the wheels that `make gpu` needs on a machine with no network.

That machine brings a CUDA build of torch, numpy and cuda-bindings. transformers and accelerate are
left out too: only some tests use them.
"""

import argparse
import email
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEFAULT_FOLDER = ROOT / ".cache/wheels"
THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

# huggingface-hub must match the machine's transformers, and no row reads from the Hub.
_LEFT_TO_THE_MACHINE = {"torch", "numpy", "cuda-bindings", "huggingface-hub"}
_TOOLS = [
    "hypothesis",
    "psutil",
    "pytest",
    "pytest-asyncio",
    "pytest-timeout",
    "pytest-xdist",
    "safetensors>=0.8",
    "trustme",
]
_PEERS = [
    *("fastsafetensors", "instanttensor", "runai-model-streamer", "runai-model-streamer-s3"),
    "tensorizer",
]


def gather(folder: Path, target: list[str], peers: list[str], more: list[str]) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + _TOOLS
    # pip cannot leave one dependency out. So the peers come alone, and their needs are filtered.
    if peers:
        _download(folder, *target, "--no-deps", *peers)
        wanted += [it for wheel in folder.glob("*.whl") for it in _requirements(wheel)]
    wanted = [it for it in wanted if _name(it) not in _LEFT_TO_THE_MACHINE]
    _download(folder, *target, *wanted, *more)


def target_flags(python: str, architecture: str, glibc: int) -> list[str]:
    # pip matches each tag exactly, so every older glibc is named too.
    tags = [f"manylinux_2_{minor}" for minor in range(glibc, 4, -1)] + ["manylinux2014"]
    return [f"--python-version={python}", *(f"--platform={tag}_{architecture}" for tag in tags)]


def _download(folder: Path, *arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
    command += ["--only-binary=:all:", "--dest", folder, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"error: pip could not download the wheels: {done.stderr.strip()[-2000:]}")


def _requirements(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        [name] = [it for it in archive.namelist() if it.endswith(".dist-info/METADATA")]
        listed = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])
    return [it for it in listed if not re.search(r"\bextra\s*==", it)]


def _name(requirement: str) -> str:
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.wheels", description=__doc__)
    add = parser.add_argument
    add("more", nargs="*", metavar="REQUIREMENT", help="further packages, with their dependencies")
    add("--python", default=THIS_PYTHON, metavar="3.N", help="that machine's version (this one's)")
    add("--architecture", default="x86_64", help="its processor (x86_64)")
    add("--glibc", type=int, default=28, metavar="N", help="it has glibc 2.N or later (28)")
    add("--no-peers", action="store_true", help="leave out every peer but safetensors")
    add("--wheels", type=Path, default=DEFAULT_FOLDER, help="gets a folder for each version")
    arguments = parser.parse_args()
    if not re.fullmatch(r"3\.\d+", arguments.python):
        parser.error(f"--python takes a version such as 3.12, not {arguments.python!r}")
    folder = arguments.wheels / arguments.python
    target = target_flags(arguments.python, arguments.architecture, arguments.glibc)
    with tempfile.TemporaryDirectory() as scratch:
        gather(Path(scratch), target, [] if arguments.no_peers else _PEERS, arguments.more)
        # Remove an earlier set, since pip refuses two versions of one package.
        for old in folder.glob("*.whl"):
            old.unlink()
        folder.mkdir(parents=True, exist_ok=True)
        for wheel in Path(scratch).glob("*.whl"):
            shutil.move(wheel, folder)
    sizes = {wheel.name: wheel.stat().st_size / (1 << 20) for wheel in folder.glob("*.whl")}
    for name in sorted(sizes, key=sizes.get, reverse=True)[:5]:
        print(f"{sizes[name]:5.1f} MiB  {name}")
    print(f"{sum(sizes.values()):5.1f} MiB  in all: {len(sizes)} wheels in {folder}")


if __name__ == "__main__":
    main()
