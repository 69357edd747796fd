"""What a file may ask of its reader. Each limit is far above what real models need."""

from streamer.errors import FormatError
from streamer.sources.base import Source
from streamer.units import GiB, MiB

MAX_TENSORS = 2_000_000
PARSED_TENSOR_BYTES = 3000  # An upper estimate for a pickle or a tensorizer index.
MAX_RANK = 64
MAX_TABLE_BYTES = 256 * MiB
"""A pickle, a zip directory, or tensorizer's index."""

MAX_NESTING = 100
PICKLE_STEPS = 4_000_000
PICKLE_STEPS_PER_TENSOR = 64  # torch spends about 30.

MAX_INFLATION = 1032  # The most that deflate can do.
MAX_PICKLE_INFLATION = 64

MAX_CIPHER_CHUNK_BYTES = 64 * MiB
# libsodium's costliest preset is 4 passes over 1 GiB.
MAX_KDF_BYTES = GiB
MAX_KDF_WORK = 4 * GiB
MAX_KDF_SALTS = 4


def past_limit(source: Source, what: str, found: int | None, limit: int) -> FormatError:
    amount = "is" if found is None else f"is {found},"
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
        extent *= size or 1  # torch's strides overflow even where a zero empties the tensor.
    return extent < 1 << 59
