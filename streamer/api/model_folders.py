"""A model's config, tokenizer and templates, as a local folder. They are copied, never run."""

import fcntl
import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from streamer.config import Config, parse_config
from streamer.errors import DeniedError, FormatError, NotFoundError, SourceError
from streamer.formats import is_web_page
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import open_job
from streamer.sources.base import Location
from streamer.sources.cache import Locator
from streamer.sources.local import LocalLocation
from streamer.units import MiB
from streamer.urls import SourceArgument, parse_source, unsigned

_LARGEST_BYTES = 256 * MiB
_CONCURRENCY = 16
_CONFIGS = ("config.json", "params.json")
_SIDE_FILE = re.compile(
    r"(?!.*\.index\.(.*\.)?json$)\w[\w .+-]*"
    r"\.(json|txt|jinja|model(\.v\w+)?|spm|tiktoken|codes|vocab)"
)
# Named chat templates, and the modules of sentence-transformers.
_SUBFOLDER = re.compile(r"(additional_chat_templates|\d+_\w+)/")
_USUAL_NAMES = (
    *_CONFIGS,
    *("generation_config.json", "quantize_config.json", "hf_quant_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "normalizer.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
    *("chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("modules.json", "sentence_bert_config.json", "1_Pooling/config.json"),
)


def model_folder(
    source: SourceArgument,
    *,
    root: str | os.PathLike[str] | None = None,
    config: Config | None = None,
) -> Path:
    """A local folder with the config, tokenizer and template files that lie beside the weights.

    A local source's own folder is returned as it is. A remote source always gets the same folder
    under `root`, which each call brings up to date. `root` defaults to `$STREAMER_FOLDER_ROOT`, or
    else `streamer/folders` in the user's cache.

    Example:
        >>> tokenizer = AutoTokenizer.from_pretrained(streamer.model_folder("s3://models/llama/"))
    """
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = root or os.environ.get("STREAMER_FOLDER_ROOT") or f"{cache}/streamer/folders"
    root = Path(os.path.expanduser(root)).absolute()
    return run_blocking(_gather(parse_source(source)[0], root, parse_config(config)))


async def _gather(source: str, root: Path, config: Config) -> Path:
    async with open_job(config) as job:
        locator = Locator(job, [source], "side files")
        folder = await job.run(lambda: _folder_of(locator.locate(source)))
        listed = await job.run(_list, folder)
        if isinstance(folder, LocalLocation):
            _require_config(folder, listed or [])
            return Path(folder.name)
        names = _USUAL_NAMES if listed is None else listed
        fetched = await job.map(partial(_fetch, folder, guess=listed is None), names, _CONCURRENCY)
        files = {name: data for name, data in zip(names, fetched, strict=True) if data is not None}
        _require_config(folder, list(files))
        await locator.remember()
        path = root / _folder_name(folder, source)
        await job.run(_mirror, files, path)
        return path


def _folder_of(location: Location) -> Location:
    if location.name.endswith("/"):
        return location
    try:
        return location if is_web_page(location.open().head) else location.parent()
    except (NotFoundError, DeniedError):  # Web servers and S3 answer either for a folder.
        return location


def _list(folder: Location) -> list[str] | None:
    """The side files in a folder. `None` if the store cannot list it, or denies that."""
    try:
        children = folder.children()
    except DeniedError:
        if isinstance(folder, LocalLocation):
            raise
        return None
    if children is None:
        return None
    names = list(filter(_SIDE_FILE.fullmatch, children))
    for subfolder in filter(_SUBFOLDER.fullmatch, children):
        inside = folder.child(subfolder.rstrip("/")).children() or ()
        names += [subfolder + name for name in filter(_SIDE_FILE.fullmatch, inside)]
    return names


def _fetch(folder: Location, name: str, *, guess: bool) -> bytes | None:
    try:
        file = folder.child(name).open()
    except (NotFoundError, DeniedError) as error:
        # S3 denies a missing key to whoever may not list. For config.json, report the denial.
        if not guess or (isinstance(error, DeniedError) and name == _CONFIGS[0]):
            raise
        return None
    if guess and is_web_page(file.head):
        return None
    if file.size > _LARGEST_BYTES:
        raise FormatError(
            f"{file.name} has {file.size} bytes, above the {_LARGEST_BYTES} allowed for a config "
            "or tokenizer file; move it out of the model's folder"
        )
    return file.read(0, file.size)


def _require_config(folder: Location, names: list[str]) -> None:
    if not any(name in names for name in _CONFIGS):
        raise NotFoundError(
            f"{folder.name} has no config.json; name a model's folder, or a file within it"
        )


def _folder_name(folder: Location, source: str) -> str:
    """The same for the folder and for its files, however their URLs are signed."""
    name = folder.name.rstrip("/")
    identity = f"{name}?{unsigned(source).partition('?')[2]}"
    digest = hashlib.sha256(identity.encode(errors="replace")).hexdigest()
    label = re.sub(r"[^\w-]+", "-", name.rpartition("/")[2], flags=re.ASCII)[:64].strip("-")
    return f"{label or 'model'}-{digest[:16]}"


def _mirror(files: Mapping[str, bytes], folder: Path) -> None:
    """Make `folder` hold just these files. A reader sees each file whole, old or new."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            stack.callback(os.close, lock := os.open(folder, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX)  # All the ranks of a job do this at once.
            for name, data in files.items():
                if not ((path := folder / name).is_file() and path.read_bytes() == data):
                    path.parent.mkdir(exist_ok=True)
                    path.with_name(".partial").write_bytes(data)
                    path.with_name(".partial").replace(path)
            for path in list(folder.rglob("*")):
                if not path.is_dir() and str(path.relative_to(folder)) not in files:
                    path.unlink()
    except OSError as error:
        raise SourceError(
            f"cannot write the model's config files to {folder}: {error.strerror}; "
            "set STREAMER_FOLDER_ROOT to a writable folder"
        ) from None
