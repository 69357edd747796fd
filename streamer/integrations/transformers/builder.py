"""Every call into transformers: choosing a model's class and config, and building it."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from streamer.errors import FormatError, OptionError, quote

from .switches import BUILT_IN, asks_for_kernels, hub_kernels, no_progress_bar, no_warm_up, silenced

if TYPE_CHECKING:
    from transformers import PreTrainedModel

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
"""The dtypes that a load casts."""
Built = tuple["PreTrainedModel", dict[str, Any]]
"""A model, and transformers' account of its missing and misshapen weights."""

# transformers opens no weights here, so it would take those that choose files and ignore them.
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
_BAD_VALUES = (AttributeError, ImportError, OSError, TypeError, ValueError)
_FOR_DEVICES = ("device_map", "max_memory", "offload_folder", "offload_buffers", "kernel_config")
# While it builds a model, transformers changes torch's default dtype for the whole process.
_building = threading.Lock()


class Planned(str):
    """A device in a dry run. transformers takes it for `meta`, and so allocates nothing."""

    device: Any

    def __new__(cls, device: Any) -> "Planned":
        planned = super().__new__(cls, "meta")
        planned.device = device
        return planned


@dataclass
class ModelBuilder:
    folder: Path
    model_class: Any
    config: Any
    dtype: torch.dtype | None
    arguments: dict[str, Any]
    wants_kernels: bool

    @cached_property
    def quantised(self) -> bool:
        """Whether transformers will use a quantiser. It ignores a method that it does not know."""
        from transformers.quantizers.auto import AutoHfQuantizer

        stored = getattr(self.config.get_text_config(decoder=True), "quantization_config", None)
        stored = stored or getattr(self.config, "quantization_config", None)
        if stored and isinstance(stored, dict):
            with _building, silenced(), self._map_errors(*_BAD_VALUES):
                stored = cast(Any, AutoHfQuantizer).supports_quant_method(stored)
        return bool(stored or self.arguments.get("quantization_config"))

    @property
    def has_device_map(self) -> bool:
        return self.arguments.get("device_map") is not None

    def resolve_device_map(self) -> dict[str, Any]:
        """Work the `device_map` out now, before the weights take the memory that it goes by."""
        from transformers.integrations import accelerate

        with self._map_errors(*_BAD_VALUES):
            device_map = accelerate.check_and_set_device_map(self.arguments["device_map"])
        if isinstance(device_map, str) and not self.quantised:
            empty, _ = self.dry_run({}, {"": "cpu"})
            most = self.arguments.get("max_memory")
            with self._map_errors(*_BAD_VALUES):
                device_map = accelerate._get_device_map(empty, device_map, most, None)
        if not isinstance(device_map, dict):
            return {}  # A quantiser has a say in it.
        self.arguments["device_map"] = device_map
        return device_map

    def resolve_dtype(self, stored: Iterable[torch.dtype]) -> None:
        """As transformers does: the caller's, else the config's, else the checkpoint's first."""
        first = next((dtype for dtype in stored if dtype in FLOATS), torch.float32)
        self.dtype = self.dtype or self.config.dtype or first

    def dry_run(
        self, state: Mapping[str, object], devices: Mapping[str, Any] | None = None
    ) -> Built:
        """Build from tensors on `meta`, without the steps that need a real device.

        With `devices`, each tensor is asked for on a `Planned` that names its place.
        """
        arguments = {k: v for k, v in self.arguments.items() if k not in _FOR_DEVICES}
        if devices:
            arguments["device_map"] = {name: Planned(it) for name, it in devices.items()}
        # Nothing is allocated or read here, so these too come from the config's values.
        faults = (*_BAD_VALUES, ArithmeticError, AssertionError, LookupError, RuntimeError)
        with _building, silenced(), self._map_errors(*faults):
            return self._call(state, arguments | {"use_kernels": False})

    def build(self, state: Mapping[str, object]) -> Built:
        arguments = self.arguments
        if arguments.get("use_kernels") is None:  # transformers would take that for a yes.
            arguments = arguments | {"use_kernels": arguments.get("kernel_config") is not None}
        with _building, no_progress_bar(), no_warm_up(), self._map_errors(*_BAD_VALUES):
            model, info = self._call(state, arguments)
        model.name_or_path = model.config.name_or_path = str(self.folder)
        return model, info

    @contextmanager
    def _map_errors(self, *faults: type[Exception]) -> Iterator[None]:
        try:
            yield
        except faults as error:
            if isinstance(error, TypeError) and "unexpected keyword argument" in str(error):
                raise  # The caller's, as from any other function.
            raise FormatError(
                f"transformers cannot build {self.model_class.__name__} from "
                f"{self.folder / 'config.json'}: {type(error).__name__} "
                f"{quote(str(error), 300)}; check its values and your arguments, or upgrade "
                "transformers"
            ) from error

    def _call(self, state: Mapping[str, object], arguments: dict[str, Any]) -> Built:
        try:
            with hub_kernels(self.wants_kernels):
                built: Built = self.model_class.from_pretrained(
                    None,
                    config=self.config,
                    state_dict=state,
                    dtype=self.dtype,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,  # So that they are listed, for us to refuse.
                    **arguments,
                )
        except RuntimeError as error:
            if "conversion of the weights" not in str(error):
                raise
            raise FormatError(
                f"transformers cannot convert the weights of {self.folder} for "
                f"{self.model_class.__name__}; look for a missing or misshapen one, such as an "
                "expert's, with `streamer inspect`, and leave experts out of any transform"
            ) from None
        return built


