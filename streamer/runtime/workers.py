"""Threads for the blocking work of one load."""

import errno
import queue
import threading
from collections.abc import Callable

from streamer.errors import BudgetError


def raise_if_exhausted(error: BaseException) -> None:
    """Raise `BudgetError` in place of an error that says no descriptor or thread is left."""
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        raise BudgetError(
            f"no file descriptor is left ({error.strerror}); close some, or raise `ulimit -n`"
        ) from error
    if isinstance(error, RuntimeError) and str(error) == "can't start new thread":
        raise BudgetError(
            f"cannot start a thread beside {threading.active_count()} others; "
            "lower Config.readers, or raise the limit on processes or memory"
        ) from error


def start_thread(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, name="streamer-worker", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise_if_exhausted(error)
        raise
    return thread


class Workers:
    """Starts a thread whenever none is idle, since a load's tasks wait on one another.

    Unlike `ThreadPoolExecutor`'s, these are daemon threads: readers held back by an abandoned
    `stream` must not keep the interpreter from exiting.
    """

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], Callable[[], None]] | None]
        self._tasks = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []

    @property
    def started(self) -> bool:
        return bool(self._threads)

    def submit(self, task: Callable[[], Callable[[], None]]) -> None:
        """Run `task`, then the function it returns, which announces its end."""
        if not self._idle.acquire(blocking=False):
            self._threads.append(start_thread(self._work))
        self._tasks.put(task)

    def close(self) -> None:
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()
        self._threads.clear()

    def _work(self) -> None:
        while task := self._tasks.get():
            announce = task()
            # Count as idle before announcing, or the next task would start a needless thread.
            self._idle.release()
            announce()
            del task, announce
