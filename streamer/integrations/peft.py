"""PEFT: an adapter, on its base."""

import glob
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import peft
import torch
import transformers

from streamer.errors import FormatError, NotFoundError, OptionError, quote, quote_all

from .request import Request, blaming, building, warn_of_unused

_PREFIX = "base_model.model."
_FOR_PEFT = {"adapter_name": "default", "is_trainable": False, "autocast_adapter_dtype": True}
_FOR_THE_BASE = ("variant", "include", "exclude", "transform")
# These have PEFT import a module, or fetch further models, that the config names.
_REACHING_OUT = ("megatron_config", "adapters", "shadow_model")
_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def load_model(request: Request, load_base: Callable[[Request], Any]) -> Any:
    file, arguments = request.folder / "adapter_config.json", dict(request.arguments)
    name, trainable, autocast = (arguments.pop(*each) for each in _FOR_PEFT.items())
    if not (settings := request.read_json(file.name)):
        raise NotFoundError(f"{request.origin} has no {file.name}; name an adapter's folder")
    if reaching := [key for key in _REACHING_OUT if settings.get(key)]:
        raise FormatError(
            f"{file} sets {reaching[0]}, which has PEFT load code or models on the source's word; "
            "load the base, and then call peft.PeftModel.from_pretrained"
        )
    with blaming(f"PEFT cannot read {file}"):
        config = peft.PeftConfig.from_pretrained(str(request.folder))
        model_class = _base_class(request.model_class, config)
    source = arguments.pop("base", None) or _base_source(config, file)
    with request.open("adapter_model", **dict.fromkeys(_FOR_THE_BASE)) as checkpoint:
        weights, names = checkpoint.info.files[0], list(checkpoint.info.tensors)
        state = dict(zip(names, checkpoint.read(names), strict=True))
    # An adapter may bring a head that its base lacks.
    brought = [glob.escape(name.removeprefix(_PREFIX)) for name in state]
    base = replace(request, arguments=arguments, model_class=model_class)
    base.options = request.options | {"source": source, "version": None}
    base.optional = [*request.optional, *brought]
    try:
        model = load_base(base)
    except NotFoundError as error:
        raise NotFoundError(f"{file} needs its base, which base= can name: {error}") from error
    recorded = config.base_model_name_or_path if "base" not in request.arguments else None
    config.inference_mode, config.base_model_name_or_path = not trainable, None
    with blaming(f"PEFT cannot put {weights} on {type(model).__name__}"):
        _make_room(model, state)
        with building:
            model = peft.get_peft_model(model, config, name, autocast_adapter_dtype=autocast)
        result = peft.set_peft_model_state_dict(model, state, name)
    config.base_model_name_or_path = recorded or config.base_model_name_or_path
    missing = _missing(model, result.missing_keys, name)
    request.require_complete(weights, model, {"missing_keys": missing, "mismatched_keys": []})
    # A prompt is loaded on its own, so its names are left over.
    unused = [it for it in result.unexpected_keys if "." in it or not config.is_prompt_learning]
    if refused := request.unexcused(unused):
        raise FormatError(
            f"{weights} has {len(refused)} tensors that its base has no place for: "
            f"{quote_all(refused)}; check the base and its model_class, or pass strict=False"
        )
    warn_of_unused(weights, model, unused)
    return model if trainable else model.eval()


def _base_source(config: Any, file: object) -> str:
    name = config.base_model_name_or_path
    if not name or not isinstance(name, str):
        raise OptionError(f"{file} has the base model {quote(name)}; name its source with base=")
    if "://" in name or os.path.isdir(name) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        return name
    return f"hf://{name}@{config.revision}" if config.revision else f"hf://{name}"


def _base_class(asked: Any, config: Any) -> Any:
    """As `AutoPeftModel` chooses it. `None` leaves that to the base's own config."""
    if asked is not None and not any(it.__module__.startswith("peft.") for it in asked.__mro__):
        return asked
    if config.task_type:
        return getattr(transformers, _AUTO_CLASSES[config.task_type])
    name = (config.auto_mapping or {}).get("base_model_class", "")
    found = getattr(transformers, name, None) if name.isidentifier() else None
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model else None


def _make_room(model: Any, state: Mapping[str, torch.Tensor]) -> None:
    """Prepare the base's own weights that the adapter replaces, such as a grown embedding."""
    stored = {n.removeprefix(_PREFIX).replace(".base_layer.", "."): it for n, it in state.items()}
    for name, weight in list(model.named_parameters()):
        if name in stored and stored[name].shape == weight.shape:
            weight.data = weight.data.clone()  # It may be a daemon's, and read-only.
        elif name in stored and weight is model.get_input_embeddings().weight:
            model.resize_token_embeddings(len(stored[name]), mean_resizing=False)


def _missing(model: Any, unloaded: list[str], adapter: str) -> list[str]:
    """The adapter's own weights among `unloaded`, but for those that came under another name."""
    state = model.state_dict(keep_vars=True)
    loaded = {id(state[name]) for name in state.keys() - unloaded}
    own = (it for it in unloaded if adapter in it.split(".") and "prompt_encoder" not in it)
    return [name.replace(f".{adapter}", "") for name in own if id(state[name]) not in loaded]
