"""Every call into transformers: choosing a model's class and config, and building it."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from inspect import getattr_static
from json import JSONDecodeError
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import torch
import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedModel, modeling_utils
from transformers.integrations import accelerate, hub_kernels
from transformers.quantizers.auto import AutoHfQuantizer

from streamer.errors import FormatError, OptionError, quote

from ..request import building

Built = tuple[Any, dict[str, Any]]
"""A model, and transformers' account of its missing and misshapen weights."""

_BAD_VALUES = (AttributeError, ImportError, OSError, TypeError, ValueError)
# Where nothing is allocated or read, these too come from the config's values.
_DRY_FAULTS = (ArithmeticError, AssertionError, LookupError, RuntimeError)
_FOR_DEVICES = ("device_map", "max_memory", "offload_folder", "offload_buffers", "kernel_config")
# For any other attention or experts, transformers may fetch a kernel from the Hub.
_BUILT_IN = (None, "eager", "sdpa", "flex_attention", "batched_mm", "grouped_mm")
_ASKING = ("use_kernels", "kernel_config", "allow_all_kernels")


class MisfitError(Exception):
    """A checkpoint lacks some of a model's weights, or has others."""


class MetaDevice(str):
    """A device in a dry run. transformers takes it for `meta`, and so allocates nothing."""

    real: str

    @classmethod
    def standing_for(cls, real: str) -> "MetaDevice":
        device = cls("meta")
        device.real = real
        return device


