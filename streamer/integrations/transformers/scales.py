"""Finding quantised weights that lack their scales.

When transformers dequantises during a load, as it does for FP8 without a recent GPU, the model has
no parameter for a scale. It then takes a weight without one for a plain weight, and casts it.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import torch

from streamer import TensorInfo

_SCALE = re.compile(r"scale|absmax|SCB|quant_map|quant_state|zero|qbiases")
_ACTIVATION_SCALE = re.compile(r"input|output|activation|act_|_act|^[qkv]_scale|zero|qbiases")
_WEIGHT = re.compile(r"q?weight|.*_(proj|weight|blocks|packed)")


def is_scale(name: str) -> bool:
    return bool(_SCALE.search(name.rpartition(".")[2]))


def unscaled_weights(tensors: Mapping[str, TensorInfo]) -> list[str]:
    """The quantised weights that have no scale beside them, each expert's on its own."""
    scales = defaultdict(list)
    for name in filter(is_scale, tensors):
        owner, _, leaf = name.rpartition(".")
        if not _ACTIVATION_SCALE.search(leaf):
            scales[owner].append(leaf)

    def has_scale(name: str) -> bool:
        owner, _, leaf = name.rpartition(".")
        stem = re.sub("_(blocks|packed)$", "", leaf)
        if name in scales:  # bitsandbytes has `weight.absmax`.
            return True
        if stem not in ("weight", "qweight"):  # Fused experts have `down_proj_scale_inv`.
            return any(scale.startswith(stem) for scale in scales.get(owner, ()))
        # The shards of one large embedding share a scale.
        return re.sub(r"\.shard_\d+$", "", owner) in scales or owner in scales

    return [name for name, it in tensors.items() if _is_quantised(it) and not has_scale(name)]


def unapplied_scales(
    tensors: Mapping[str, TensorInfo], unexpected: Iterable[str], held: Collection[str]
) -> list[str]:
    """The scales that transformers had no place for, though the model holds their weights."""
    if not any(map(_is_quantised, tensors.values())):
        return []
    return sorted(name for name in unexpected if name.rpartition("_scale")[0] in held)


def _is_quantised(tensor: TensorInfo) -> bool:
    dtype, leaf = tensor.dtype, tensor.name.rpartition(".")[2]
    if len(tensor.shape) < 2 or is_scale(leaf):
        return False
    if dtype.is_floating_point:
        return dtype.itemsize == 1
    return dtype not in (torch.bool, torch.int64) and bool(_WEIGHT.fullmatch(leaf))
