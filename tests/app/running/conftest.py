import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.rigs.processes import wait_until
from tests.rigs.tensors import write_sharded

RUN = [sys.executable, "-m", "streamer_app", "run"]
# It stands in for an engine, and the test does the loading. It has a worker, as engines do.
ENGINE = ["sh", "-c", 'sleep 600 & echo "$0" $$; read status; kill $!; exit $status', "{}"]


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@dataclass
class Run:
    process: subprocess.Popen
    folder: Path
    command: int
    family: list
    """Every process that it has started."""

    def __post_init__(self):
        self.paths = [self.folder.parent, self.folder.parent.resolve()]

    @property
    def holds_memory(self):
        links = []
        for fd in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with suppress(OSError):
                links.append(os.readlink(fd))
        return any("streamer-model" in link for link in links)

    def finish(self, status=0):
        """Gives what it wrote to standard error."""
        output, errors = self.process.communicate(f"{status}\n", timeout=60)
        assert (self.process.returncode, output) == (status, ""), errors
        assert not any(map(os.path.lexists, self.paths))
        return errors

    def wait_until_nothing_is_left(self):
        wait_until(lambda: all(map(is_gone, self.family)))
        wait_until(lambda: not any(map(os.path.lexists, self.paths)))


@pytest.fixture
def model(tmp_path, tensors):
    folder = write_sharded(tensors, tmp_path / "llama").parent
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    (folder / "modeling.py").write_text("raise SystemExit")
    return folder


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Starts `streamer run`, in a session of its own, and waits for its command."""
    monkeypatch.setenv("STREAMER_FOLDER_ROOT", str(tmp_path / "folders"))
    with ExitStack() as stack:

        def run(*arguments, command=ENGINE, wrap=lambda *words: words):
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            words = wrap(*RUN, *map(str, arguments), "--", *command)
            process = subprocess.Popen(words, text=True, start_new_session=True, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            line = process.stdout.readline()
            assert line, process.stderr.read()
            folder, pid = line.split()
            family = psutil.Process(process.pid).children(recursive=True)
            return Run(process, Path(folder), int(pid), family)

        yield run
