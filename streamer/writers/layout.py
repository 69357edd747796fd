"""What a format decides: where every byte goes, before the first is written."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from streamer.dtypes import DType
from streamer.errors import OptionError, quote

from .records import Record
from .store import Draft


class Layout(ABC):
    """One file. Making it refuses whatever the format cannot hold."""

    records: Sequence[Record]
    size: int

    @abstractmethod
    def write_record(self, number: int, draft: Draft) -> None:
        """May run on several threads, for different records."""

    @abstractmethod
    def write_framing(self, draft: Draft) -> None:
        """Write all the rest, once the records' checksums are known."""


def pour(record: Record, draft: Draft, offset: int, *sums: Callable[[memoryview], object]) -> None:
    for data, on_card in record.chunks():
        for update in sums:
            update(data)
        draft.write(offset, data, on_card)
        offset += len(data)


def unsupported(name: str, dtype: DType, format: str, fix: str) -> OptionError:
    return OptionError(f"cannot save {quote(name)}: {format} has no {dtype.name}; {fix}")


def require_loadable(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise OptionError(
            f"{what} would be {found}, above the {limit} that a load accepts in one file; save as "
            "safetensors shards, with shard_bytes"
        )
