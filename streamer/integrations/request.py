"""One call of `from_pretrained`: a folder, and the weights of the same version."""

import json
import re
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import streamer
from streamer import Checkpoint
from streamer.errors import (
    FormatError,
    IntegrityError,
    NotFoundError,
    OptionError,
    StreamerError,
    StreamerWarning,
    quote,
    quote_all,
)

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)  # What a load casts.
# The libraries build models under settings that are process-wide, such as the default dtype.
building = threading.RLock()

_OLDEST = {"transformers": "5.16", "diffusers": "0.43", "peft": "0.22"}
_OLDEST |= {"sentence_transformers": "6.3"}
_OTHERS = ("model_index.json", "modules.json", "adapter_config.json")
_SETTINGS = ("config.json", "generation_config.json", *_OTHERS)
# Arguments of the libraries that they would silently ignore, since they open no weights here.
_REFUSED = {
    "revision": "write the source as hf://org/repo@revision",
    "subfolder": "add the subfolder to the source",
    "use_safetensors": "name the file of weights as the source",
    "gguf_file": "use transformers' own loader for GGUF",
    "adapter_kwargs": "call model.load_adapter afterwards",
    "token": "set HF_TOKEN",
    "proxies": "set https_proxy",
    "cache_dir": "see streamer.Config(cache_dir=)",
    "force_download": "leave it out",
    "local_files_only": "name a local folder as the source",
    "torch_dtype": "pass dtype=",
    **dict.fromkeys(
        ("state_dict", "output_loading_info", "ignore_mismatched_sizes"), "see strict="
    ),
    **dict.fromkeys(
        ("tp_plan", "tp_size", "device_mesh", "distributed_config"),
        "parallelise the model on meta, and use load_into",
    ),
}


class ChangedError(IntegrityError):
    """The folder is no longer the one that the load began with."""