class ModelBuilder:
    """A model's class and config, as its folder and the caller's arguments give them."""

    def __init__(self, folder: Path, model_class: Any, dtype: Any, given: dict[str, Any]) -> None:
        is_auto = hasattr(model_class, "from_config")
        if model_class is not None and not is_auto and not _is_model_class(model_class):
            raise OptionError(f"model_class must be a transformers class, not {quote(model_class)}")
        self.folder, self.dtype, self._allow_kernels = folder, dtype, asks_for_kernels(given)
        self.config, self.arguments = _read_config(folder, model_class, dict(given))
        self.model_class = model_class or _named_by(folder, self.config)
        if is_auto:
            self._resolve_auto_class()
        if self.model_class.can_generate() and "generation_config" not in self.arguments:
            self.arguments["generation_config"] = _read_generation_config(folder)
        stored = getattr(self.config.get_text_config(decoder=True), "quantization_config", None)
        stored = stored or getattr(self.config, "quantization_config", None)
        if stored and isinstance(stored, dict):  # transformers ignores a method that it lacks.
            with _building(self._allow_kernels), self._map_errors():
                stored = cast(Any, AutoHfQuantizer).supports_quant_method(stored)
        self.quantised = bool(stored or self.arguments.get("quantization_config"))
        self.has_device_map = self.arguments.get("device_map") is not None

    def resolve_device_map(self) -> dict[str, Any]:
        """Work out the `device_map` now, since it depends on free memory, which weights take."""
        with self._map_errors():
            device_map = accelerate.check_and_set_device_map(self.arguments["device_map"])
        if isinstance(device_map, str) and not self.quantised:
            empty, _ = self.dry_run({}, {"": "cpu"})
            most = self.arguments.get("max_memory")
            with self._map_errors():
                device_map = accelerate._get_device_map(empty, device_map, most, None)
        if not isinstance(device_map, dict):
            return {}  # The quantiser decides it later, in the real build.
        self.arguments["device_map"] = device_map
        return device_map

    def dry_run(self, state: Mapping[str, object], devices: Mapping[str, str]) -> Built:
        """Build on `meta`. With `devices`, transformers asks for each tensor on a `MetaDevice`."""
        arguments = {k: v for k, v in self.arguments.items() if k not in _FOR_DEVICES}
        if devices:
            arguments["device_map"] = {n: MetaDevice.standing_for(it) for n, it in devices.items()}
        # Leave missing weights on `meta`. Another architecture's could fill the host's memory.
        on_meta = self._replacing("_move_missing_keys_from_meta_to_device", lambda *_, **__: None)
        with _building(self._allow_kernels), on_meta, self._map_errors(*_DRY_FAULTS):
            return self._call(state, arguments | {"use_kernels": False})

    def build(self, state: Mapping[str, object]) -> Built:
        arguments = self.arguments
        if arguments.get("use_kernels") is None:  # transformers would take `None` for a yes.
            arguments = arguments | {"use_kernels": arguments.get("kernel_config") is not None}
        with _building(self._allow_kernels, quiet=False), self._map_errors():
            return self._call(state, arguments)

    @contextmanager
    def fitting_exactly(self) -> Iterator[None]:
        """Have `build` raise `MisfitError`, before it gives any missing weight memory."""

        def check(model: Any, settings: Any, report: Any) -> Any:
            missing = report.missing_and_mismatched() - model.all_tied_weights_keys.keys()
            if missing or report.unexpected_keys or report.conversion_errors:
                raise MisfitError
            return finalize(model, settings, report)

        with building:
            if not hasattr(self.model_class, hook := "_finalize_model_loading"):
                raise MisfitError
            finalize = getattr(self.model_class, hook)
            try:
                with self._replacing(hook, check):
                    yield
            except _DRY_FAULTS:  # Only a dry run can tell whether the config is to blame.
                raise MisfitError from None

    @contextmanager
    def _replacing(self, name: str, ours: Callable[..., Any]) -> Iterator[None]:
        """Replace a method of the model's class, for this thread alone. Hold `building`."""
        either = _on_this_thread(ours, getattr(self.model_class, name, None))
        is_static = isinstance(getattr_static(self.model_class, name, None), staticmethod)
        method: Any = staticmethod(either) if is_static else either
        with patch.object(self.model_class, name, method, create=True):
            yield

    def _call(self, state: Mapping[str, object], arguments: dict[str, Any]) -> Built:
        ours = {"config": self.config, "state_dict": state, "dtype": self.dtype}
        # Have misshapen weights listed in the report, so that our own error can name them all.
        ours |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
        return cast(Built, self.model_class.from_pretrained(None, **ours, **arguments))

    def _resolve_auto_class(self) -> None:
        """Replace an `Auto` class by its choice, and the config by the part that this takes."""
        try:
            with _building(self._allow_kernels), torch.device("meta"):
                model = self.model_class.from_config(self.config, trust_remote_code=False)
        except ValueError as error:
            raise OptionError(
                f"{self.model_class.__name__} cannot build this model: {quote(str(error), 200)}; "
                "pass another model_class"
            ) from None
        self.model_class, self.config = type(model), model.config

    @contextmanager
    def _map_errors(self, *faults: type[Exception]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, RuntimeError) and "conversion of the weights" in str(error):
                raise FormatError(
                    f"transformers cannot convert the weights of {self.folder} for "
                    f"{self.model_class.__name__}; look for a missing or misshapen one, such as an "
                    "expert's, with `streamer inspect`, and leave experts out of any transform"
                ) from None
            is_callers = isinstance(error, TypeError) and "unexpected keyword arg" in str(error)
            if is_callers or not isinstance(error, (*_BAD_VALUES, *faults)):
                raise
            raise FormatError(
                f"transformers cannot build {self.model_class.__name__} from "
                f"{self.folder / 'config.json'}: {type(error).__name__} {quote(str(error), 300)}; "
                "check its values and your arguments, or upgrade transformers"
            ) from error


def asks_for_kernels(arguments: Mapping[str, Any]) -> bool:
    """Whether the caller's own arguments, as opposed to a config, choose code from the Hub."""
    chosen = [arguments.get(f"{part}_implementation") for part in ("attn", "experts")]
    named = [it for each in chosen for it in (each.values() if isinstance(each, dict) else [each])]
    # Some quantisers are nothing but a Hub kernel, so choosing one asks for it.
    quantises = arguments.get("quantization_config") and arguments.get("use_kernels") is not False
    return any([*map(arguments.get, _ASKING), quantises, *(it not in _BUILT_IN for it in named)])


def _on_this_thread(ours: Callable[..., Any], theirs: Any) -> Callable[..., Any]:
    """A function that is `ours` on the calling thread, and `theirs` on every other."""
    thread = threading.current_thread()

    def either(*arguments: Any, **keywords: Any) -> Any:
        chosen = ours if threading.current_thread() is thread else theirs
        return chosen(*arguments, **keywords)

    return either


