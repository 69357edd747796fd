"""The subfolders of a sentence-transformers model, such as `2_Dense/`, which are loaded apart."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from streamer.errors import StreamerWarning

_ONLY_MODULES = r".* also holds weights that are left out: ('(\w+_)?\d+_\w+/'(, )?)+;"


@contextmanager
def modules_loaded_apart() -> Iterator[None]:
    """Opening the model's folder warns that they are left out, which is then not so."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _ONLY_MODULES, StreamerWarning)
        yield
