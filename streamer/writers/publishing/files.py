"""The config and tokenizer files that are published with the weights."""

import os
import re
from pathlib import Path

from streamer.errors import OptionError, quote
from streamer.formats.channel.head import FOLDER, HEAD
from streamer.formats.channel.manifest import MANIFEST, MAX_FILES, MAX_FILES_BYTES
from streamer.formats.parsing import stays_inside
from streamer.sources import layouts, local_path
from streamer.urls import scheme_of

# The folder may be the base model's or a trainer's, whose weights and state are not wanted.
_OTHER_WEIGHTS = (".index.json", ".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".distcp")
_RESERVED = re.compile(rf"({MANIFEST}|delta-\d+)(/.*)?")


def parse_folder(files: str | os.PathLike[str] | None) -> Path | None:
    if files is None:
        return None
    given = os.fsdecode(files) if isinstance(files, str | os.PathLike) else ""
    if scheme_of(given) not in (None, "file") or not os.path.isdir(local_path(given)):
        raise OptionError(
            f"files must be a local folder of config and tokenizer files, not {quote(files)}"
        )
    folder = Path(local_path(given)).absolute()
    _listed(folder)
    return folder


def read_side_files(folder: Path | None) -> dict[str, bytes]:
    try:
        return {path: (folder / path).read_bytes() for path in _listed(folder)} if folder else {}
    except OSError as error:
        raise OptionError(f"{error.filename} cannot be read: {error.strerror}") from None


def _listed(folder: Path) -> list[str]:
    paths, nbytes = [], 0
    if not folder.is_dir():
        raise OptionError(f"{folder}, the publisher's folder of files, is gone; restore it")
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        within = Path(parent).relative_to(folder)
        # A subfolder with weights is another model, or a trainer's checkpoint.
        if within.parts and any(map(layouts.is_weights, names)):
            subfolders.clear()
            continue
        subfolders[:] = sorted(filter(_is_side_folder, subfolders))
        for name in sorted(filter(_is_side_file, names)):
            if not os.path.isfile(whole := os.path.join(parent, name)):
                continue
            path, nbytes = str(within / name), nbytes + os.path.getsize(whole)
            if _RESERVED.fullmatch(path) or not stays_inside(path):
                raise OptionError(f"a version cannot hold a file named {quote(path)}; rename it")
            paths.append(path)
            if len(paths) > MAX_FILES or nbytes > MAX_FILES_BYTES:
                raise OptionError(
                    f"{folder} has more than {MAX_FILES} files or {MAX_FILES_BYTES} bytes besides "
                    "weights; give a folder with only the config and tokenizer files"
                )
    return paths


def _is_side_folder(name: str) -> bool:
    return not (name.startswith(".") or name == "__pycache__" or FOLDER.fullmatch(name))


def _is_side_file(name: str) -> bool:
    is_weights = name.endswith((*layouts.WEIGHT_SUFFIXES, *_OTHER_WEIGHTS))
    return not (name.startswith(".") or name == HEAD or is_weights or layouts.is_weights(name))
