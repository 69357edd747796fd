"""Standing in for a command: it gets our signals, and we end as it does.

With a terminal the two share a process group, so that job control sees one job. Without one the
command has a group of its own, so that a signal to ours reaches it only once.
"""

import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from signal import SIGCHLD, SIGCONT, SIGHUP, SIGKILL, SIGTERM
from typing import NoReturn

from streamer.errors import OptionError, quote
from streamer.runtime.linux import adopt_orphans

from .janitor import Janitor, descendants, send

_IGNORED_BY_PYTHON = {signal.SIGPIPE, signal.SIGXFSZ}
_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_HARMLESS = {SIGCHLD, SIGCONT, signal.SIGURG, signal.SIGWINCH}
_WATCHED = signal.valid_signals() - _IGNORED_BY_PYTHON
_FROM_KERNEL = 0x80
_THIS_THREADS = 0x20000000  # __WNOTHREAD. Other threads wait for children of their own.
_GRACE_SECONDS = 5.0


class Supervisor:
    """Make it on the main thread before any other, since all must block the signals.

    Its statuses are those of `subprocess`: negative for death by a signal.
    """

    def __init__(self) -> None:
        self.environment = dict(os.environ)
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
        signal.signal(SIGCHLD, signal.SIG_DFL)

    def wake(self) -> None:
        """From any thread, make `wait_until` ask again."""
        signal.pthread_kill(threading.main_thread().ident or 0, SIGCHLD)

    def wait_until(self, is_ready: Callable[[], bool]) -> int | None:
        """Before there is a command, signals act on us. Gives a status if one has ended the run."""
        while not is_ready():
            number = signal.sigwaitinfo(_WATCHED).si_signo
            if number in _HARMLESS or signal.getsignal(number) == signal.SIG_IGN:
                continue
            if number not in _STOPS:
                return -number
            _take(number)
        return None

    def run(self, command: Sequence[str], janitor: Janitor, started: Callable[[], object]) -> int:
        adopt_orphans()
        shares_group = _has_terminal()
        group = {} if shares_group else {"setpgroup": 0}
        try:
            pid = os.posix_spawnp(
                command[0],
                list(command),
                self.environment,
                setsigmask=self._mask,
                setsigdef=_IGNORED_BY_PYTHON,
                **group,  # type: ignore[arg-type]
            )
        except OSError as error:
            raise OptionError(f"cannot start {quote(command[0])}: {error.strerror}") from None
        janitor.note(command=pid)
        started()
        with open(os.devnull, "r+b") as nothing:  # So that a pipe ends when the command closes it.
            for fd in (0, 1):
                if fd != nothing.fileno() and _is_inherited(fd):
                    os.dup2(nothing.fileno(), fd)
        status = _follow(pid, shares_group)
        if status < 0:  # It had no chance to end its workers, which may hold the model.
            _end_descendants(but=janitor.pid)
        janitor.note(command=None)
        return status


def exit_with(status: int) -> NoReturn:
    """At once, whatever other threads are doing."""
    with suppress(OSError, AttributeError):
        sys.stderr.flush()
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _take(-status)
    os._exit(status if status >= 0 else 128 - status)  # A container's process 1 gets this far.


def _follow(pid: int, shares_group: bool) -> int:
    asked_to_stop, is_stopped = 0, False
    while True:
        arrived = signal.sigwaitinfo(_WATCHED)
        if (number := arrived.si_signo) != SIGCHLD:
            # A terminal signals the whole group, but tells only the session's leader of a hang-up.
            from_terminal = arrived.si_code == _FROM_KERNEL and not (
                number in (SIGHUP, SIGCONT) and os.getsid(0) == os.getpid()
            )
            if not (shares_group and (from_terminal or arrived.si_pid == pid)):
                is_for_job = not shares_group and number in (*_STOPS, SIGCONT)
                send([-pid if is_for_job else pid], number)
            if number in (*_STOPS, SIGCONT):
                asked_to_stop = 0 if number == SIGCONT else number
        changes = os.WNOHANG | os.WUNTRACED | os.WCONTINUED | _THIS_THREADS
        while (change := os.waitpid(-1, changes))[0]:
            if change[0] == pid and (os.WIFEXITED(change[1]) or os.WIFSIGNALED(change[1])):
                return os.waitstatus_to_exitcode(change[1])
            is_stopped = os.WIFSTOPPED(change[1]) if change[0] == pid else is_stopped
        if asked_to_stop and is_stopped:
            _take(asked_to_stop)
            asked_to_stop = 0


def _take(number: int) -> None:
    """Let a signal do to this process what it does by default."""
    with suppress(OSError):  # SIGKILL has no handler to reset.
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def _end_descendants(but: int) -> None:
    def left() -> set[int]:
        return set(descendants(os.getpid())) - {but}

    send(left(), SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    while left() and time.monotonic() < deadline:
        time.sleep(0.02)
    send(left(), SIGKILL)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _is_inherited(fd: int) -> bool:
    """False if we were started without it, so that the number now stands for a file of ours."""
    return (sys.__stdin__, sys.__stdout__)[fd] is not None
