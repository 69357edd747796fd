"""Pure: what a file or a folder is when no format reads it, and what to do about it.

In each table the first row that matches wins. The patterns are compiled only when they are needed.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from streamer.errors import quote, quote_all
from streamer.sources.base import is_web_page
from streamer.sources.layouts import WEIGHT_SUFFIXES


class Kind(NamedTuple):
    what: str
    fix: str
    weights: bool = True
    """It may hold weights, or stands in for a file that does."""

    def __str__(self) -> str:
        return f"{self.what}; {self.fix}"


_EXPORT = "use the model's safetensors, or export them with the library that wrote this"
_FOLDER = "name the model's folder, or its file of weights"
_FETCH = "check the URL and credentials that fetched it"
_UNPACK = "unpack it, and name what comes out"
_SAVE = "and save its state_dict() with streamer.save"
_JOIN = "join them with the trainer's own converter, or give each rank its own file"

RANK_PIECES = Kind(
    "one rank's pieces of tensors, from torch's HuggingFaceStorageWriter",
    "name the folder that has every rank's files",
)
DISTRIBUTED = Kind(
    "a part of a torch distributed checkpoint",
    "name its .metadata, or the folder that has it and the .distcp files",
)
RANK_PART = Kind("one rank's part of a checkpoint", _JOIN)
TEXT = Kind("text, not weights", f"{_FOLDER}, or {_FETCH}", False)
_PAGE = Kind("an HTML page, not the weights", _FETCH, False)
_UNZIPPED = Kind("a part of an unpacked torch file", "name the file as it was, or zip it up again")
_TENSORFLOW = Kind("a part of a TensorFlow checkpoint or SavedModel", _EXPORT)
_UNFINISHED = Kind("an unfinished download", "let it finish, or fetch it again")
_ZERO = Kind(
    "a part of a DeepSpeed checkpoint, whose weights may be spread over the ranks' files",
    "join them with the checkpoint's zero_to_fp32.py",
)
_ONE_OF_SEVERAL = r"consolidated\.0*[1-9]\d*\.pth|mp_rank_0*[1-9].*|.*world_size_(?!1_)\d+_rank.*"
_UNFINISHED_SUFFIXES = (".incomplete", ".part", ".partial", ".crdownload", ".download", ".aria2")
_UNFINISHED_NAME = rf".*({'|'.join(map(re.escape, _UNFINISHED_SUFFIXES))})"

_BY_BYTES = {
    rb"version https://git-lfs": Kind("a Git LFS pointer, not the weights", "run `git lfs pull`"),
    rb"# xet version": Kind("a Xet pointer, not the weights", "fetch it with git-xet"),
    rb"(md5: \w+\s+)?outs:\s+- ": Kind("a DVC pointer, not the weights", "run `dvc pull`"),
    rb"[./\w]*/annex/objects/": Kind("a git-annex pointer, not the weights", "run `git annex get`"),
    rb"(\.\./)+blobs/[0-9a-f]{40}": Kind(
        "a link of a Hub cache that was copied as text", "copy the snapshot with `cp -rL`"
    ),
    rb"\s*<(\?xml|Error|!--|script)": Kind("a server's XML or HTML reply", _FETCH, False),
    rb'\s*\{\s*"(errors?|message|detail|code)"': Kind("a server's error, in JSON", _FETCH, False),
    rb'\s*\{.*"(added_tokens|tokenizer_class)"': Kind("a tokenizer's file", _FOLDER, False),
    rb'\s*\{.*"(model_type|architectures|_class_name|peft_type)"': Kind(
        "a model's config", _FOLDER, False
    ),
    rb"\n.\n.<(unk|pad|s)>": Kind("a SentencePiece tokenizer", _FOLDER, False),
    rb"(?=.{257}ustar).*model_(config\.yaml|weights)": Kind(
        "a NeMo archive", "unpack it with `tar xf`, and name its model_weights.ckpt"
    ),
    rb".{257}ustar": Kind(
        "a tar archive",
        "unpack it, or if it is in torch's first format (as torchvision's oldest weights are), "
        "load it with torch and save it again",
    ),
    rb"\x1f\x8b": Kind("compressed with gzip", _UNPACK),
    rb"\x28\xb5\x2f\xfd": Kind("compressed with zstd", _UNPACK),
    rb"\xfd7zXZ": Kind("compressed with xz", _UNPACK),
    rb"BZh[1-9]": Kind("compressed with bzip2", _UNPACK),
    rb"\x04\x22\x4d\x18": Kind("compressed with lz4", _UNPACK),
    rb"7z\xbc\xaf": Kind("a 7z archive", _UNPACK),
    rb"Rar!": Kind("a RAR archive", _UNPACK),
    rb"GGUF": Kind("a GGUF file, which is not supported", "use the model's safetensors"),
    rb"lmgg|fmgg|tjgg": Kind("a GGML file, which is not supported", "use the model's safetensors"),
    rb"MZqFpD": Kind("a llamafile, which is not supported", "use the model's safetensors"),
    rb"ftrt|ptrt": Kind("a TensorRT engine", "use the safetensors that it was built from"),
    rb".\0\0\0.\0\w+Spec\0": Kind(
        "a CTranslate2 model, as faster-whisper uses", "use the model that it was converted from"
    ),
    rb"\x89PNG|\xff\xd8\xff": Kind("an image, so in no known format of weights", _FOLDER, False),
    rb"\n.{1,3}\n.[\w/]+\x12.(Placeholder|Const)": Kind("a frozen TensorFlow graph", _EXPORT),
    rb"\x89HDF": Kind("an HDF5 file, such as Keras writes", _EXPORT),
    rb"\x93NUMPY": Kind("a NumPy array", "read it with numpy.load, and save it as safetensors"),
    rb"....TFL3": Kind("a TensorFlow Lite model", _EXPORT),
    rb"....ET\d\d": Kind("an ExecuTorch program", _EXPORT),
    rb"PAR1|ARROW1": Kind("a Parquet or Arrow table", _FOLDER, False),
    rb"\x08\x01\x12|model_checkpoint_path:": _TENSORFLOW,
    rb"\x08[\x02-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": Kind("a Core ML or ONNX model", _EXPORT),
    rb"([\x81-\x8f]|\xde..)[\xa1-\xbf\xd9].*[\xc7-\xc9].{1,4}\x01\x93": Kind(
        "a Flax checkpoint, in msgpack", _EXPORT
    ),
    rb"\x80[\x02-\x05].*torch\.distributed\.checkpoint": DISTRIBUTED,
    rb"\x80\x02.*\0storage.*ctorch\n\w+Storage\n": _UNZIPPED,
    rb"\x80[\x02-\x05].*(torch|numpy)": Kind(
        "a plain pickle, which is never run",
        "if you trust it, read it with pickle, and save its tensors with torch.save",
    ),
    # Not one that starts with a long integer, as a torch file does that is cut within its magic.
    rb"\x80[\x02-\x05][^\x8a]": Kind("a plain pickle, which is never run", _FOLDER, False),
    rb"\0{10,}\Z": Kind(
        "only zeros at its start, as a download or a copy is before it is written",
        "let that finish, or fetch it again",
    ),
    rb"[\t\n\r -~]{10,}\Z": TEXT,
}

# Files with no header of their own.
_BY_NAME = {
    r".*\.(data-\d+-of-\d+|ckpt(-\d+)?\.(index|meta))|(.*/)?variables\.index": _TENSORFLOW,
    r".*\.onnx[._]data": Kind("the data of an ONNX model", _EXPORT),
    r"(.*/)?openvino_[^/]*\.bin": Kind("the data of an OpenVINO model", _EXPORT),
    r".*/data/\d+": _UNZIPPED,
    _UNFINISHED_NAME: _UNFINISHED,
}

# Zip archives, by how the name of one of their members ends.
_BY_ZIP_MEMBER = {
    "/constants.pkl": Kind("a TorchScript program", "save its state_dict() instead"),
    "/archive_format": Kind(
        "a torch.export program (.pt2)", f"open it with torch.export.load, {_SAVE}"
    ),
    "/serialized_exported_program.json": Kind(
        "a torch.export program", f"use torch.export.load, {_SAVE}"
    ),
    "/.data/extern_modules": Kind(
        "a torch.package", f"open it with torch's PackageImporter, {_SAVE}"
    ),
    "/model.weights.h5": Kind("a Keras model (.keras)", _EXPORT),
    "/saved_model.pb": Kind("a zip of a TensorFlow SavedModel", _EXPORT),
}

# Files that a format reads, though their tensors may not be the model's.
_DOUBTFUL = {_UNFINISHED_NAME: _UNFINISHED, r".*zero_pp_rank_\w+_states\.pt": _ZERO}

# A name that tells what its whole folder is.
_BY_MEMBER = {
    r".*\.distcp": DISTRIBUTED,
    r"shard-\d+-model-\d+-of-\d+\.safetensors": RANK_PIECES,
    r".*zero_pp_rank_\w+\.pt|zero_to_fp32\.py": _ZERO,
    r"mp_rank_\d+.*|latest_checkpointed_iteration\.txt": Kind(
        "a part of a Megatron or DeepSpeed checkpoint, saved rank by rank", _JOIN
    ),
    rf"{_ONE_OF_SEVERAL}|.*rank[_-]?0+([._-].*)?\.(pt|pth|bin|safetensors)": RANK_PART,
    r"data\.pkl": _UNZIPPED,
    r"saved_model\.pb|.*\.data-\d+-of-\d+": _TENSORFLOW,
    r"_CHECKPOINT_METADATA|_METADATA|manifest\.ocdbt": Kind(
        "a part of an Orbax checkpoint", _EXPORT
    ),
    r"snapshots/": Kind("where a Hub cache keeps revisions", "name a folder in it, or use hf://"),
    r".*\.(part\d+(of\d+)?|001)": Kind("a part of a split file", "join the parts with `cat`"),
    _UNFINISHED_NAME: _UNFINISHED,
}


def identify(name: str, head: bytes) -> Kind | None:
    """What a file is, by its first bytes or, failing that, by its name."""
    if is_web_page(head):
        return _PAGE
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return identify_zip(_first_members(head))
    start = head[:4096].removeprefix(b"\xef\xbb\xbf")
    kinds = (kind for pattern, kind in _BY_BYTES.items() if re.match(pattern, start, re.DOTALL))
    return next(kinds, None) or _named(_BY_NAME, name)


def identify_zip(members: Collection[bytes]) -> Kind:
    """What a zip archive that is not a torch checkpoint is, by the names of its members."""
    names = [name.decode(errors="replace") for name in members if not name.endswith(b"/")]
    for ending, kind in _BY_ZIP_MEMBER.items():
        if any(f"/{name}".endswith(ending) for name in names):
            return kind
    if names and all(name.endswith(".npy") for name in names):
        return Kind(
            "a NumPy archive (.npz)",
            "read it with numpy.load, and save its arrays as tensors with streamer.save",
        )
    if weights := [name for name in names if name.endswith((*WEIGHT_SUFFIXES, ".distcp"))]:
        return Kind(f"a zip archive of a model's folder, with {quote_all(weights, 3)}", _UNPACK)
    pickles = [name for name in names if f"/{name}".endswith("/data.pkl")]
    if len(pickles) == 1:
        return Kind(
            f"a torch checkpoint that was unpacked and zipped again, with {quote(pickles[0])} at "
            "the wrong depth",
            "zip it so that one top folder holds data.pkl",
        )
    return Kind(
        f"a zip archive of {quote_all(names, 3) or 'no files'}, with {len(pickles)} data.pkl "
        "records, and a torch checkpoint has one",
        _UNPACK,
    )


def _first_members(head: bytes) -> list[bytes]:
    """The names in the local headers that a zip archive's first bytes hold."""
    headers = re.finditer(rb"PK\x03\x04.{22}(..)..", head, re.DOTALL)
    return [head[it.end() : it.end() + int.from_bytes(it[1], "little")] for it in headers]


def doubt_about(name: str) -> Kind | None:
    """Why a file of this name may hold wrong tensors, although its headers are valid."""
    # Every load asks, and compiling the patterns takes as long as mapping a model.
    return _named(_DOUBTFUL, name) if name.endswith((*_UNFINISHED_SUFFIXES, "_states.pt")) else None


def is_one_of_several(name: str) -> bool:
    """Whether a file's name shows that other ranks have saved other parts of its model."""
    return re.fullmatch(_ONE_OF_SEVERAL, name) is not None


def identify_folder(names: Collection[str]) -> tuple[str, Kind] | None:
    """The name that tells what a folder is, and what it tells."""
    for pattern, kind in _BY_MEMBER.items():
        if telling := min(filter(re.compile(pattern).fullmatch, names), default=None):
            return telling, kind
    return None


def _named(table: dict[str, Kind], name: str) -> Kind | None:
    return next((kind for pattern, kind in table.items() if re.fullmatch(pattern, name)), None)
