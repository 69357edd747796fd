"""Which files a model's folder has: by listing it or, where a store cannot list, by their names."""

import json
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from streamer.errors import DeniedError, FormatError, NotFoundError
from streamer.formats.distributed import names as distributed
from streamer.runtime.job import Job
from streamer.sources import layouts
from streamer.sources.base import Location, is_web_page
from streamer.sources.local import LocalLocation

from .folder_files import CONFIGS, is_plain_path

MOST_FILES = 100_000
USUAL_NAMES = (
    *CONFIGS,
    *("generation_config.json", "quantize_config.json", "hf_quant_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "normalizer.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
    *("chat_template.jinja", "chat_template.json", "scheduler_config.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"),
    *layouts.usual_names(None),
    *distributed.FIRST_FILES,
)
"""What to try in a folder that cannot be listed. `named_by` finds more in those that are there."""

_CONCURRENCY = 32
_IMPORT = re.compile(rb"^\s*from\s+\.(\w+)\s+import|^\s*from\s+\.\s+import\s+(\w+)", re.MULTILINE)


def folder_of(location: Location) -> Location:
    """The location itself if it is a folder, or else the folder that the file is in. It blocks."""
    if location.name.endswith("/"):
        return location
    try:
        file = location.open()
    except (NotFoundError, DeniedError):  # Web servers and S3 answer either for a folder.
        return location
    # A server may answer for a folder with its listing, and a store with an empty marker.
    is_folder = is_web_page(file.head) or (file.remote and not file.size)
    return location if is_folder else location.parent()


async def list_tree(
    job: Job,
    folder: Location,
    enter: Callable[[str, list[str]], bool] = lambda *_: True,
    left_out: Callable[[str], object] = lambda _: None,
) -> list[str] | None:
    """The path of each file in a folder and under it. `None` if the store cannot or may not list.

    `enter` is asked about each subfolder, with its path and the names in the folder that has it.
    `left_out` hears of each name that is no plain path, and each subfolder that is denied.
    """

    def children(path: str) -> list[str] | None:
        try:
            return (folder.child(path.rstrip("/")) if path else folder).children()
        except DeniedError:
            if isinstance(folder, LocalLocation) and not path:
                raise
            return None

    paths, level, seen = list[str](), [""], 0
    while level:
        listings = dict(zip(level, await job.map(children, level, _CONCURRENCY), strict=True))
        if listings.get("", ()) is None:
            return None
        level = []
        for parent, names in listings.items():
            if names is None:
                left_out(parent)
            for path in (parent + name for name in names or ()):
                if not is_plain_path(path.removesuffix("/")):
                    left_out(path)
                elif not path.endswith("/"):
                    paths.append(path)
                elif enter(path, names or []):
                    level.append(path)
            seen += len(names or ())
        if level and seen > MOST_FILES:  # Links can make a tree endless.
            raise FormatError(
                f"{folder.name} has more than {MOST_FILES} files; name one model's own folder"
            )
    return sorted(paths)


def named_by(path: str, data: bytes, *, guess: bool) -> list[str]:
    """The files that one file leads to: an index's shards and, with `guess`, all that may exist."""
    names = list[str]()
    # A broken file is for its reader to report.
    with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        if path.endswith(".json") and layouts.is_weights(posixpath.basename(path)):
            names += json.loads(data)["weight_map"].values()
        elif distributed.is_metadata(posixpath.basename(path)):
            names += distributed.named_in(data)
        if guess:
            names += _guesses(posixpath.basename(path), data)
    plain = (name.removeprefix("./") for name in names if isinstance(name, str))
    paths = {posixpath.join(posixpath.dirname(path), name) for name in plain}
    return sorted(filter(is_plain_path, paths))


def _guesses(name: str, data: bytes) -> Iterator[str]:
    yield from distributed.next_to(name)
    if name.endswith(".py"):
        yield from (f"{b''.join(found).decode()}.py" for found in _IMPORT.findall(data))
    elif name == "modules.json":
        yield from (f"{it['path']}/{file}" for it in json.loads(data) for file in USUAL_NAMES)
    elif name == "model_index.json":
        parts = [key for key, it in json.loads(data).items() if isinstance(it, list) and any(it)]
        files = (*USUAL_NAMES, *layouts.usual_names("fp16"))
        yield from (f"{part}/{file}" for part in parts for file in files if file != name)
    elif name.endswith("config.json"):
        config = json.loads(data)
        yield config.get("transformers_weights")
        modules = re.findall(r'"(\w+)\.\w+"', json.dumps(config.get("auto_map")))
        yield from (f"{module}.py" for module in modules)
