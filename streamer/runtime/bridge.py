"""Blocking callers reach the async core here.

Each call gets a thread and a uvloop loop of its own. So it works inside a running loop and after
`fork`, and nothing outlives it.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from typing import Any, Generic, TypeVar

import uvloop

from .workers import raise_if_exhausted

T = TypeVar("T")

_LOOP_DESCRIPTORS = 10


class Background(Generic[T]):
    """A coroutine for a thread of its own. `on_end` is called there, last of all.

    Call `start` inside the `try` whose `finally` calls `cancel`, since Ctrl-C may come at any line.
    """

    def __init__(
        self, coroutine: Coroutine[Any, Any, T], on_end: Callable[[], object] = lambda: None
    ) -> None:
        self.pid = os.getpid()
        self._coroutine, self._on_end = coroutine, on_end
        self._task: asyncio.Task[T] | None = None
        self._cancelled = False
        self._begun = threading.Lock()
        """Taken by the thread, or by a `cancel` that comes first. The taker ends the coroutine."""
        self._outcome: Future[T] = Future()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._drive, name="streamer-loop", daemon=True)

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError as error:
            raise_if_exhausted(error)
            raise

    def result(self) -> T:
        self._ended.wait()
        return self._outcome.result()

    def cancel(self) -> None:
        """Cancel the coroutine if it still runs, and wait for it to clean up."""
        if self.pid != os.getpid() or self._thread is threading.current_thread():
            return
        if self._begun.acquire(blocking=False):
            return self._coroutine.close()
        self._cancelled = True
        if self._task is not None:
            with suppress(RuntimeError):  # The loop has closed already.
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        # The garbage collector may close a stream on one of that stream's own threads.
        ours = threading.current_thread().name.startswith("streamer-")
        if self._thread.is_alive() and (self._ended.is_set() or not ours):
            self._thread.join()

    def _drive(self) -> None:
        if not self._begun.acquire(blocking=False):
            return
        _running.add(self)
        try:
            self._outcome.set_result(self._run_loop())
        except BaseException as error:
            # The task gives its traceback only to the first that asks, so keep the error.
            self._outcome.set_exception(error)
        finally:
            self._coroutine.close()
            _running.discard(self)
            self._ended.set()
            self._on_end()

    def _run_loop(self) -> T:
        with closing(_new_loop()) as loop:
            try:
                self._task = loop.create_task(self._coroutine)
                if self._cancelled:
                    self._task.cancel()
                return loop.run_until_complete(self._task)
            finally:
                loop.run_until_complete(loop.shutdown_asyncgens())
                loop.run_until_complete(loop.shutdown_default_executor())


def _new_loop() -> asyncio.AbstractEventLoop:
    try:
        # Make sure of its descriptors first, since libuv aborts the process for want of some.
        with ExitStack() as probes:
            for _ in range(_LOOP_DESCRIPTORS):
                probes.callback(os.close, os.eventfd(0))
        return uvloop.new_event_loop()
    except OSError as error:
        raise_if_exhausted(error)
        raise


_running: set[Background[Any]] = set()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    background = Background(coroutine)
    try:
        background.start()
        return background.result()
    finally:
        background.cancel()


@atexit.register
def _cancel_running() -> None:
    for background in list(_running):
        background.cancel()
