"""Accounting for the files of a folder that a load does not read.

Names excuse what a clean folder holds, so that it costs no request. The rest go by their bytes.
"""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from streamer.errors import NotFoundError, StreamerError, quote, quote_all
from streamer.formats import READABLE, foreign, kind_of
from streamer.formats.distributed.names import is_member, is_metadata
from streamer.formats.index import Index
from streamer.runtime.job import Job
from streamer.sources import layouts
from streamer.sources.base import Location, OutageError, Source

MOST_LOOKS = 32
"""How many files are opened, and subfolders listed, to account for one folder."""

_SIDE_FILE = re.compile(
    r"\..*|.*\.(jsonl?|txt|md|rst|ya?ml|toml|ini|cfg|xml|html?|pdf|[ct]sv|log|lock|sig|md5|sha256"
    r"|aria2|py|ipynb|sh|js|c|cpp|cu|h|jinja2?|tiktoken|spm|vocab|codes|bpe|parquet|arrow"
    r"|png|jpe?g|gif|webp|svg|mp[34]|wav|flac|ogg|webm)"
    r"|(readme|licen[cs]e|notice|copying|use_policy|(model|docker|make)file)([_-]\w+)?"
    r"|.*(token|spiece|sentencepiece|spm|bpe).*\.model(\.v\w+)?|(openvino_\w*)?tokenizer\.bin"
    r"|manifest|delta-\d{5}"  # Those of a channel's full version.
    # A trainer's own files.
    r"|latest|events\.out\..*|.*optim_states\.pt"
    r"|(training_args|optim(izer)?|(lr_)?scheduler|rng|random|trainer|custom_checkpoint"
    r"|(scaler|sampler|dl)(?!.*\.safetensors$))"
    r"([_.-]?(\d+|states?|dict|rank|world_size|of))*+\.[a-z.]+"
)
_SIDE_FOLDER = re.compile(
    r"(\..*|__pycache__|docs?|examples?|figures?|images?|imgs?|media|scripts"
    r"|scheduler|feature_extractor|additional_chat_templates|\d+_(pooling|normalize)"
    # A trainer's own, and other layouts, variants and formats of the model.
    r"|runs|logs?|wandb|(last-)?checkpoints?([_-]?\d+)?|global_step\d+|(optimizer|.*_fsdp)_\d+"
    r"|original|sharded|metal|(fp|bf)\d+|onnx|openvino|coreml|gguf|.*\.mlpackage)/"
)
_EXPORT = re.compile(
    r"(?P<stem>.*?)\.(onnx([._]data)?|gguf|h5|keras|msgpack|ot|tflite|mlmodel|nemo|pte|engine)"
    r"|(openvino|ggml)[_-].*\.bin"
)
# What may differ between the names of the same weights.
_ALIAS = re.compile(r"^consolidated(\.\d+)?$|(pytorch|tf|flax|rust)_model(_fsdp)?")
_TAG = re.compile(r"[._-]((fp|bf)\d+|(non_)?ema|[0-9a-f]{8})$")  # `save` adds the last to shards.
# Variants that are plainly the same model. Others may be parts, like `model.vision.safetensors`.
_PRECISION = re.compile(r"(?i)(fp|bf|b?float|u?int|nf|q)\d\w*|(non?[_-])?ema")
# A distributed checkpoint's own files, and the rest of Lightning's or Megatron's state.
_OF_DISTRIBUTED = r".*\.(distcp|metadata)|(meta|common|train_state)\.pt"
_HEADER_KEY = re.compile(rb'"([^"]+)"\s*:\s*\{')
_BROKEN = foreign.Kind("named as weights, but is empty or in no known format", "fetch it again")


class Leftovers(NamedTuple):
    weights: dict[str, foreign.Kind]
    """By their paths in the folder. The first file that is found stands for its subfolder."""
    unknown: list[str]
    """Past the limit, or impossible to open."""


def find_leftovers(
    job: Job,
    folder: Location,
    names: Iterable[str],
    read: Collection[str] = (),
    variant: str | None = None,
    loaded: Sequence[Index] = (),
) -> Leftovers:
    """The weights among a folder's `names`, and under them, besides those in the paths `read`."""
    excused = _excuses(read, variant)
    waiting = deque(sorted((name for name in names if not excused(name)), key=_urgency))
    found, told, looks = Leftovers({}, []), set[str](), 0
    while waiting:
        path = waiting.popleft()
        # One file stands for its subfolder, and one for the ranks' files in the folder itself.
        if (top := "/" if is_member(path) and "/" not in path else path.partition("/")[0]) in told:
            continue
        if (looks := looks + 1) > MOST_LOOKS:
            found.unknown.append(path)
            continue
        try:
            if path.endswith("/"):
                inside = (path + name for name in folder.child(path[:-1]).children() or ())
                waiting += sorted((it for it in inside if not excused(it)), key=_urgency)
            elif kind := _weights_in(folder.child(path).open(), path, loaded):
                found.weights[path] = kind
                told.add(top)
        except StreamerError as error:  # A file that is not wanted must not fail the load.
            job.raise_if_cancelled()
            if not isinstance(error, NotFoundError) or layouts.is_weights(path):
                found.unknown.append(path)
            if isinstance(error, OutageError):
                looks = MOST_LOOKS
    return found


