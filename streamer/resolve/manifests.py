"""The JSON files that say where the weights are: a shard index, and `config.json`."""

import json
import re

from streamer.errors import FormatError, quote
from streamer.formats import foreign, format_of
from streamer.formats.parsing import stays_inside as stays_inside
from streamer.runtime.job import Job
from streamer.sources.base import Source
from streamer.units import MiB

_LONGEST_INDEX = 256 * MiB
_LONGEST_CONFIG = 64 * MiB
_PARSED_ITEM_BYTES = 400  # For each member or container, besides its text.
# The key, unless its value asks for what the naming rules choose anyway.
_DECLARATION = rb'transformers_weights(?!"\s*:\s*(null|"model\.safetensors"))'


def is_shard_index(source: Source) -> bool:
    """Whether a file is meant as an index. Parsing it tells whether it is one."""
    return format_of(source.head) is None and (
        source.name.endswith(".json")
        or re.match(rb'\s*\{\s*["}]', source.head) is not None
        or _mentions(rb'"weight_map"\s*:', source.head)
    )


def read_shard_index(job: Job, source: Source) -> dict[str, str]:
    """The file that supplies each tensor."""
    metadata, weight_map = read_index_file(job, source)
    if "delta_encoding" in metadata:
        raise FormatError(
            f"{source.name} lists compressed deltas, not weights; put its metadata before its "
            "weight_map, and load its folder"
        )
    return weight_map


def read_index_file(
    job: Job, source: Source, *, may_be_empty: bool = False
) -> tuple[dict[str, object], dict[str, str]]:
    """An index's metadata, and its weight map."""
    name = source.name
    if source.size > _LONGEST_INDEX:
        raise FormatError(
            f"{name} has {source.size} bytes, above the {_LONGEST_INDEX} allowed for an index; "
            "name an index, a weights file or a folder"
        )

    def unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
        fields = dict(pairs)
        for key, value in pairs:
            if value is not fields[key] and value != fields[key]:
                raise FormatError(f"{name} gives {quote(key)} two values; remove one")
        return fields

    try:
        index = json.loads(_read_json(job, source, source.size), object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise _no_index(source, f"is not valid JSON ({error}); fetch it again") from None
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not (weight_map or may_be_empty):
        raise _no_index(source, "has no weight_map; name an index, a weights file or a folder")
    paths: dict[str, str] = {}
    for tensor, shard in weight_map.items():
        if not (isinstance(shard, str) and shard in paths):
            if not stays_inside(shard):
                raise FormatError(
                    f"{name} puts {quote(tensor)} in {quote(shard)}; a shard's path must lie "
                    "within the index's folder"
                )
            paths[shard] = shard.removeprefix("./")
        weight_map[tensor] = paths[shard]
    return metadata if isinstance(metadata := index.get("metadata"), dict) else {}, weight_map


def declared_weights(job: Job, config: Source) -> str | None:
    """The file that a `config.json` names in `transformers_weights`, if it does."""
    text = _read_json(job, config, min(config.size, _LONGEST_CONFIG))
    try:
        path = json.loads(text).get("transformers_weights")
    except (ValueError, RecursionError, AttributeError) as error:
        if not _mentions(_DECLARATION, text):
            return None  # A broken config does not keep the weights from loading.
        cause = error if isinstance(error, ValueError) else "it is no plain object"
        raise FormatError(
            f"{config.name} chooses the weights with transformers_weights, but is not a valid "
            f"config ({cause}); mend it, or name the file to load"
        ) from None
    if path is not None and not stays_inside(path):
        raise FormatError(
            f"{config.name} gives transformers_weights as {quote(path)}; it must be a path within "
            "the model's folder"
        )
    return None if path is None else str(path).removeprefix("./")


def _read_json(job: Job, source: Source, nbytes: int) -> bytes:
    """Read the text, and claim what parsing it takes: from 2 to over 30 times its size."""
    job.claim_memory(source.name, 2 * nbytes)
    text = source.read(0, nbytes)
    items = sum(map(text.count, b",[{"))
    # One wide character makes every character of its string take four bytes.
    width = 1 if text.isascii() and b"\\u" not in text else 4
    job.claim_memory(source.name, 2 * width * nbytes + items * _PARSED_ITEM_BYTES)
    return text


def _mentions(pattern: bytes, text: bytes) -> bool:
    """Search what may not parse. Without its zeros, ASCII is the same in each of JSON's UTFs."""
    return re.search(pattern, text.replace(b"\0", b"")) is not None


def _no_index(source: Source, cause: str) -> FormatError:
    """Say what the file is instead, unless it is plainly an index, or only some text."""
    kind = foreign.identify(source.name, source.head)
    if kind in (None, foreign.TEXT) or _mentions(b"weight_map", source.head):
        return FormatError(f"{source.name} {cause}")
    return FormatError(f"{source.name} is {kind}")