@contextmanager
def _building(allow_kernels: bool, *, quiet: bool = True) -> Iterator[None]:
    """Switch off what transformers does unasked. `quiet` keeps a trial build from logging."""
    logging: Any = transformers.logging

    def refuse(name: str, *_: object, **__: object) -> object:
        # A model that can do without the kernel catches this kind of error.
        raise FileNotFoundError(
            f"it wants the kernel {name} from the Hub; to fetch and run that, pass use_kernels=True"
        )

    with building, ExitStack() as undo:
        # Some models and quantisers fetch a kernel as they are built, whatever `use_kernels` says.
        if (fetch := getattr(hub_kernels, "get_kernel_hub", None)) and not allow_kernels:
            undo.enter_context(
                patch.object(hub_kernels, "get_kernel_hub", _on_this_thread(refuse, fetch))
            )
        # The warm-up would reserve room for a second copy of the weights, which are loaded already.
        no_warm_up = patch.object(modeling_utils, "caching_allocator_warmup", lambda *_, **__: None)
        undo.enter_context(no_warm_up)
        if logging.is_progress_bar_enabled():  # It would time only the handing over of tensors.
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        if quiet:
            undo.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
        yield


def _read_config(folder: Path, model_class: Any, arguments: dict[str, Any]) -> tuple[Any, Any]:
    """The config with the caller's changes, and the arguments that were not such changes."""
    # transformers would write this one over the checkpoint's own.
    held_back = {k: arguments.pop(k) for k in ["quantization_config"] if k in arguments}
    config, rest = arguments.pop("config", None), arguments  # sentence-transformers brings one.
    reader = getattr(model_class, "config_class", None) or AutoConfig
    try:
        if config is None:
            config, rest = reader.from_pretrained(
                folder, return_unused_kwargs=True, trust_remote_code=False, **arguments
            )
    except Exception as error:  # Each config class validates in its own way.
        # Of a file that does not parse, transformers says only that, and not where or why.
        is_unparsed = isinstance(error.__context__, JSONDecodeError | UnicodeDecodeError)
        cause = error.__context__ if is_unparsed else error
        raise FormatError(
            f"transformers cannot read {folder / 'config.json'}: {quote(str(cause), 300)}; check "
            "it, or upgrade transformers. For a model with code of its own, which is never run "
            "from a source, import its class and pass model_class="
        ) from None
    for name in ("attn_implementation", "experts_implementation"):
        kernels = [getattr(part, f"_{name}", None) for part in _parts_of(config)]
        if name not in arguments and (foreign := [it for it in kernels if it not in _BUILT_IN]):
            raise FormatError(
                f"{folder / 'config.json'} asks for {quote(foreign[0])}, which may be code from "
                f"the Hub, and that is never run on a source's word; pass {name}="
            )
    stored = getattr(config, "quantization_config", None)
    if isinstance(stored, dict) and stored.get("quant_method") == "torchao":
        raise FormatError(
            f"{folder} was saved by torchao, which transformers reads only from files of its own; "
            "load the original weights, and quantise them with transform="
        )
    for name in ("trust_remote_code", "name_or_path", "_from_auto"):
        rest.pop(name, None)
    return config, rest | held_back


def _parts_of(config: Any) -> Iterator[Any]:
    yield config
    for name in getattr(config, "sub_configs", ()):
        yield from _parts_of(getattr(config, name, None))


def _read_generation_config(folder: Path) -> Any:
    try:
        if (folder / "generation_config.json").exists():
            return GenerationConfig.from_pretrained(folder)
        # Older models keep these settings in config.json.
        return GenerationConfig.from_pretrained(folder, "config.json", _from_model_config=True)
    except (OSError, ValueError, TypeError) as error:
        raise FormatError(
            f"transformers cannot read the generation settings in {folder}: "
            f"{quote(str(error), 300)}; mend them, or pass generation_config="
        ) from None


def _named_by(folder: Path, config: Any) -> Any:
    name = str((config.architectures or [""])[0])
    found = getattr(transformers, name, None) if name.isidentifier() else None
    if not _is_model_class(found):
        raise FormatError(
            f"{folder / 'config.json'} has the architectures {quote(config.architectures)}, which "
            f"names no class of transformers {transformers.__version__}; pass model_class="
        )
    return found


def _is_model_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, PreTrainedModel)
