"""diffusers: a pipeline, or one of its models."""

import inspect
import re
from contextlib import ExitStack, suppress
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from diffusers import DiffusionPipeline
from diffusers.pipelines.pipeline_loading_utils import simple_get_class_obj

from streamer import Read
from streamer.errors import FormatError, NotFoundError, OptionError, quote, quote_all

from .request import FLOATS, Request, blaming, building, require, warn_of_unused

_LIBRARIES = ("diffusers", "transformers")
# The components that have no weights, by a base class. Their own loaders read them.
_WEIGHTLESS = {"SchedulerMixin", "BaseGuidance", "PreTrainedTokenizerBase", "ProcessorMixin"}
_WEIGHTLESS |= {"ImageProcessingMixin", "FeatureExtractionMixin"}
_WEIGHTLESS |= {"AutoTokenizer", "AutoProcessor", "AutoImageProcessor", "AutoFeatureExtractor"}


def load_model(request: Request) -> Any:
    asked = request.model_class
    bases = _bases(asked)
    is_for_task = asked and asked.__name__.startswith("AutoPipelineFor")
    if asked and not (is_for_task or bases & {"DiffusionPipeline", "ModelMixin", "AutoModel"}):
        raise OptionError(f"model_class must be a model or a pipeline, not {quote(asked)}")
    if bases & {"ModelMixin", "AutoModel"} or not (asked or request.read_json("model_index.json")):
        return _load_component(request)
    pipeline = _load_pipeline(request, None if is_for_task or asked is DiffusionPipeline else asked)
    return asked.from_pipe(pipeline) if is_for_task else pipeline


def _load_pipeline(request: Request, pipeline_class: Any) -> Any:
    file, index = request.folder / "model_index.json", request.read_json("model_index.json")
    if not index:
        raise NotFoundError(f"{request.origin} has no model_index.json; name a pipeline's folder")
    if pipeline_class is None:
        whole = ["diffusers", index.get("_class_name")]
        pipeline_class = _class_named(whole, file, {"DiffusionPipeline"}, "model_class=")
    parameters, values = _parameters(pipeline_class, request), dict(request.arguments)
    parts = {}
    for name in (name for name in parameters if name not in values):
        is_optional, named = name in pipeline_class._optional_components, index.get(name)
        if not is_optional and parameters[name].default is not inspect.Parameter.empty:
            values |= {name: named} if name in index else {}
        elif named == [None, None] or (named is None and is_optional):
            values[name] = None
        else:
            kinds = {"ModelMixin", "PreTrainedModel", "_BaseAutoModelClass", *_WEIGHTLESS}
            # Early pipelines keep all their files in one folder.
            subfolder = name if (request.folder / name).is_dir() else ""
            parts[name] = request.part(subfolder, _class_named(named, file, kinds, f"{name}="))
    if variant := request.options["variant"]:  # A component that lacks it has plain weights.
        pattern = re.compile(rf".*\.{re.escape(variant)}(\.|-\d+-of-).*")
        having = [it for it in parts.values() if any(map(pattern.match, _names_in(it)))]
        for part in parts.values():
            part.options["variant"] = variant if part in having or not having else None
    values |= {name: _load_part(part) for name, part in parts.items()}
    request.require_same_parts()
    with blaming(f"diffusers cannot build {pipeline_class.__name__} from {file}"):
        pipeline = pipeline_class(**values)
    pipeline.register_to_config(_name_or_path=request.origin)
    return pipeline


def _load_part(part: Request) -> Any:
    if "ModelMixin" in (bases := _bases(part.model_class)):
        return _load_component(part)
    if not bases & _WEIGHTLESS:
        require("transformers")
        from .transformers.weights import load_model

        return load_model(part)
    with blaming(f"{part.model_class.__name__} cannot be read from {part.folder}"):
        return part.model_class.from_pretrained(part.folder, trust_remote_code=False)


