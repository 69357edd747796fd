"""Putting a checkpoint's tensors into one of vLLM's models, at its start or in place later."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from math import prod
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from vllm.model_executor.layers.linear import LinearBase, StackedColumnParallelLinear
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload import (
    finish_reload,
    start_reload,
    weight_update_active,
)
from vllm.model_executor.model_loader.reload.direct import mark_loaded, reloads_directly

import streamer
from streamer.errors import FormatError, StreamerError, StreamerWarning, quote, quote_all

from ..engines.settings import WAIVER, family_of, incomplete, require_experts
from .dropped import require_none_dropped
from .planning import Plan, Writes, make_plan
from .ranks import Ranks

_BATCH_BYTES = 1 << 30
# A larger tensor waits on the host, as the GPU may have no room for a second copy of it.
_LARGEST_ON_GPU = 4 << 30


class Weights(NamedTuple):
    """One version of all of a model's tensors."""

    name: str
    metas: Mapping[str, Any]
    """vLLM's `ParamMeta` for each."""
    read: Callable[[list[streamer.Read]], list[torch.Tensor]]
    """As `Checkpoint.read`. Every rank calls it the same number of times."""
    version: int | str | None = None
    """As a follower calls it."""


class Filler:
    """What is known of one model from its earlier loads. Get it from `filler_of`."""

    def __init__(self, config: Any) -> None:
        self.config, self.strict = config, True
        self.device = torch.device(config.load_config.device or config.device_config.device)
        self.version: int | str | None = None
        """That of the update whose weights the model holds, if it holds an update's."""
        self._metas: Mapping[str, Any] = {}
        self._needed: set[str] = set()
        self._unneeded: set[str] = set()
        self._loaded: set[str] | None = None
        self._replan: tuple[Mapping[str, Any], Plan | None] = {}, None
        self._barriers: list[Any] = []
        self._beyond_repair = False

    def load(
        self,
        model: Any,
        weights: Weights,
        ranks: Ranks,
        unwanted: Callable[[str], bool],
        draft: bool,
    ) -> None:
        """Fill a new model. Without a plan, the `unwanted` tensors are still left out."""
        with ranks.together():
            self.check(model, weights, ranks)
            plan = make_plan(self.config, model, weights.metas)
            skip = set() if plan else set(filter(unwanted, weights.metas))
            if self.strict and plan and len(plan.reads) == len(weights.metas):
                _require_parameters(weights.name, model, plan.loaded, draft)  # Before any transfer.
            # A model that quantises as it loads has parameters that cannot be watched.
            watch = not (plan.reports if plan else self.config.model_config.quantization)
            self._loaded = self._fill(model, weights, ranks, plan, skip, watch)
            if self.strict:
                _require_parameters(weights.name, model, self._loaded, draft)
        self._remember(weights, plan)

    def _remember(self, weights: Weights, plan: Plan | None) -> None:
        self._metas = weights.metas
        if plan:
            self._unneeded = {name for name, reads in plan.reads.items() if not reads}
            self._needed = {name for name, reads in plan.reads.items() if reads}

    def check(self, model: Any, weights: Weights, ranks: Ranks) -> None:
        """Raise for what can be told before any write, and leave the model alone."""
        self._check_headers(model, weights)
        if self.strict:
            ranks.gather(None)  # A rank that has failed would not come to the read.
            require_none_dropped(weights.name, model, weights.metas, weights.read, self.device)

    def _check_headers(self, model: Any, weights: Weights) -> None:
        if self._beyond_repair:
            raise StreamerError("a failed update has left this model beyond repair; restart vLLM")
        old, new = self._metas, weights.metas
        if odd := [name for name in old if name in new and _form(old[name]) != _form(new[name])]:
            raise FormatError(
                f"{weights.name} is of another architecture: the shapes or dtypes of "
                f"{quote_all(odd)} differ from the running model's"
            )
        if not self.strict:
            return
        require_experts(weights.name, new.keys(), _experts_in(model))
        # New names may be another spelling of those that are gone. Only a load can tell.
        if all(name in old or "lm_head" in name for name in new):
            retied = self.config.model_config.word_embeddings_untied_by_checkpoint
            gone = self._needed - new.keys()
            if missing := [name for name in gone if not (retied and "lm_head" in name)]:
                raise incomplete(weights.name, missing)

    def reload(self, model: Any, weights: Weights, ranks: Ranks) -> None:
        """Overwrite a running model. It has the old weights or the new, or refuses to run."""
        with ranks.together():
            self.check(model, weights, ranks)
        self._unbar()
        try:
            with ranks.together(), self._reloading(model):
                if reloads_directly(model) and self._replan[0] != weights.metas:
                    self._replan = weights.metas, make_plan(self.config, model, weights.metas)
                plan = self._replan[1]
                moves = self.config.parallel_config.enable_eplb  # Experts then change ranks.
                skip = set() if plan or moves else self._unneeded
                watch = bool(plan and not plan.reports)  # Layerwise, it writes to other tensors.
                loaded = self._fill(model, weights, ranks, plan, skip, watch)
                self._require_reloaded(model, weights, loaded)
        except BaseException:
            self.bar(model)
            raise
        self.version = weights.version
        if not self._metas:  # Another loader started it.
            self._remember(weights, plan)

    @property
    def barred(self) -> bool:
        return bool(self._barriers)

    def bar(self, model: torch.nn.Module) -> None:
        """Make the model raise if it is run, until a reload succeeds.

        Every module gets the hook. A CUDA graph skips those inside it, but not the logits'.
        """
        self.version = None
        self._barriers += [it.register_forward_pre_hook(_refuse) for it in model.modules()]

    def _unbar(self) -> None:
        while self._barriers:
            self._barriers.pop().remove()

    @contextmanager
    def _reloading(self, model: Any) -> Iterator[None]:
        def finish() -> None:
            finish_reload(model, self.config.model_config, self.device)
            self._beyond_repair = False

        # Until it is finished, a layerwise reload holds tensors that the next would mix in.
        self._beyond_repair = not reloads_directly(model)
        start_reload(model)
        try:
            yield
        except Exception:
            with suppress(Exception):
                finish()
            raise
        finish()

    def _fill(
        self,
        model: Any,
        weights: Weights,
        ranks: Ranks,
        plan: Plan | None,
        skip: set[str],
        watch: bool,
    ) -> set[str] | None:
        """Returns the parameters that were loaded, as the model reports or else `watch` sees."""
        reads, loaded, _, oversized = plan or Plan({}, set(), True, [])
        if oversized and self.strict:
            raise FormatError(
                f"{weights.name} is of another architecture: {quote_all(oversized)} would be cut "
                f"short to fit the model; check its config.json or, if that is meant, {WAIVER}"
            )
        whole = {name for name in weights.metas if name not in reads and name not in skip}
        everyones = set[str]().union(*ranks.gather(whole))
        weights.read([read for each in reads.values() for read in each])
        for name in loaded:
            mark_loaded(model, name)
        current = ""

        def tensors() -> Iterator[tuple[str, torch.Tensor]]:
            nonlocal current
            for batch in _batches([it for it in weights.metas.values() if it.name in everyones]):
                ranks.gather(None)  # A read has a deadline, so wait here for a rank that is slow.
                mine = [_whole(meta, self.device) for meta in batch if meta.name in whole]
                arrived = weights.read(mine)[::-1]
                for read in mine:
                    yield (current := read.name), arrived.pop()

        rest = tensors()
        more: set[str] | None = set()
        if whole or not plan:
            try:
                with ExitStack() as stack:
                    if reads and not weight_update_active():
                        stack.enter_context(_in_part())
                    writes = stack.enter_context(Writes(model)) if watch else None
                    more = model.load_weights(it for it in rest)
                more = writes.names() if writes and more is None else more
            except (StreamerError, torch.OutOfMemoryError):
                raise
            except (AssertionError, AttributeError, LookupError, RuntimeError, ValueError) as error:
                meta = weights.metas.get(current)
                at = f" at {quote(current)} {list(meta.shape)}" if meta else ""
                raise FormatError(
                    f"{weights.name} does not fit {type(model).__name__}{at}; check that its "
                    f"config.json is of the same architecture ({error!r:.400})"
                ) from error
        for _ in rest:  # The other ranks need this one's share of the reading.
            pass
        return None if more is None else loaded | set(more)

    def _require_reloaded(self, model: Any, weights: Weights, loaded: set[str] | None) -> None:
        missing = [
            f"{name}.{shard}"
            for name, layer in model.named_modules()
            if isinstance(layer, StackedColumnParallelLinear)
            for shard in layer.pop_missing_shards()
        ]
        if not self.strict or (self._metas and weights.metas.keys() >= self._metas.keys()):
            return
        if loaded is not None:
            required = {name.replace(".base_layer.", ".") for name, _ in model.named_parameters()}
            if self._loaded is not None or self.config.model_config.quantization:
                required &= self._loaded or set()  # Quantisation derives parameters of its own.
            missing += required - {name.replace(".base_layer.", ".") for name in loaded}
        if missing:
            raise incomplete(weights.name, missing)


