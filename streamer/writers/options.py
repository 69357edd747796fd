"""The arguments of a save, checked once at the entry point."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from streamer.config import Config, parse_config
from streamer.errors import OptionError, quote, quote_all
from streamer.formats.tensorizer.headers import KEY_BYTES
from streamer.sources import local_path
from streamer.units import PAGE, MiB, parse_size
from streamer.urls import redact, scheme_of, split_bucket

_BY_SUFFIX = {
    ".safetensors": "safetensors",
    ".tensors": "tensorizer",
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), "pt"),
}
_BY_NAME = {suffix[1:]: format for suffix, format in _BY_SUFFIX.items()}
_BY_NAME |= {"tensorizer": "tensorizer", "torch": "pt"}
_IN_FOLDER = {
    "safetensors": "model.safetensors",
    "tensorizer": "model.tensors",
    "pt": "pytorch_model.bin",
}


@dataclass(frozen=True, kw_only=True)
class SaveOptions:
    path: str
    """An absolute path or an S3 URL: of the file, or of the one that shards are named after."""
    into_folder: bool
    format: str
    metadata: dict[str, str]
    key: str | bytes | None = field(repr=False)
    shard_bytes: int | None
    config: Config

    @property
    def keeps_views(self) -> bool:
        return self.format == "pt"

    @property
    def remote(self) -> bool:
        return scheme_of(self.path) is not None

    @property
    def chunk_bytes(self) -> int:
        """The most that is moved at once. Whole pages, so that a chunk holds whole elements."""
        return max(min(8 * MiB, self.config.staging_bytes // 16) // PAGE, 1) * PAGE


def parse_options(
    destination: str | os.PathLike[str],
    format: str | None,
    metadata: Mapping[str, str] | None,
    key: str | bytes | None,
    shard_bytes: int | str | None,
    config: Config | None,
) -> SaveOptions:
    path = parse_path(destination)
    by_suffix = _BY_SUFFIX.get(os.path.splitext(path)[1].lower())
    shards_without_suffix = shard_bytes is not None and not by_suffix
    into_folder = path.endswith("/") or os.path.isdir(path) or shards_without_suffix
    format = _parse_format(path, format, "safetensors" if into_folder else by_suffix)
    if key is not None:
        _check_key(key)
    for option, given, only in (
        ("metadata", bool(metadata), "safetensors"),
        ("shard_bytes", shard_bytes is not None, "safetensors"),
        ("key", key is not None, "tensorizer"),
    ):
        if given and format != only:
            raise OptionError(f"{path} would be {format}, but {option} needs {only}; change one")
    return SaveOptions(
        path=f"{path.rstrip('/')}/{_IN_FOLDER[format]}" if into_folder else path,
        into_folder=into_folder,
        format=format,
        metadata=_parse_metadata({} if metadata is None else metadata),
        key=key,
        shard_bytes=None if shard_bytes is None else _parse_shard_bytes(shard_bytes),
        config=parse_config(config),
    )


def require_text(text: str) -> None:
    """A lone surrogate is the one thing in a `str` that UTF-8 cannot carry."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise OptionError(f"{quote(text)} is not valid Unicode; check its encoding") from None


def parse_path(destination: str | os.PathLike[str]) -> str:
    path = os.fsdecode(destination) if isinstance(destination, str | os.PathLike) else ""
    scheme = scheme_of(path)
    if scheme == "s3":
        require_text(path)
        bucket, key = split_bucket(path)
        if not bucket or "@" in bucket:
            raise OptionError(f"{quote(redact(path))} names no bucket; write s3://bucket/key")
        return f"s3://{bucket}/{key}"
    if scheme not in (None, "file"):
        raise OptionError(f"cannot write to {quote(redact(path))}; use a path or an s3:// URL")
    path = local_path(path)
    if not path or "\0" in path:
        raise OptionError("destination must be a path or an s3:// URL, and not empty")
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _parse_format(path: str, format: object, implied: str | None) -> str:
    if format is None and implied is None:
        raise OptionError(
            f"the name {path} implies no format; end it in one of {quote_all(list(_BY_SUFFIX))}, "
            "or in / for a folder, or give the format"
        )
    if found := _BY_NAME.get(str(implied if format is None else format).lower().lstrip(".")):
        return found
    raise OptionError(f"format must be one of {quote_all(list(_IN_FOLDER))}, not {quote(format)}")


def _parse_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(metadata, Mapping):
        raise OptionError(f"metadata must be a mapping, not {type(metadata).__name__}")
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise OptionError(f"metadata {quote(key)} must be a string with a string as its value")
        require_text(key + value)
    return dict(metadata)


def _parse_shard_bytes(value: int | str) -> int:
    nbytes = parse_size(value) if isinstance(value, str) else value
    if type(nbytes) is not int or nbytes < 1:
        raise OptionError(f"shard_bytes must be a positive size, not {quote(value)}")
    return nbytes


def _check_key(key: object) -> None:
    if not isinstance(key, str | bytes) or not key:
        raise OptionError("key must be a passphrase (str) or a raw key (bytes), and not empty")
    if isinstance(key, bytes) and len(key) != KEY_BYTES:
        raise OptionError(
            f"a raw key has {KEY_BYTES} bytes, not {len(key)}; pass a passphrase as a str"
        )
    if isinstance(key, str) and any("\ud800" <= letter <= "\udfff" for letter in key):
        raise OptionError("the passphrase is not valid Unicode; check its encoding")