def _load_component(request: Request) -> Any:
    file, config = request.folder / "config.json", request.read_json("config.json")
    model_class, dtype = request.model_class, request.options["dtype"]
    if not config:
        raise NotFoundError(f"{request.origin} has no config.json; name the folder of a model")
    if "ModelMixin" not in _bases(model_class):
        named = ["diffusers", config.get("_class_name")]
        model_class = _class_named(named, file, {"ModelMixin"}, "model_class=")
    if config.get("quantization_config"):
        raise FormatError(
            f"{file} names a quantiser, which diffusers runs only on files of its own; load the "
            "original weights, and quantise them with transform="
        )
    _parameters(model_class, request)

    def build(empty: bool) -> Any:
        with building, ExitStack() as stack:
            stack.enter_context(blaming(f"diffusers cannot build a model from {file}"))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(dtype or torch.get_default_dtype())
            if empty:
                stack.enter_context(init_empty_weights(include_buffers=False))
            return model_class.from_config(config, **request.arguments)

    model = build(empty=True)
    own, wide = model.state_dict(), model._keep_in_fp32_modules or []
    wide = {wide} if isinstance(wide, str) else set(wide)
    with request.open("diffusion_pytorch_model", dtype=None if wide else dtype) as checkpoint:
        weights, stored = checkpoint.info.files[0], dict(checkpoint.info.tensors)
        model._fix_state_dict_keys_on_load(stored)  # Attention layers once had other names.
        found = {name: stored[name] for name in own if name in stored}
        shapes = [(name, it.shape, own[name].shape) for name, it in found.items()]
        report = {"missing_keys": own.keys() - found, "mismatched_keys": []}
        report["mismatched_keys"] = [it for it in shapes if it[1] != it[2]]
        request.require_complete(weights, model, report)
        reads = []
        for name, it in found.items():
            if (it.dtype in FLOATS) != (own[name].dtype in FLOATS):
                raise FormatError(
                    f"{weights} stores {name!r} as {it.dtype}, but its config.json names no "
                    "quantisation; fetch the original weights"
                )
            wanted = torch.float32 if wide & {*name.split(".")} else dtype or own[name].dtype
            reads.append(Read(it.name, dtype=wanted if it.dtype in FLOATS else None))
        if report["missing_keys"]:  # They are to start at random.
            model = build(empty=False)
        state = dict(zip(found, checkpoint.read(reads), strict=True))
    model.load_state_dict(state, strict=False, assign=True)
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    unused = [n for n in stored if n not in own and not any(re.search(it, n) for it in ignored)]
    warn_of_unused(weights, model, sorted(unused))
    model.register_to_config(_name_or_path=request.origin)
    request.place(model)
    return model.eval()


def _class_named(named: Any, file: object, kinds: set[str], argument: str) -> Any:
    """The class that `[library, name]` stands for, if it is diffusers' or transformers' own."""
    found = None
    if isinstance(named, list) and len(named) == 2 and all(isinstance(it, str) for it in named):
        library, name = named
        if library == "transformers":
            require(library)
        # diffusers would import any other library. A pipeline's own models go by its module.
        if library in _LIBRARIES or library in dir(diffusers.pipelines):
            with suppress(AttributeError, ImportError, RuntimeError):
                found = simple_get_class_obj(library, name)
    if isinstance(found, type) and (backends := vars(found).get("_backends")):
        # It stands in for a class that needs packages which are not installed.
        raise OptionError(f"{found.__name__} needs {', '.join(backends)}; install what is missing")
    if not (_bases(found) & kinds and found.__module__.partition(".")[0] in _LIBRARIES):
        raise FormatError(
            f"{file} names {quote(named)}, which is no such class of diffusers "
            f"{diffusers.__version__} or of transformers. Code is never run on a source's word, "
            f"so import it yourself and pass {argument}"
        )
    return found


def _parameters(model_class: Any, request: Request) -> dict[str, inspect.Parameter]:
    """What its constructor takes. diffusers would ignore any other of the caller's arguments."""
    _, *parameters = inspect.signature(model_class.__init__).parameters.values()
    taken = {it.name: it for it in parameters if it.kind not in (it.VAR_KEYWORD, it.VAR_POSITIONAL)}
    if unknown := sorted(request.arguments.keys() - taken):
        raise OptionError(
            f"from_pretrained does not take {quote_all(unknown)} for {model_class.__name__}; pass "
            "only its constructor's arguments, and place it with device="
        )
    return taken


def _bases(value: object) -> set[str]:
    return {base.__name__ for base in value.__mro__} if isinstance(value, type) else set()


def _names_in(part: Request) -> list[str]:
    return [path.name for path in part.folder.iterdir()]