@dataclass(eq=False)
class Request:
    options: dict[str, Any]
    """The arguments of `streamer.open`."""
    arguments: dict[str, Any]
    """The arguments for the model's library."""
    model_class: Any
    optional: Sequence[str]
    """Patterns for the weights that may be missing."""
    folder: Path = Path()
    whole: "Request | None" = None
    """The request that this one is a part of, as a text encoder is of its pipeline's."""
    quantised: bool = field(default=False, init=False)
    _early: Checkpoint | None = field(default=None, init=False)
    _has_opened: bool = field(default=False, init=False)

    @contextmanager
    def located(self) -> Iterator[None]:
        """Find the folder, which the body builds a model from."""
        with ExitStack() as stack:
            try:
                self.folder = self._locate(stack)
                self._settings, self._parts = _read_settings(self.folder), _parts_of(self.folder)
                yield
            except Exception:
                if self.options["group"] is not None and not self._has_opened:
                    # Fail inside a collective load, so that the other ranks do not wait in vain.
                    with suppress(Exception), self._open():
                        raise
                raise

    @contextmanager
    def open(self, stem: str | None = None, **changes: Any) -> Iterator[Checkpoint]:
        """The weights that belong to the folder. `stem` chooses where it has several kinds.

        A `dtype` is only what a daemon is to hold them in: each read names its own.
        """
        early, self._early = self._early, None
        if early and any(self.options[k] != changes[k] for k in changes.keys() - {"dtype"}):
            early.close()
            early = None
        with early or self._open_among(stem, changes) as checkpoint:
            if self.whole:
                self.whole.require_same_parts()
            # A config that is the same before and after the weights were pinned belongs to them.
            elif not early and self._settings != _read_settings(_folder_of(checkpoint)):
                raise ChangedError(
                    f"the config beside {checkpoint.info.files[0]} changed as it was being "
                    "loaded; load it again"
                )
            yield checkpoint

    def part(self, subfolder: str, model_class: Any = None, **changes: Any) -> "Request":
        """The request for a model within this one's folder, with `changes` to its options."""
        folder = self.folder / subfolder
        options = self.options | {"source": folder, "version": None} | changes
        return replace(
            self, options=options, arguments={}, model_class=model_class, folder=folder, whole=self
        )

    def require_same_parts(self) -> None:
        if (self._settings, self._parts) != (_read_settings(self.folder), _parts_of(self.folder)):
            raise ChangedError(f"{self.origin} changed as it was being loaded; load it again")

    def read_json(self, name: str) -> dict[str, Any]:
        """A file of the folder. Empty if there is none."""
        file = self.folder / name
        with blaming(f"{file} cannot be read"):
            return {**json.loads(file.read_bytes())} if file.exists() else {}

    @property
    def origin(self) -> str:
        """The source that the folder stands for, as the libraries name it if they can read it."""
        source = str(self.folder)
        for top in (self.folder, *self.folder.parents):
            if marker := _read_marker(top):
                inside = f"{marker['name'].rstrip('/')}/{self.folder.relative_to(top)}"
                source = marker["source"] if top == self.folder else inside
                break
        # They have no way to name a revision, and would read `main` in its place.
        hub = re.fullmatch(r"hf://([^/@]+(/[^/@]+)?)(@main)?/?", source)
        return hub[1] if hub else source

    def require_complete(self, file: str, model: object, report: Mapping[str, Any]) -> None:
        """`report` lists the `missing_keys` and `mismatched_keys`, as transformers does."""
        mismatched = sorted(report["mismatched_keys"])
        misshapen = [f"{name} is {list(it)}, not {list(own)}" for name, it, own in mismatched]
        faults = {"misshapen": misshapen, "missing": self.unexcused(report["missing_keys"])}
        if found := [f"{len(it)} {kind}: {quote_all(it)}" for kind, it in faults.items() if it]:
            fix = "check that config.json belongs to these weights"
            if not misshapen:
                fix += ", or start the missing ones at random: some with optional=, all with "
                fix += "strict=False"
            name = type(model).__name__
            raise FormatError(f"{file} does not fit {name}: {'; '.join(found)}; {fix}")

    def unexcused(self, names: Sequence[str]) -> list[str]:
        return sorted(n for n in names if not any(fnmatchcase(n, it) for it in self.optional))

    def place(self, model: torch.nn.Module) -> None:
        """Move the buffers that a model computes to the device that its weights were read to."""
        if (device := self.options["device"]) is not None and not str(device).startswith("cpu"):
            torch.nn.Module.to(model, device)

    def _locate(self, stack: ExitStack) -> Path:
        source, via, config = (self.options[name] for name in ("source", "via", "config"))
        newest = partial(streamer.model_folder, source, via=via, config=config)
        is_direct = via is None and not getattr(config, "cache_dir", None)
        # These have versions of their own, so an open checkpoint gives its own version's files.
        schemes = ("streamer://", "hf://", "oci://") if is_direct else ("streamer://",)
        if self.options["version"] is None and not str(source).startswith(schemes):
            return newest()
        try:
            self._early = stack.enter_context(self._open())
        except (FormatError, NotFoundError):  # The weights may lie in subfolders.
            with suppress(StreamerError):
                if self.options["version"] is None and _read_settings(folder := newest(), _OTHERS):
                    return folder
            raise
        return _folder_of(self._early)

    def _open_among(self, stem: str | None, changes: dict[str, Any]) -> Checkpoint:
        try:
            return self._open(**changes)
        except FormatError:
            if stem:
                variant = (self.options | changes)["variant"]
                tag = f".{variant}" if variant else ""
                names = [f"{stem}{tag}{{0}}", f"{stem}{{0}}.index{tag}.json"]
                files = [n.format(suffix) for suffix in (".safetensors", ".bin") for n in names]
                with suppress(NotFoundError):
                    return self._open(**changes, files=files)
            raise

    def _open(self, **changes: Any) -> Checkpoint:
        self._has_opened = (self.whole or self)._has_opened = True
        options: dict[str, Any] = {**self.options, "dtype": None, **changes}
        options["transform"] = options["transform"] and self._transform
        return streamer.open(**options)

    def _transform(self, name: str, tensor: torch.Tensor) -> Any:
        was_float, result = tensor.dtype in FLOATS, self.options["transform"](name, tensor)
        narrowed = was_float and type(result) is torch.Tensor and result.dtype not in FLOATS
        if narrowed and not self.quantised:
            raise OptionError(
                f"transform returned {str(result.dtype).removeprefix('torch.')} for {quote(name)}, "
                "which the model would cast back without its scale; return a tensor subclass"
            )
        return result


