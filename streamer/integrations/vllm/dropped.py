"""Tensors that vLLM's models pass over without a word, and that would have changed the outputs."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase

import streamer
from streamer.errors import FormatError, quote, quote_all

from ..engines.settings import WAIVER

_BIAS = re.compile(r"(.*)\.((?:q|k|v|o|gate|up|down)_proj)\.bias")
_FUSED = dict.fromkeys(["q_proj", "k_proj", "v_proj"], "qkv_proj")
_FUSED |= dict.fromkeys(["gate_proj", "up_proj"], "gate_up_proj")
_TIED = ("lm_head.weight", "embed_tokens.weight")
_SAMPLE_ROWS = 8


def require_none_dropped(
    name: str,
    model: torch.nn.Module,
    metas: Mapping[str, Any],
    read: Callable[[list[streamer.Read]], list[torch.Tensor]],
    device: torch.device,
) -> None:
    """A bias of zeros may go, and so may a copy of a tied head. Every rank reads once."""
    biases, tied = list(_homeless_biases(model, metas)), _tied_pair(model, metas)
    rows = metas[tied[0]].shape[0] if tied else 0
    # New tokens come last, and are often all that a fine-tune changes in the head.
    starts = [0, rows // 2, max(0, rows - _SAMPLE_ROWS)]
    spans = [slice(at, min(rows, at + _SAMPLE_ROWS)) for at in starts]
    samples = [streamer.Read(it, (span,), device=device) for span in spans for it in tied]
    wanted = [*samples, *(streamer.Read(it, device=device) for it in biases)]
    found = [it.cpu() for it in read(wanted)]
    pairs, values = found[: len(samples)], found[len(samples) :]
    if not all(map(torch.equal, pairs[::2], pairs[1::2])):
        raise FormatError(
            f"{name} has a {quote(tied[0])} of its own, which this model would drop since it is "
            "tied to the embeddings; start vLLM from that checkpoint's folder, or with "
            f"tie_word_embeddings set to false, or {WAIVER}"
        )
    if used := [bias for bias, it in zip(biases, values, strict=True) if it.any()]:
        raise FormatError(
            f"{name} is of another architecture: the model has no place for {quote_all(used)}; "
            f"check its config.json or, if they are unused, {WAIVER}"
        )


def _homeless_biases(model: torch.nn.Module, metas: Mapping[str, Any]) -> Iterator[str]:
    """Such as Qwen2's, under Llama's config. Only layers that keep their names can be found."""
    layers = {_bare(path): it for path, it in model.named_modules() if isinstance(it, LinearBase)}
    for match in filter(None, map(_BIAS.fullmatch, metas)):
        paths = (f"{match[1]}.{part}" for part in (match[2], _FUSED.get(match[2])))
        if any(path in layers and layers[path].bias is None for path in paths):
            yield match[0]


def _tied_pair(model: torch.nn.Module, metas: Mapping[str, Any]) -> list[str]:
    """The checkpoint's head and embeddings, if it has both and the model keeps only one."""
    named = {_bare(name): it for name, it in model.named_parameters(remove_duplicate=False)}
    heads, embeddings = ({id(it) for n, it in named.items() if n.endswith(end)} for end in _TIED)
    pair = [name for end in _TIED for name in metas if name.endswith(end)]
    is_pair = len(pair) == 2 and all(map(str.endswith, pair, _TIED))
    is_alike = len({(tuple(metas[it].shape), metas[it].dtype) for it in pair}) == 1
    return pair if heads & embeddings and is_pair and is_alike else []


def _bare(path: str) -> str:
    """Without the wrapper that LoRA puts around a layer."""
    return path.replace(".base_layer", "")
