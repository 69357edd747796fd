"""Whether a checkpoint fits a model: from a trace at the start, and from headers afterwards."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

import streamer
from streamer.errors import FormatError, quote_all

from ..engines.settings import family_of, incomplete
from .tracing import Trace, storage_of

_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("wq", "wk", "wv"),
    ("w1", "w3"),
)
_LAYER = re.compile(r"(.*?)\.\d+\.")
# Quantisation methods make these for themselves, or can do without them.
_OPTIONAL = re.compile(r"g_idx|workspace|^(q|k|v|kv|prob)_(scale|zero_point)$")


def unfilled(model: torch.nn.Module, trace: Trace, model_config: Any) -> Iterator[str]:
    """The parameters with bytes that nothing wrote. For a fused one, the parts that it lacks."""
    for name, parameter in model.named_parameters():
        if name not in trace.before:
            continue
        storage, span = trace.before[name]
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner)
        if not (writes := trace.writes.get(storage)):
            is_replaced = storage_of(parameter) != storage
            # A draft model is given its target's embedding and head later.
            is_borrowed = model_config.is_draft_model and hasattr(module, "num_embeddings")
            if not (is_replaced or is_borrowed or _is_optional(module, leaf, parameter)):
                yield name
            continue
        # SGLang pads a tensor that is too small with zeros, whether or not its layer has padding.
        zeros = trace.padding[storage] if _is_exact(module, model_config.hf_text_config) else set()
        if not span.is_covered_by(writes.keys() - zeros):
            parts = {part for source in writes.values() for part in _fused_with(source or "")}
            # Quantised experts are padded, and one scale may serve all the parts of a layer.
            may_have_gaps = _is_quantised(module) and (_is_expert(leaf) or parameter.ndim <= 1)
            yield from parts - trace.sizes.keys() or ([] if may_have_gaps else [f"part of {name}"])


def strays(names: Collection[str], used: Collection[str], layers: int | None) -> list[str]:
    """The weights of a larger architecture, which SGLang would pass over.

    A rank rightly ignores other ranks' layers and experts, and whole parts such as a draft model.
    So these are the kinds of weight that no layer took, and ordinary layers past the last.
    """
    kinds = set(map(_kind, used))
    prefixes = {layer[0] for layer in map(_LAYER.match, used) if layer}
    found: list[str] = []
    beyond: dict[str, list[str]] = {}
    for name in names:
        if name in used or not (layer := _LAYER.match(name)):
            continue
        if layer[0] in prefixes:
            # GPTQ writes a bias of zeros for a layer that has none.
            is_bias = name.endswith("_proj.bias") and f"{name[:-4]}weight" in used
            if (is_bias or name.endswith(".weight")) and _kind(name) not in kinds:
                found += [] if ".experts." in name else [name]
        elif layers and layer[1] == "model.layers" and int(layer[0].split(".")[-2]) >= layers:
            beyond.setdefault(layer[0], []).append(name)
    return found + [it for own in beyond.values() if kinds >= set(map(_kind, own)) for it in own]


def require_like(
    name: str,
    tensors: Mapping[str, streamer.TensorInfo],
    used: Mapping[str, streamer.TensorInfo],
    config: Any,
    strict: bool,
) -> None:
    """Check an update's headers against the tensors that the model took at its start."""
    missing = used.keys() - tensors.keys()
    if getattr(config, "tie_word_embeddings", False):
        missing -= {"lm_head.weight"}
    if strict and missing:
        raise incomplete(name, missing)
    unlike = [
        f"{it} is {new.dtype} {list(new.shape)}, not {old.dtype} {list(old.shape)}"
        for it, old in used.items()
        if (new := tensors.get(it)) and _form(new) != _form(old)
    ]
    if unlike:
        raise foreign(name, "its tensors differ from the model's", unlike)
    if strict:
        require_no_strays(name, tensors, used, config)


def require_no_strays(
    name: str, names: Collection[str], used: Collection[str], config: Any
) -> None:
    if found := strays(names, used, getattr(config, "num_hidden_layers", None)):
        raise foreign(name, "the model has no place for", found)


def foreign(name: str, fault: str, tensors: Collection[str]) -> FormatError:
    return FormatError(
        f"{name} is of another architecture: {fault}: {quote_all(sorted(tensors))}; "
        "load it with the config.json that it was saved with"
    )


def _is_optional(module: torch.nn.Module, leaf: str, parameter: torch.Tensor) -> bool:
    if getattr(parameter, "_skip_weight_check", False):
        return True
    if not _is_quantised(module):
        return False
    # Experts that are quantised as they load have scales that no checkpoint fills.
    weight = getattr(module, "w13_weight", None)
    is_online = weight is not None and weight.is_floating_point() and weight.element_size() > 1
    return bool(_OPTIONAL.search(leaf)) or (is_online and "scale" in leaf)


def _is_exact(module: Any, config: Any) -> bool:
    """Whether this is a linear layer, or a layer of experts, that is known to have no padding."""
    if not hasattr(module, "quant_method") or _is_quantised(module):
        return False
    if hasattr(module, "w2_weight"):
        *_, outer, inner = module.w2_weight.shape
        width = getattr(config, "moe_intermediate_size", getattr(config, "intermediate_size", 0))
        is_padded = module.w2_weight.is_cpu and module.moe_tp_size > 1
        return not is_padded and (outer, inner * module.moe_tp_size) == (config.hidden_size, width)
    # On a CPU, SGLang widens a layer that the ranks cannot share evenly.
    is_linear = hasattr(module, "input_size") and hasattr(module, "weight")
    return is_linear and not (module.weight.is_cpu and getattr(module, "tp_size", 1) > 1)


def _is_quantised(module: torch.nn.Module) -> bool:
    method = getattr(module, "quant_method", None)
    return method is not None and not type(method).__name__.startswith("Unquantized")


def _is_expert(leaf: str) -> bool:
    return leaf.startswith(("w13_", "w2_"))


def _fused_with(name: str) -> list[str]:
    *owner, part, leaf = ["", "", *name.split(".")]
    group = next((it for it in _FUSED if part in it), ())
    return [".".join([*owner[2:], other, leaf]) for other in group]


def _kind(name: str) -> str:
    return re.sub(r"\.\d+\.", "..", name)


def _form(tensor: streamer.TensorInfo) -> object:
    return tensor.shape, family_of(tensor.dtype)