def require(*packages: str) -> None:
    """Refuse if one is missing, or older than any that works."""
    for package in packages:
        name, oldest, found = package.replace("_", "-"), _OLDEST.get(package, ""), ""
        extra = name if oldest else "diffusers"
        fix = f"install tensor-streamer's `{extra}` extra"
        if find_spec(package) is None:
            raise OptionError(f"from_pretrained needs {name} for this model; {fix}")
        with suppress(metadata.PackageNotFoundError):  # Importing an old one may itself fail.
            found = getattr(sys.modules.get(package), "__version__", "") or metadata.version(name)
        if found and _numbers(found) < _numbers(oldest):
            raise OptionError(f"from_pretrained needs {name} {oldest} or later, not {found}; {fix}")


def refuse_unsupported(arguments: dict[str, Any]) -> None:
    """Remove the arguments that cannot be honoured, and raise if one of them is set."""
    if arguments.pop("shard", None) is not None:
        raise OptionError("from_pretrained builds whole models; use load_into with shard=")
    if arguments.pop("trust_remote_code", None):
        raise OptionError("no code from a source is run; import the class and pass model_class=")
    for name, fix in _REFUSED.items():
        value = arguments.pop(name, None)
        if value or (name == "use_safetensors" and value is False):
            raise OptionError(f"from_pretrained does not take {name}; {fix}")


@contextmanager
def blaming(fault: str) -> Iterator[None]:
    """Turn what a library raises over a source's files, which may be anything, into our error."""
    try:
        yield
    except (StreamerError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise FormatError(
            f"{fault}: {type(error).__name__} {quote(str(error), 300)}; check its values and your "
            "arguments"
        ) from error


def warn_of_unused(file: str, model: object, unused: Sequence[str]) -> None:
    if unused:
        warn(
            f"{file} has {len(unused)} tensors that {type(model).__name__} has no place for: "
            f"{quote_all(list(unused), 5)}; unless they belong to another task's head, check that "
            "config.json belongs to these weights"
        )


def warn(message: str) -> None:
    """Warn at the line that called `from_pretrained`."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals["__name__"].startswith("streamer."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, StreamerWarning, stacklevel=level)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _folder_of(checkpoint: Checkpoint) -> Path:
    try:
        return streamer.model_folder(checkpoint)
    except IntegrityError as error:
        raise ChangedError(str(error)) from error


def _read_settings(folder: Path, names: Sequence[str] = _SETTINGS) -> dict[str, bytes]:
    """The files that a model is built from, to tell whether they have changed."""
    settings = {}
    for name in names:
        with suppress(OSError):  # A library reports a file that it needs and cannot read.
            settings[name] = (folder / name).read_bytes()
    return settings


def _parts_of(folder: Path) -> object:
    """Something that changes if the models in the subfolders are swapped for others."""
    if marker := _read_marker(folder):
        return {path: pin for path, pin in marker["pins"].items() if "/" in path}
    return folder.stat().st_ino


def _read_marker(folder: Path) -> dict[str, Any]:
    """What a folder that stands for a source says of it. A copy of a marker says nothing."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        marker: dict[str, Any] = json.loads((folder / ".streamer-folder.json").read_bytes())
        if marker["inodes"][0] == folder.stat().st_ino:
            return marker
    return {}
