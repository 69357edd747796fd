"""A model's config, tokenizer and templates, as a local folder. They are copied, never run."""

import ctypes
import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from streamer.config import Config, parse_config
from streamer.errors import DeniedError, FormatError, IntegrityError, NotFoundError, SourceError
from streamer.formats import is_web_page
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import Job, open_job
from streamer.sources.base import Location
from streamer.sources.cache import Locator
from streamer.sources.local import LocalLocation
from streamer.units import MiB
from streamer.urls import SourceArgument, parse_source, scheme_of, unsigned

if TYPE_CHECKING:
    from .checkpoint import Checkpoint

_LARGEST_BYTES = 256 * MiB
_CONCURRENCY = 32
_MOST_FETCHES = 4
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_CONFIGS = ("config.json", "params.json")
# What a folder with no config is, by a file that it has.
_OTHER_FOLDERS = {
    "adapter_config.json": (
        "it is a PEFT adapter, such as a LoRA, and not a whole model; load the base model that its "
        "adapter_config.json names, and then call model.load_adapter"
    ),
    "model_index.json": "it is a diffusers pipeline; name the subfolder of one of its models",
}
_SIDE_FILE = re.compile(
    r"(?!.*\.index\.(.*\.)?json$)\w[\w .+-]*"
    r"\.(json|txt|jinja|model(\.v\w+)?|spm|tiktoken|codes|vocab)"
)
# Named chat templates, and the modules of sentence-transformers.
_SUBFOLDER = re.compile(r"(additional_chat_templates|\d+_\w+)/")
_USUAL_NAMES = (
    *_CONFIGS,
    *_OTHER_FOLDERS,
    *("generation_config.json", "quantize_config.json", "hf_quant_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "normalizer.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
    *("chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("modules.json", "sentence_bert_config.json", "1_Pooling/config.json"),
)


def model_folder(
    source: "SourceArgument | Checkpoint",
    *,
    root: str | os.PathLike[str] | None = None,
    config: Config | None = None,
) -> Path:
    """A local folder with the config, tokenizer and template files that lie beside the weights.

    A local source's own folder is returned as it is. A remote source always gets the same folder
    under `root`, which each call brings up to date. `root` defaults to `$STREAMER_FOLDER_ROOT`, or
    else `streamer/folders` in the user's cache.

    Given an open checkpoint, it fetches the files once, with that checkpoint's `config` and, on the
    Hub, from the commit that the checkpoint reads.

    Example:
        >>> tokenizer = AutoTokenizer.from_pretrained(streamer.model_folder("s3://models/llama/"))
    """
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = root or os.environ.get("STREAMER_FOLDER_ROOT") or f"{cache}/streamer/folders"
    root = Path(os.path.expanduser(root)).absolute()
    if hasattr(source, "_model_folder"):  # To import `Checkpoint` would import torch.
        return run_blocking(source._model_folder(root))
    return run_blocking(_in_new_job(parse_source(source)[0], root, parse_config(config)))


async def _in_new_job(source: str, root: Path, config: Config) -> Path:
    async with open_job(config) as job:
        return await gather_folder(job, source, root)


async def gather_folder(job: Job, source: str, root: Path) -> Path:
    """A job fetches a source's side files once, and gives the same ones at every later call."""
    fetched: dict[str, tuple[str, dict[str, bytes]]] = job.shared(gather_folder, dict)
    if source not in fetched:
        locator = Locator(job, [source], "side files")
        folder = await job.run(lambda: _folder_of(locator.locate(source)))
        if isinstance(folder, LocalLocation):
            listed = await job.run(_list, folder)
            _require_config(folder, listed or [])
            return Path(folder.name)
        name = _folder_name(folder, source)
        # A job reads one commit of the Hub, but the disk cache asks through a job of its own.
        is_pinned = scheme_of(source) == "hf" and job.config.cache_dir is None
        known = None if is_pinned else await job.run(_contents, root / name)
        files = await _fetch_one_version(job, folder, known)
        _require_config(folder, list(files))
        await locator.remember()
        fetched[source] = name, files
    name, files = fetched[source]
    await job.run(_mirror, files, root / name)
    return root / name


async def _fetch_one_version(
    job: Job, folder: Location, known: dict[str, bytes] | None
) -> dict[str, bytes]:
    """Fetch until two rounds in a row agree. `known` counts as one, and `None` needs no second."""
    for _ in range(_MOST_FETCHES):
        listed = await job.run(_list, folder)
        names = _USUAL_NAMES if listed is None else listed
        fetched = await job.map(partial(_fetch, folder, guess=listed is None), names, _CONCURRENCY)
        files = {name: data for name, data in zip(names, fetched, strict=True) if data is not None}
        if known is None or files == known:
            return files
        known = files
    raise IntegrityError(
        f"the config and tokenizer files of {folder.name} keep changing as they are read; load it "
        "again once it has been written"
    )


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
        others = (what for name, what in _OTHER_FOLDERS.items() if name in names)
        fix = next(others, "name a model's folder, or a file within it")
        raise NotFoundError(f"{folder.name} has no config.json; {fix}")


def _folder_name(folder: Location, source: str) -> str:
    """The same for the folder and for its files, however their URLs are signed."""
    name = folder.name.rstrip("/")
    identity = f"{name}?{unsigned(source).partition('?')[2]}"
    digest = hashlib.sha256(identity.encode(errors="replace")).hexdigest()
    label = re.sub(r"[^\w-]+", "-", name.rpartition("/")[2], flags=re.ASCII)[:64].strip("-")
    return f"{label or 'model'}-{digest[:16]}"


def _contents(folder: Path) -> dict[str, bytes]:
    """Empty if the folder cannot be read."""
    with suppress(OSError):
        paths = (path for path in folder.rglob("*") if not path.is_dir())
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    return {}


def _mirror(files: Mapping[str, bytes], folder: Path) -> None:
    """Make `folder` hold just these files. All of them change at once, or none."""
    staged = folder.with_name(f".{folder.name}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            stack.callback(os.close, lock := os.open(folder.parent, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX)  # All the ranks of a job do this at once.
            if (old := _contents(folder)) == files:
                return
            shutil.rmtree(staged, ignore_errors=True)  # A killed process may have left one.
            stack.callback(shutil.rmtree, staged, ignore_errors=True)
            for name, data in files.items():
                (path := staged / name).parent.mkdir(parents=True, exist_ok=True)
                if old.get(name) == data:
                    with suppress(OSError):  # Not every file system has hard links.
                        os.link(folder / name, path)
                if not path.exists():
                    path.write_bytes(data)
            _exchange(staged, folder)
    except OSError as error:
        raise SourceError(
            f"cannot write the model's config files to {folder}: {error.strerror}; "
            "set STREAMER_FOLDER_ROOT to a writable folder"
        ) from None


def _exchange(new: Path, folder: Path) -> None:
    """Where two folders cannot be swapped, as on NFS, `folder` is absent for a moment."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap is None or swap(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE):
        shutil.rmtree(old := new.with_suffix(".old"), ignore_errors=True)
        with suppress(FileNotFoundError):
            folder.rename(old)
        new.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
