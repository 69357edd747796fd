"""The ranks of one engine, which must all go on or all stop."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from streamer.errors import StreamerError

T = TypeVar("T")


class Ranks:
    """Those that vLLM's groups span between them. With no groups, this rank is alone."""

    def __init__(self, *groups: Any) -> None:
        self._groups = [group for group in groups if group.world_size > 1]
        self._heard: Exception | None = None

    def gather(self, value: T) -> list[T]:
        """Every rank's value. Raises if another rank has failed within `together`."""
        values = self._exchange(value)
        if errors := [it for it in values if isinstance(it, Exception)]:
            self._heard = errors[0]
            raise errors[0]
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the body fails on one rank, it fails on all: at their next `gather`, or at its end."""
        try:
            yield
        except Exception as error:
            if error is not self._heard:
                self._heard = error
                kind = type(error) if isinstance(error, StreamerError) else StreamerError
                self._exchange(kind(f"another rank failed: {error}"))
            raise
        self.gather(None)

    def _exchange(self, value: Any) -> list[Any]:
        values = [value]
        for group in self._groups:
            lists: list[Any] = [None] * group.world_size
            dist.all_gather_object(lists, values, group=group.cpu_group)
            values = [it for each in lists for it in each]
        return values
