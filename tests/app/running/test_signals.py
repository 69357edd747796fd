"""`streamer run` stands in for its command, and leaves nothing behind."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.rigs.processes import run_python, wait_until

from .conftest import RUN

# Real-time signals are queued, so one that came twice would be told twice.
TELLER = """
import os, signal, sys
told = {signal.SIGINT, signal.SIGUSR1, signal.SIGRTMIN, signal.SIGRTMAX}
signal.pthread_sigmask(signal.SIG_BLOCK, told)
print(sys.argv[1], os.getpid(), flush=True)
while True:
    print(signal.sigwaitinfo(told).si_signo, flush=True)
"""
TELLING = [sys.executable, "-S", "-c", TELLER, "{}"]
# Runs its arguments as a shell runs a job, on the terminal that is its input.
SHELL = """
import fcntl, os, signal, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGTTOU, signal.SIG_IGN)
if not (job := os.fork()):
    os.setpgid(0, 0)
    os.tcsetpgrp(0, os.getpid())
    os.execv(sys.argv[1], sys.argv[1:])
print("stopped by", os.WSTOPSIG(os.waitpid(job, os.WUNTRACED)[1]), flush=True)
os.killpg(job, signal.SIGCONT)
print("ended with", os.waitstatus_to_exitcode(os.waitpid(job, 0)[1]), flush=True)
"""


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def test_each_signal_reaches_the_command_once(run, model):
    running = run(model, command=TELLING)
    pid, output = running.process.pid, running.process.stdout
    for send, number in [(os.kill, signal.SIGUSR1), (os.killpg, signal.SIGRTMIN)]:
        send(pid, number)
        os.kill(pid, signal.SIGRTMAX)
        assert [int(output.readline()) for _ in range(2)] == [number, signal.SIGRTMAX]
    os.kill(pid, signal.SIGTSTP)
    wait_until(lambda: is_stopped(running.command))
    os.kill(pid, signal.SIGCONT)
    wait_until(lambda: not is_stopped(running.command))
    running.process.terminate()
    assert running.process.wait(60) == -signal.SIGTERM
    assert not running.folder.parent.exists()


def test_a_terminal_controls_both_as_one_job(model):
    keyboard, terminal = os.openpty()
    command = [sys.executable, "-S", "-c", SHELL, *RUN, model, "--", *TELLING]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, stdin=terminal, **options) as shell:
        try:
            folder, pid = shell.stdout.readline().split()
            job = psutil.Process(int(pid)).ppid()
            os.write(keyboard, b"\x03")
            assert int(shell.stdout.readline()) == signal.SIGINT
            os.kill(job, signal.SIGRTMAX)
            assert int(shell.stdout.readline()) == signal.SIGRTMAX
            os.write(keyboard, b"\x1a")
            assert shell.stdout.readline() == f"stopped by {signal.SIGTSTP:d}\n"
            os.kill(job, signal.SIGTERM)
            assert shell.stdout.readline() == f"ended with -{signal.SIGTERM:d}\n"
            assert not os.path.exists(folder)
        finally:
            shell.kill()
            os.close(keyboard)
            os.close(terminal)


@pytest.mark.parametrize("victim", ["run", "command", "group"])
def test_nothing_is_left_after_kill_9(run, model, victim):
    running = run(model)
    assert len(running.family) == 3
    pid = running.process.pid
    os.kill({"run": pid, "command": running.command, "group": -pid}[victim], signal.SIGKILL)
    assert running.process.wait(60) == -signal.SIGKILL
    running.wait_until_nothing_is_left()


def test_no_thread_starts_before_the_signals_are_blocked():
    script = (
        "import sys, streamer_app.cli, streamer_app.running.main; print('numpy' in sys.modules)"
    )
    assert run_python(script) == "False\n"  # numpy starts threads, which would take them.
