"""Starting the fresh processes that trials run in."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Outcome:
    loads: list[dict]
    """The figures of each load that finished."""
    error: str | None
    timed_out: bool


class Launcher(AbstractContextManager):
    """Starts `batch` processes at once, since importing torch takes longer than most trials.

    Each runs one trial. All have finished importing and are asleep before any is timed.
    """

    def __init__(self, batch: int = 1, root: Path = Path(__file__).parents[1]) -> None:
        self._root = root
        self._batch = batch
        self._idle: list[_TrialProcess] = []

    def fill(self) -> None:
        if not self._idle:
            self._idle = [_TrialProcess(self._root) for _ in range(self._batch)]
            for process in self._idle:
                process.wait_for("imported")

    def run(self, spec: dict, seconds: float, before_timing: Callable[[], None]) -> Outcome:
        self.fill()
        # A server that started after the process may have set variables for its clients.
        spec = spec | {"seconds": seconds, "environment": dict(os.environ)}
        with self._idle.pop() as process:
            process.send(json.dumps(spec))
            if process.wait_for("ready"):
                before_timing()
                process.send("go")
            return process.outcome(seconds)

    def __exit__(self, *exception) -> None:
        while self._idle:
            self._idle.pop().close()


class _TrialProcess(ExitStack):
    def __init__(self, root: Path) -> None:
        super().__init__()
        self._log = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.trial"],
            cwd=root,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )
        self._process = self.enter_context(process)
        self.callback(process.kill)

    def send(self, line: str) -> None:
        with suppress(BrokenPipeError):  # It has died, and `outcome` says how.
            os.write(self._process.stdin.fileno(), f"{line}\n".encode())

    def wait_for(self, line: str) -> bool:
        return f"{line}\n".encode() in self._process.stdout

    def outcome(self, seconds: float) -> Outcome:
        lines = (line.partition(b" ") for line in self._process.stdout)
        loads = [json.loads(rest) for word, _, rest in lines if word == b"figures"]
        status = self._process.wait()
        if status == -signal.SIGALRM:
            return Outcome(loads, f"it took more than {seconds:.0f} s", timed_out=True)
        self._log.seek(0)
        log = self._log.read().decode(errors="replace").strip()
        error = f"status {status}: {log[-400:]}" if status or not loads else None
        return Outcome(loads, error, timed_out=False)