def warn_of_leftovers(
    job: Job,
    folder: Location,
    names: Collection[str],
    read: Collection[str],
    variant: str | None,
    loaded: Sequence[Index],
) -> None:
    weights, unknown = find_leftovers(job, folder, names, read, variant, loaded)
    # Name a subfolder, not its file, which may be one shard of many.
    readable = [re.sub(r"/[^/]*$", "/", it) for it, kind in weights.items() if kind is READABLE]
    if readable:
        job.warn(
            f"{folder.name} also holds weights that are left out: {quote_all(readable, MOST_LOOKS)}"
            "; name the file or subfolder to load, or give a list of all that belong together"
        )
    if others := [path for path, kind in weights.items() if kind is not READABLE]:
        job.warn(
            f"{folder.name} may hold more weights in {quote_all(others)}, which are left out: "
            f"{quote(others[0])} is {weights[others[0]]}"
        )
    if unknown:
        job.warn(
            f"{folder.name} may hold more weights in {quote_all(unknown)}, which were not "
            "examined; name the files to load"
        )
    # aria2 gives a file its name and its whole size first, and keeps this beside it until the end.
    if unfinished := sorted({f"{path}.aria2" for path in read}.intersection(names)):
        job.warn(
            f"{folder.name} holds {quote_all(unfinished)}, so its download is unfinished and "
            "tensors may have holes; let it finish"
        )


def _weights_in(file: Source, path: str, loaded: Sequence[Index]) -> foreign.Kind | None:
    """`None` if the file holds no weights, or is a variant of the tensors in `loaded`."""
    kind = kind_of(file)
    if kind is foreign.DISTRIBUTED and "/" in path:
        return READABLE
    if kind is READABLE and _may_be_a_part(path):
        held = {key.decode(errors="replace") for key in _HEADER_KEY.findall(file.head)}
        if any(entry.name in held for index in loaded for entry in index.entries):
            return None
    if path.endswith(".safetensors"):  # Whatever it holds, it stands in for weights.
        return kind or _BROKEN
    return kind if kind and kind.weights else None


def _may_be_a_part(path: str) -> bool:
    """Whether only its tensors' names can tell a variant of a model from a part of it."""
    group = layouts.group_of(path, None)
    if group is None or group.is_index or group.shards or group.suffix != ".safetensors":
        return False
    return "/" not in path and bool(group.variant and not _PRECISION.fullmatch(group.variant))


def _excuses(read: Collection[str], variant: str | None) -> Callable[[str], bool]:
    """Whether a path needs no look: it is read, is a side file, or repeats what is read."""
    files = [path.rpartition("/")[2] for path in read]
    groups = {group for file in files if (group := layouts.group_of(file, variant))}
    models = {_model_of(file, variant) for file in files} - {None}
    # Beside a whole model, a file for another runtime is taken for an export of it.
    whole = any((it.is_usual or it.is_index) and not it.is_adapter for it in groups)

    distributed = any(map(is_metadata, read))

    def excused(path: str) -> bool:
        name = path.lower().removesuffix("/").rpartition("/")[2]
        if path.endswith("/"):
            return _SIDE_FOLDER.fullmatch(name + "/") is not None
        if path in read or _SIDE_FILE.fullmatch(name) or (whole and _EXPORT.fullmatch(name)):
            return True
        if distributed and "/" not in path and re.fullmatch(_OF_DISTRIBUTED, path):
            return True
        group = layouts.group_of(path, variant)
        if "/" in path or (group and group.shards and group in groups):
            return False  # A subfolder has its own model, and an index may have missed a shard.
        return _model_of(path, variant) in models and not _may_be_a_part(path)

    return excused


def _model_of(name: str, variant: str | None) -> str | None:
    """The same for each format, variant and layout of a set of weights."""
    if group := layouts.group_of(name, variant):
        stem = group.stem
    elif export := _EXPORT.fullmatch(name):
        stem = export["stem"] or "model"
    else:
        return None
    return _ALIAS.sub("model", _TAG.sub("", stem))


def _urgency(path: str) -> tuple[bool, str]:
    return not layouts.is_weights(path), path
