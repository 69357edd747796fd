"""Making small objects by the ten thousand, as a checkpoint of many tensors needs."""

import gc
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import repeat
from typing import Any, TypeVar

Row = TypeVar("Row", bound=tuple[Any, ...])

_MANY = 10_000

_lock = threading.RLock()
_pauses = 0
_was_enabled = False


def named_tuples(kind: type[Row], *columns: Iterable[object]) -> list[Row]:
    """One for each row of the shortest column. Give every field, even those with defaults.

    A named tuple's own constructor is a Python function, and takes three times as long.
    """
    return list(map(tuple.__new__, repeat(kind), zip(*columns, strict=False)))


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, whose scans would double the time of a many-tensor load.

    The switch is global, so keep this to stretches that do no I/O and run no caller's code.
    """
    global _pauses, _was_enabled
    with _lock:
        if not _pauses:
            _was_enabled = gc.isenabled()
            gc.disable()
        _pauses += 1
    try:
        yield
    finally:
        with _lock:
            _pauses -= 1
            if not _pauses and _was_enabled:
                _age_if_many()
                gc.enable()


def _age_if_many() -> None:
    """Move what piled up to the oldest generation, or it would be scanned at each on its way."""
    # Thawing would undo an application's own freeze. Python itself freezes a few hundred objects.
    if gc.get_count()[0] > _MANY and gc.get_freeze_count() < 1000:
        gc.freeze()
        gc.unfreeze()


def _resume_in_child() -> None:
    global _lock, _pauses
    if _pauses and _was_enabled:
        gc.enable()
    _lock, _pauses = threading.RLock(), 0


os.register_at_fork(after_in_child=_resume_in_child)
