"""Reading the stores' environment variables."""

import os


def is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes", "y", "on")


def first_set(*names: str) -> str | None:
    """The first of these variables' values that is not empty."""
    return next(filter(None, map(os.environ.get, names)), None)
