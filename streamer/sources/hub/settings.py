"""The Hub's variables, read at each load. huggingface_hub reads them only when it is imported."""

import os
from pathlib import Path

from streamer.errors import DeniedError

PUBLIC_HUB = "https://huggingface.co"


def endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or PUBLIC_HUB).rstrip("/")


def offline() -> bool:
    return _is_set("HF_HUB_OFFLINE") or _is_set("TRANSFORMERS_OFFLINE")


def fills_cache() -> bool:
    return _is_set("STREAMER_FILL_HUB_CACHE") and not offline()


def cache_root() -> Path:
    return _path("HF_HUB_CACHE") or _path("HUGGINGFACE_HUB_CACHE") or _home() / "hub"


def token() -> str | None:
    from huggingface_hub import constants, get_token

    if _is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        return None
    file = _path("HF_TOKEN_PATH") or _home() / "token"
    try:
        if not os.environ.get("HF_OIDC_RESOURCE"):
            if given := os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN"):
                return given.strip()
            if not os.path.isfile(file):
                return None
            if file != Path(constants.HF_TOKEN_PATH):  # The library would read another file.
                return file.read_text().strip()
        return get_token()  # It refreshes and exchanges tokens.
    except Exception as error:
        raise DeniedError(
            f"the Hub's token cannot be had ({type(error).__name__}); run `hf auth login`"
        ) from None


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE")


def _path(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(os.path.expandvars(os.path.expanduser(value))) if value else None


def _home() -> Path:
    caches = _path("XDG_CACHE_HOME") or Path(os.path.expanduser("~/.cache"))
    return _path("HF_HOME") or caches / "huggingface"