def refuse_foreign(arguments: dict[str, Any]) -> None:
    """Take out the arguments of transformers' that cannot be honoured, and raise if one is set."""
    if arguments.pop("trust_remote_code", None):
        raise OptionError("no code from a source is run; import the class and pass model_class=")
    for name, fix in _REFUSED.items():
        value = arguments.pop(name, None)
        if value or (name == "use_safetensors" and value is False):
            raise OptionError(f"from_pretrained does not take {name}; {fix}")


def builder_for(
    folder: Path, model_class: Any, dtype: Any, arguments: dict[str, Any]
) -> ModelBuilder:
    try:
        import transformers
    except ImportError:
        raise OptionError(
            "from_pretrained needs transformers; install tensor-streamer's `transformers` extra"
        ) from None
    is_auto = hasattr(model_class, "from_config")
    if model_class is not None and not is_auto and not _is_model_class(model_class):
        raise OptionError(f"model_class must be a transformers class, not {quote(model_class)}")
    wants_kernels = asks_for_kernels(arguments)
    config, rest = _read_config(folder, getattr(model_class, "config_class", None), arguments)
    if is_auto:
        model_class, config = _chosen_by(model_class, config, wants_kernels)
    elif model_class is None:
        model_class = _named_by(folder, config)
    if model_class.can_generate() and "generation_config" not in rest:
        rest["generation_config"] = _read_generation_config(folder, transformers.GenerationConfig)
    return ModelBuilder(folder, model_class, config, dtype, rest, wants_kernels)


def _read_config(
    folder: Path, config_class: Any, arguments: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The config with the caller's changes, and the arguments that were not such changes."""
    from transformers import AutoConfig

    # transformers would write this one over the checkpoint's own.
    held_back = {k: arguments.pop(k) for k in ["quantization_config"] if k in arguments}
    try:
        config, rest = (config_class or AutoConfig).from_pretrained(
            folder, return_unused_kwargs=True, trust_remote_code=False, **arguments
        )
    except Exception as error:  # Each config class validates in its own way.
        raise FormatError(
            f"transformers cannot read {folder / 'config.json'}: {quote(str(error), 300)}; check "
            "it, or upgrade transformers. For a model with code of its own, which is never run "
            "from a source, import its class and pass model_class="
        ) from None
    for name in ("attn_implementation", "experts_implementation"):
        kernels = [getattr(part, f"_{name}", None) for part in _parts_of(config)]
        if name not in arguments and (foreign := [it for it in kernels if it not in BUILT_IN]):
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


def _read_generation_config(folder: Path, kind: Any) -> Any:
    try:
        if (folder / "generation_config.json").exists():
            return kind.from_pretrained(folder)
        # Older models keep these settings in config.json.
        return kind.from_pretrained(folder, "config.json", _from_model_config=True)
    except (OSError, ValueError, TypeError) as error:
        raise FormatError(
            f"transformers cannot read the generation settings in {folder}: "
            f"{quote(str(error), 300)}; mend them, or pass generation_config="
        ) from None


def _named_by(folder: Path, config: Any) -> Any:
    import transformers

    name = str((config.architectures or [""])[0])
    found = getattr(transformers, name, None) if name.isidentifier() else None
    if not _is_model_class(found):
        raise FormatError(
            f"{folder / 'config.json'} has the architectures {quote(config.architectures)}, which "
            f"names no class of transformers {transformers.__version__}; pass model_class="
        )
    return found


def _chosen_by(auto_class: Any, config: Any, wants_kernels: bool) -> tuple[Any, Any]:
    """The class, and the part of the config that it takes."""
    try:
        with _building, silenced(), hub_kernels(wants_kernels), torch.device("meta"):
            model = auto_class.from_config(config, trust_remote_code=False)
    except ValueError as error:
        raise OptionError(
            f"{auto_class.__name__} cannot build this model: {quote(str(error), 200)}; "
            "pass another model_class"
        ) from None
    return type(model), model.config


def _is_model_class(value: object) -> bool:
    from transformers import PreTrainedModel

    return isinstance(value, type) and issubclass(value, PreTrainedModel)
