"""The entry point through which SGLang learns of `--load-format streamer`."""

import logging


def register() -> None:
    """SGLang calls this once in each of its processes, whatever the load format."""
    try:
        from .plugin import install
    except (ImportError, AttributeError) as error:
        logging.getLogger(__name__).info("--load-format streamer needs SGLang 1.0: %s", error)
    else:
        install()
