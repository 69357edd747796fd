"""Runs the released code, taken from git's history, beside the present code."""

import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests.rigs.processes import ROOT, start_daemon

RELEASE = "da4c09b6e5f3b850eaeec0503992a361a54f0342"


@dataclass(frozen=True)
class Version:
    """One version of the project. Its processes start in `root`, so they import from there."""

    root: Path
    environment: dict[str, str] = field(default_factory=dict)

    def run(self, *arguments):
        """Run Python with this version's packages, and return what it prints."""
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=self.root,
            env=os.environ | self.environment,
            capture_output=True,
            text=True,
            timeout=170,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start_daemon(self, folder, *flags, env=None):
        return start_daemon(folder, *flags, env=self.environment | (env or {}), cwd=self.root)


PRESENT = Version(ROOT)


def has_release():
    """False in a shallow clone, or in a copy of the files without `.git`."""
    command = ["git", "cat-file", "-e", f"{RELEASE}^{{commit}}"]
    return subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 0


def export_release(folder):
    """Unpack the release into `folder`, laid out as it installs."""
    command = ["git", "archive", RELEASE, "streamer", "app", "pyproject.toml"]
    archive = subprocess.check_output(command, cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    (folder / "app").rename(folder / "streamer_app")
    # Let Python keep bytecode, since several processes import these files.
    release = Version(folder, {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": ""})

    # Check what gets imported, or every test could compare the installed code with itself.
    for package in ("streamer", "streamer_app"):
        found = release.run("-c", f"import {package}; print({package}.__file__)")
        assert Path(found.strip()).is_relative_to(folder), found
    return release
