"""Asking vLLM's load plan which bytes this rank keeps, and where in its parameters they go."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import torch
import vllm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm import envs
from vllm.model_executor.model_loader.reload import plan_loads
from vllm.model_executor.model_loader.reload.direct import direct_reload_refusal, loadable_tensors
from vllm.model_executor.model_loader.reload.trace import TraceTensor

import streamer

from . import SUPPORTED

log = logging.getLogger(__name__)

_CASTABLE = {torch.float16, torch.bfloat16, torch.float32}


class Plan(NamedTuple):
    reads: dict[str, list[streamer.Read]]
    """For each tensor that goes straight into parameters. Empty if this rank keeps none of it.
    The other tensors must go whole through the model's `load_weights`."""
    loaded: set[str]
    """The parameters that `reads` fill."""
    reports: bool
    """Whether the model's `load_weights` returns the names of the parameters that it loads."""
    oversized: list[str]
    """Tensors of which the ranks would keep only a part. vLLM cuts those without a word."""


class _Tracee(torch.nn.Module):
    """Shows vLLM a model as if a direct reload had begun, which is when it makes plans."""

    _ckpt_param_names: frozenset[str] = frozenset()
    _direct_reload_begun = True

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model: Any = model
        self.loaded: set[str] | None = set()

    def load_weights(self, weights: Any) -> None:
        more = self.model.load_weights(weights)
        self.loaded = None if self.loaded is None or more is None else self.loaded | set(more)


class Writes(TorchDispatchMode):
    """Sees which parameters are loaded, for a model that does not report them."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model = model
        self._untouched = {_storage(parameter) for parameter in model.parameters()}

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op._schema.is_mutable:
            targets = tree_leaves((kwargs or {}).get("out", args[:1]))
            self._untouched -= {_storage(it) for it in targets if isinstance(it, torch.Tensor)}
        return op(*args, **kwargs or {})

    def names(self) -> set[str]:
        parameters = self._model.named_parameters()
        return {name for name, it in parameters if _storage(it) not in self._untouched}


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def make_plan(config: Any, model: torch.nn.Module, metas: Mapping[str, Any]) -> Plan | None:
    """`model` must be in its checkpoint's layout: new, or in a direct reload."""
    before = _addresses(model)
    if (
        not vllm.__version__.startswith(SUPPORTED)  # The tracing rests on this release's insides.
        or envs.VLLM_RELOAD_MODE == "layerwise"
        or direct_reload_refusal(config)
        or any(tensor.is_meta for _, tensor in loadable_tensors(model))
    ):
        return None
    tracee = _Tracee(model)
    try:
        with _as_destinations(model):
            plan = plan_loads(tracee, metas.values())
    except RuntimeError as error:  # If the checkpoint is at fault, the whole load will say so.
        log.info("loading whole tensors, since vLLM made no plan: %s", error)
        return None
    held = (leaf for module in model.modules() for leaf in tree_leaves(vars(module)))
    if _addresses(model) != before or any(isinstance(it, TraceTensor) for it in held):
        log.info("loading whole tensors, since the model keeps them or moves its parameters")
        return None
    reads, written, oversized = {}, set(), []
    for name, entry in plan.entries.items():
        places = plan.get_dest(name)
        if places is None:
            continue
        written |= {f"{it.module}.{it.tensor}".removeprefix("model.") for it in entry.writes}
        if _is_cut_short(tracee, entry):
            oversized.append(name)
        if all(_fits(entry, box, place) for box, place in places):
            reads[name] = [
                streamer.Read(name, tuple(slice(*it) for it in box), place) for box, place in places
            ]
    return Plan(reads, written | (tracee.loaded or set()), tracee.loaded is not None, oversized)


@contextmanager
def _as_destinations(model: torch.nn.Module) -> Iterator[None]:
    """vLLM plans writes into the tensors that it has marked, which it does only after a load."""
    tensors: list[Any] = [tensor for _, tensor in loadable_tensors(model)]
    new = [] if hasattr(model, "_ckpt_param_names") else tensors
    unmarked = [tensor for tensor in new if not hasattr(tensor, "_ckpt")]
    for tensor in unmarked:
        tensor._ckpt = None
    try:
        yield
    finally:
        for tensor in unmarked:
            del tensor._ckpt


def _addresses(model: torch.nn.Module) -> dict[str, object]:
    return {name: (it.data_ptr(), it.shape, it.stride()) for name, it in loadable_tensors(model)}


def _fits(entry: Any, box: Any, place: torch.Tensor) -> bool:
    """Whether a `Read` can fill it: one neither reshapes, nor casts any but ordinary floats."""
    converts = entry.dtype == place.dtype or {entry.dtype, place.dtype} <= _CASTABLE
    return converts and place.shape == tuple(stop - start for start, stop in box)


def _is_cut_short(model: torch.nn.Module, entry: Any) -> bool:
    """The first rank's share of a matrix is never smaller than another's, so it can tell alone."""
    if len(entry.shape) != 2 or not entry.writes:
        return False
    layer = model.get_submodule(entry.writes[0].module)
    split: Any = getattr(layer, "moe_config", layer)
    kept = sum(prod(stop - start for start, stop in box) for box in entry.boxes)
    return getattr(split, "tp_rank", None) == 0 and kept * split.tp_size < prod(entry.shape)