_FILLERS: WeakKeyDictionary[torch.nn.Module, Filler] = WeakKeyDictionary()


def filler_of(model: torch.nn.Module, config: Any) -> Filler:
    return _FILLERS.setdefault(model, Filler(config))


@contextmanager
def _in_part() -> Iterator[None]:
    """Some models insist on getting every tensor in one call, unless any module is reloading."""
    start_reload(nothing := torch.nn.Module())
    try:
        yield
    finally:
        finish_reload(nothing, None, None)


def _require_parameters(name: str, model: Any, loaded: set[str] | None, draft: bool) -> None:
    if loaded is None:
        warnings.warn(
            f"{type(model).__name__} does not report which weights it loaded, so a parameter "
            f"that {name} lacks would go unnoticed",
            StreamerWarning,
            stacklevel=1,
        )
        return
    loaded = set(loaded)
    for path, layer in model.named_modules() if draft else ():
        # A draft model may take its embeddings and its head from its target, once it is loaded.
        if not isinstance(layer, LinearBase) and not hasattr(layer, "moe_config"):
            loaded.update(own for own, _ in layer.named_parameters(path, recurse=False))
    try:
        # Unless told that the model is quantised, vLLM excuses every linear layer and embedding.
        DefaultModelLoader.track_weights_loading(None, model, loaded, quantized=True)
    except ValueError as error:
        raise incomplete(name, re.findall(r"'([^']+)'", str(error))) from None


def _experts_in(model: torch.nn.Module) -> int:
    """Ask the layers, since a draft model may have fewer experts than its config says."""
    configs = (getattr(layer, "moe_config", None) for layer in model.modules())
    counts: Iterator[int] = (getattr(it, "num_logical_experts", 0) for it in configs)
    return min(filter(None, counts), default=0)


def _form(meta: Any) -> object:
    return tuple(meta.shape), family_of(meta.dtype)


def _nbytes(meta: Any) -> int:
    return int(prod(meta.shape) * meta.dtype.itemsize)


def _whole(meta: Any, device: Any) -> streamer.Read:
    return streamer.Read(meta.name, device="cpu" if _nbytes(meta) > _LARGEST_ON_GPU else device)


def _batches(metas: list[Any]) -> Iterator[list[Any]]:
    batch, size = [], 0
    for meta in metas:
        batch.append(meta)
        if (size := size + _nbytes(meta)) >= _BATCH_BYTES or meta is metas[-1]:
            yield batch
            batch, size = [], 0


def _refuse(*_: object) -> None:
    raise StreamerError(
        "an update of this model failed after its weights had changed, so it must not serve; "
        "update it again, or restart vLLM"
    )
