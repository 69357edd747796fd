"""Blocking callers reach the async core here.

Each call gets a thread and a uvloop loop of its own. So it works inside a running loop and after
`fork`, and nothing outlives it.
"""

import atexit
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, TypeVar

import uvloop

T = TypeVar("T")


class Background(Generic[T]):
    """A coroutine running on its own thread. `on_end` is called there, last of all."""

    def __init__(
        self, coroutine: Coroutine[Any, Any, T], on_end: Callable[[], object] = lambda: None
    ) -> None:
        self._pid = os.getpid()
        self._loop = uvloop.new_event_loop()
        self._task = self._loop.create_task(coroutine)
        self._outcome: Future[T] = Future()
        self._ended = threading.Event()
        self._thread = threading.Thread(
            target=self._drive, args=(on_end,), name="streamer-loop", daemon=True
        )
        self._thread.start()

    def result(self) -> T:
        """Wait for the end. Ctrl-C cancels the coroutine and waits for it to clean up."""
        try:
            self._ended.wait()
        finally:
            self.cancel()
        return self._outcome.result()

    def cancel(self) -> None:
        if self._pid != os.getpid() or self._thread is threading.current_thread():
            return
        with suppress(RuntimeError):  # The loop has closed already.
            self._loop.call_soon_threadsafe(self._task.cancel)
        # The garbage collector may close a stream on one of that stream's own threads.
        if not threading.current_thread().name.startswith("streamer-") or self._ended.is_set():
            self._thread.join()

    def _drive(self, on_end: Callable[[], object]) -> None:
        _running.add(self)
        try:
            try:
                self._outcome.set_result(self._loop.run_until_complete(self._task))
            except BaseException as error:
                # The task gives its traceback only to the first that asks, so keep the error.
                self._outcome.set_exception(error)
            self._loop.run_until_complete(self._loop.shutdown_asyncgens())
            self._loop.run_until_complete(self._loop.shutdown_default_executor())
        finally:
            self._loop.close()
            _running.discard(self)
            self._ended.set()
            on_end()


_running: set[Background[Any]] = set()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    return Background(coroutine).result()


@atexit.register
def _cancel_running() -> None:
    for background in list(_running):
        background.cancel()
