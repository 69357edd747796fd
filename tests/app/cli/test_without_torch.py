"""The commands that look for torch. tests/test_without_torch.py has those that work without it."""

import json
import subprocess
import sys

import pytest

_MAIN = "import sys; sys.modules['torch'] = None; from streamer_app.cli import main; main()"
PROGRAM = [sys.executable, "-c", _MAIN]


def run(*arguments):
    return subprocess.run([*PROGRAM, *map(str, arguments)], capture_output=True, text=True)


def test_doctor_reports_that_torch_is_absent(start, checkpoint):
    daemon, client = start(program=PROGRAM)
    assert client.load(checkpoint, device="auto").device == "cpu"
    found = {
        it["check"]: it for it in json.loads(run("doctor", "--json", "--url", daemon.url).stdout)
    }
    assert found["gpu"]["status"] == "note" and "torch is not installed" in found["gpu"]["detail"]
    assert found["daemon"]["status"] == "ok"


@pytest.mark.parametrize("command", ["bench", "convert"])
def test_a_command_that_needs_torch_says_so_in_one_line(command, checkpoint, tmp_path):
    done = run(command, checkpoint, *[tmp_path / "out.pt"] * (command == "convert"))
    assert done.returncode == 1 and done.stderr.count("\n") == 1
    assert done.stderr.startswith("error: this command needs torch")


def test_a_driver_does_not_make_the_daemon_import_torch(start):
    script = """if True:
        import sys, streamer.devices
        class Refuser:
            def create_module(self, spec):
                sys.exit("torch was imported")
            exec_module = None
            def find_spec(self, name, *_):
                return type(sys.__spec__)(name, self) if name == "torch" else None
        sys.meta_path.insert(0, Refuser())
        streamer.devices._has_driver = lambda: True
        from streamer_app.cli import main
        main()
    """
    daemon, _ = start(program=[sys.executable, "-c", script], env={"CUDA_VISIBLE_DEVICES": "0"})
    assert daemon.call("GET", "/readyz")[0] == 200
