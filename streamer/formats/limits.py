"""What a file may ask of its reader. Each limit is far above what real models need."""

from streamer.errors import FormatError
from streamer.sources.base import Source
from streamer.units import MiB

MAX_TENSORS = 2_000_000
PARSED_TENSOR_BYTES = 3000  # An upper estimate for a pickle or a tensorizer index.
MAX_RANK = 64
MAX_TABLE_BYTES = 256 * MiB  # For a pickle, a zip directory, or tensorizer's index.
MAX_NESTING = 100

MAX_INFLATION = 1032  # The most that deflate can do.
MAX_PICKLE_INFLATION = 64


def require_limit(source: Source, what: str, found: int, limit: int) -> None:
    if found > limit:
        raise past_limit(source, what, limit, f"is {found},")


def past_limit(source: Source, what: str, limit: int, amount: str = "is") -> FormatError:
    return FormatError(
        f"{source.name}: {what} {amount} above the limit of {limit}; "
        "fetch it again, or save it in smaller or plainer parts"
    )


def is_shape(shape: object) -> bool:
    if not isinstance(shape, (list, tuple)) or len(shape) > MAX_RANK:
        return False
    extent = 1
    for size in shape:
        if type(size) is not int or not 0 <= size < 1 << 59:
            return False
        extent *= size or 1  # torch's strides overflow even if a size of zero makes it empty.
    return extent < 1 << 59
