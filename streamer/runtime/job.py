"""The lifetime of one load: its threads, its open files, its deadline and its cancellation."""

import asyncio
import inspect
import itertools
import math
import sys
import threading
import warnings
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import ExitStack, aclosing, asynccontextmanager, closing, contextmanager, suppress
from copy import copy
from traceback import walk_tb
from typing import Any, TypeVar, TypeVarTuple

from streamer.config import Config
from streamer.errors import DeadlineError, StreamerError, StreamerWarning

from .claims import Claim
from .guard import Guard
from .meter import Meter
from .workers import Workers, raise_if_exhausted

T = TypeVar("T")
R = TypeVar("R")
Args = TypeVarTuple("Args")

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Stopped(BaseException):
    """Unwinds a worker thread whose job has failed or been cancelled. Callers never see it."""


class Job:
    """What the stages of a load share. Make one with `open_job`."""

    def __init__(self, config: Config, guard: Guard | None = None) -> None:
        self.config = config
        self.longest_sleep = math.inf
        self.guard = guard or Guard()
        self.meter = Meter()
        self.warnings: list[str] = []
        self.pins: dict[str, object] = {}
        """What each name that can move, such as a branch, stands for. Children share them."""
        self.scratch = Claim()
        """What `claim_memory` has claimed. Release it when the stage that takes it has ended."""
        self._workers = Workers()
        self._resources = ExitStack()
        self._shared: dict[object, Any] = {}
        self._shared_lock = threading.RLock()
        self._stopped = threading.Event()
        self._wakers: dict[int, Callable[[], object]] = {}
        self._wakers_lock = threading.Lock()
        self._waker_keys = itertools.count()
        self._failure: BaseException | None = None

    def child(self, config: Config) -> "Job":
        """A job that can fail without failing this one. It stops and closes when this one does."""
        child = Job(config, self.guard)
        child.meter, child.warnings, child.pins = self.meter, self.warnings, self.pins
        self._resources.enter_context(self.on_cancel(child.stop))
        self.add_cleanup(child.close)
        return child

    async def run(self, function: Callable[[*Args], T], *args: *Args) -> T:
        """Call `function` on a worker thread, and never return while it is still running.

        Cancelling an `await` does not stop a thread, so cancellation stops the job and waits.
        """
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()
        results: list[T] = []
        errors: list[BaseException] = []

        def announce() -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(ended.set)

        def task() -> Callable[[], None]:
            try:
                results.append(function(*args))
            except BaseException as error:
                _release_frames(error)
                if not isinstance(error, Exception | Stopped):
                    # A callback raised SystemExit or the like. Pass it on as the job's failure,
                    # since asyncio would take it as a reason to stop its loop.
                    self.abort(error)
                errors.append(error if isinstance(error, Exception) else Stopped())
            return announce

        self._workers.submit(task)
        cancelled = False
        while not ended.is_set():
            try:
                await ended.wait()
            except asyncio.CancelledError:
                cancelled = True
                self.stop()
        if cancelled:
            results.clear()
            raise asyncio.CancelledError
        if errors:
            raise errors.pop()
        return results.pop()

    async def gather(self, *coroutines: Coroutine[Any, Any, object]) -> None:
        """Run them all. The first failure stops the job, and is raised once all have ended."""
        async with asyncio.TaskGroup() as group:
            for coroutine in coroutines:
                self.spawn(group, coroutine)
        self.raise_if_cancelled()

    def spawn(self, group: asyncio.TaskGroup, coroutine: Coroutine[Any, Any, object]) -> None:
        """Add a task whose failure becomes the job's, and so stops the others."""

        async def guarded() -> None:
            try:
                await coroutine
            except Stopped:
                pass
            except Exception as error:
                self.abort(error)

        # Close the coroutine, or a task cancelled before it starts warns that it was never awaited.
        group.create_task(guarded()).add_done_callback(lambda _: coroutine.close())

    async def map(
        self, function: Callable[[T], R], items: Iterable[T], concurrency: int
    ) -> list[R]:
        """Call `function` on each item, `concurrency` at a time, starting them in order."""
        numbered = list(enumerate(items))
        waiting = iter(numbered)
        results: dict[int, R] = {}

        async def worker() -> None:
            for number, item in waiting:
                self.raise_if_cancelled()
                results[number] = await self.run(function, item)

        await self.gather(*(worker() for _ in range(min(concurrency, len(numbered)))))
        return [results[number] for number, _ in numbered]

    def claim_memory(self, name: str, nbytes: int) -> None:
        """Call on a worker thread, before the file `name` takes host memory besides its weights."""
        self.guard.check_memory(name, nbytes)
        self.scratch.add(name, nbytes)

    def warn(self, message: str) -> None:
        """Tell the caller, from any thread. A daemon passes `warnings` on to its client."""
        self.warnings.append(message)
        warnings.warn(message, StreamerWarning, stacklevel=1)

    def abort(self, error: BaseException) -> None:
        """Fail the job from any thread. The first cause is the one that the caller sees."""
        if not self._stopped.is_set():
            self._failure = self._failure or error
        self.stop()

    @property
    def failure(self) -> BaseException | None:
        """What `abort` was given."""
        return self._failure

    @property
    def stopped(self) -> bool:
        return self._stopped.is_set()

    def stop(self) -> None:
        with self._wakers_lock:
            if not self._stopped.is_set():
                self._stopped.set()
                for wake in self._wakers.values():
                    wake()

    def raise_if_cancelled(self) -> None:
        if self._stopped.is_set():
            raise Stopped

    def sleep(self, seconds: float) -> None:
        if self._stopped.wait(min(seconds, self.longest_sleep)):
            raise Stopped

    @contextmanager
    def on_cancel(self, wake: Callable[[], object]) -> Iterator[None]:
        """While the body runs, stopping the job calls `wake`, which must unblock it at once."""
        key = next(self._waker_keys)
        with self._wakers_lock:
            self.raise_if_cancelled()
            self._wakers[key] = wake
        try:
            yield
        finally:
            with self._wakers_lock:
                del self._wakers[key]

    def add_cleanup(self, close: Callable[[], object]) -> None:
        """Call `close` when the job ends, after all its threads have."""
        self._resources.callback(close)

    def shared(self, key: object, make: Callable[[], T]) -> T:
        """The job's one instance of something costly, such as a connection pool."""
        with self._shared_lock:
            if key not in self._shared:
                self._shared[key] = make()
            instance: T = self._shared[key]
            return instance

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keep the body to the deadline, and raise the job's first failure if it has one."""
        callers = sys.exception()
        deadline = asyncio.timeout(self.config.deadline)
        try:
            try:
                async with deadline:
                    yield
            except Stopped:
                pass
            except TimeoutError:
                if not deadline.expired():
                    raise
                raise DeadlineError(
                    f"the deadline of {self.config.deadline:g} s passed with "
                    f"{self.meter.completed.value} of {self.meter.total_bytes} bytes loaded; "
                    "check the store, or raise Config.deadline"
                ) from None
            else:
                if self._failure is None:
                    return
            raise self._failure or asyncio.CancelledError
        except BaseException as error:
            _release_frames(error, until=callers)
            # Keep a copy with no traceback, for the other calls that share this job.
            ours = isinstance(self._failure, StreamerError)
            self._failure = copy(self._failure) if ours else None
            raise_if_exhausted(error)
            raise

    def close(self) -> None:
        self.stop()
        self._workers.close()
        self._resources.close()
        self._shared.clear()
        self.scratch.release()

    async def aclose(self) -> None:
        """`close`, with the cleanups off the loop, since closing a file can take long."""
        self.stop()
        with closing(self):
            if self._workers.started:
                await self.run(self._resources.close)


@asynccontextmanager
async def open_job(config: Config, guard: Guard | None = None) -> AsyncIterator[Job]:
    """A job that keeps its deadline and leaves nothing behind, however the body ends."""
    async with aclosing(Job(config, guard)) as job, job.running():
        yield job


def raise_if_task_cancelled() -> None:
    """For a loop that outlives its errors, one of which may have replaced its cancellation."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


def _release_frames(error: BaseException | None, until: BaseException | None = None) -> None:
    """Clear the locals of our frames, so that a stored exception does not keep half a model alive.

    The caller's frames keep theirs for debugging. The standard library's are cleared too, and so
    are all those of the errors that one of ours replaced.
    """
    seen, replaced = {id(until)}, False
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        ours = False
        for frame, _ in walk_tb(error.__traceback__):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            ours = package in ("streamer", "streamer_app")
            # Clearing a suspended coroutine ends it, and it may be one of the caller's.
            suspendable = frame.f_code.co_flags & _SUSPENDABLE
            if ours or (not suspendable and (replaced or package in sys.stdlib_module_names)):
                with suppress(RuntimeError):  # It is still running.
                    frame.clear()
        replaced |= ours
        error = error.__cause__ or error.__context__
