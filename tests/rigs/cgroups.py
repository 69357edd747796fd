"""A real memory limit, in a cgroup under this process's own."""

import os
import secrets
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.rigs.processes import ROOT, wait_until


@dataclass
class Cgroup:
    folder: Path

    @property
    def kills(self):
        """The kernel's count of OOM kills."""
        rows = dict(line.split() for line in self._read("memory.oom_control").splitlines())
        return int(rows["oom_kill"])

    def command(self, *command):
        """`command`, made to run inside the cgroup. Also a `program=` for `start_daemon`."""
        enter = 'echo $$ >"$0" && exec "$@"'
        return ["sh", "-c", enter, str(self.folder / "cgroup.procs"), *map(str, command)]

    def python(self, script, *arguments):
        command = self.command(sys.executable, "-c", script, *arguments)
        return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)

    def _read(self, name):
        return (self.folder / name).read_text()


@contextmanager
def memory_limit(nbytes):
    """Skips unless cgroup v1's memory controller can be written, as root usually can."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = next((path for _, kinds, path in rows if "memory" in kinds.split(",")), "/absent")
    folder = Path("/sys/fs/cgroup/memory" + own, f"streamer-test-{secrets.token_hex(4)}")
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a memory cgroup: {error.strerror}")
    group = Cgroup(folder)
    try:
        (folder / "memory.limit_in_bytes").write_text(str(nbytes))
        (folder / "memory.swappiness").write_text("0")
        yield group
        assert group.kills == 0
    finally:
        for pid in group._read("cgroup.procs").split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        wait_until(lambda: not group._read("cgroup.procs"))
        folder.rmdir()
