"""Pure: when a load should open one more connection."""

from dataclasses import dataclass

_KEEPING_UP = 0.7


@dataclass
class Growth:
    """Stores such as S3 cap each connection, not the client. While reads stay about as fast as
    the fastest so far, more of them add speed; once they slow down, they are sharing a limit."""

    readers: int
    most: int
    best_rate: float = 0.0

    def after_read(self, nbytes: int, seconds: float) -> bool:
        rate = nbytes / max(seconds, 1e-9)
        self.best_rate = max(self.best_rate, rate)
        grow = self.readers < self.most and rate >= _KEEPING_UP * self.best_rate
        self.readers += grow
        return grow
