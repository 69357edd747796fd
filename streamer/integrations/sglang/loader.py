"""SGLang's default loader, with its weights streamed and checked for completeness."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from sglang.srt.configs.load_config import _DEFAULT_LOAD_GROUP
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_exec, get_parallel
from torch.utils._python_dispatch import _get_current_dispatch_mode

import streamer
from streamer.errors import FormatError, IntegrityError, OptionError, StreamerError, quote

from ..engines.settings import incomplete, name_of, require_experts
from . import ranks
from .completeness import foreign, require_no_strays, unfilled
from .held import Held, Staged, can_share, held_by, is_channel, open_source, settings, wanted
from .hooks import hook
from .staging import hook_scheduler
from .tracing import Move, Named, Trace, Uploads


class StreamerLoader(DefaultModelLoader):  # type: ignore[misc]
    """SGLang makes a new one for the start, and for each update."""

    def __init__(self, load_config: Any) -> None:
        self.load_config = load_config  # The default loader's constructor refuses our settings.
        self._device: torch.device | None = None
        self._group: Any = None
        self._config: Any = None
        self._checkpoints: list[streamer.Checkpoint] = []
        self._whole: Iterator[Named] | None = None
        self._move: Move | None = None
        self._trace: Trace | None = None
        hook("model_loader.utils.should_async_load", _unless_watched)

    def download_model(self, model_config: Any) -> None:
        """Have the daemon hold the model or, without one, check that the source is sound."""
        open_source(self.Source.init_new(model_config, None)).close()

    def load_model(self, *, model_config: Any, device_config: Any) -> torch.nn.Module:
        if getattr(model_config, "modelopt_quant", None) or (
            model_config.quantization == "auto-round-int8"
        ):
            raise OptionError("calibrating a model as it loads needs --load-format auto")
        hook_scheduler()
        model: torch.nn.Module = super().load_model(
            model_config=model_config, device_config=device_config
        )
        return model

    def load_weights(self, *, model: Any, model_config: Any, device_config: Any) -> Any:
        """The load at the start."""
        device = torch.device(device_config.device)
        if device.type == "cuda":
            self._device = torch.device("cuda", torch.cuda.current_device())
        # Any other group means that only one pipeline stage is loading this model.
        together = self.load_config.load_group is _DEFAULT_LOAD_GROUP and ranks.are_several()
        shares = together and can_share(self.Source.init_new(model_config, model))
        backend = "nccl" if self._device else "gloo"
        with ranks.node_group(backend) if shares else nullcontext() as self._group:
            super().load_weights(
                model=model, model_config=model_config, device_config=device_config
            )
        trace, (first, *_), name = self._trace, self._checkpoints, name_of(self._checkpoints[0])
        if together:
            everyone = get_parallel().world_group.cpu_group
            if len(set(ranks.gather(ranks.version_of(first.info), everyone))) > 1:
                raise IntegrityError(f"{name} changed while the ranks opened it; start again")
        if trace and not model_config.is_draft_model:
            _require_all_taken(name, trace)
        used = {n: it for n, it in first.info.tensors.items() if not trace or n in trace.copied}
        rewritten = trace.rewritten if trace else set(used)
        model_config.streamer_held = Held(model_config.model_path, first.info, used, rewritten)
        self._trace = None
        return model.eval()

    def load_weights_and_postprocess(self, model: Any, weights: Any, target_device: Any) -> None:
        with ExitStack() as stack:
            stack.callback(self._close)
            if held_by(self._config):  # Its headers have been checked.
                if target_device.type == "cuda":
                    stack.enter_context(Uploads(self._move or self._checkpoints[0].move))
                # To recover experts, SGLang filters the weights, and so asks for only some.
                whole = weights is self._whole
                self.load_weights_only(model, weights, target_device, validate_complete=whole)
            else:
                self._load_and_check(model, weights, target_device)
        self.postprocess_weights(model, target_device)

    def _load_and_check(self, model: Any, weights: Iterator[Named], device: torch.device) -> None:
        self._trace = trace = Trace(model) if settings().strict else None
        try:
            with trace or nullcontext():
                self.load_weights_only(model, trace.tag(weights) if trace else weights, device)
        except (StreamerError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if not (trace and trace.latest):
                raise
            raise FormatError(
                f"{name_of(self._checkpoints[0])} does not fit {type(model).__name__}, which "
                f"failed at {quote(trace.latest)} with {error!r}; it may be of another architecture"
            ) from error
        for _ in weights:  # The other ranks need this one's share of the reading.
            pass
        if trace:
            name, is_draft = name_of(self._checkpoints[0]), self._config.is_draft_model
            if not is_draft:  # Under expert parallelism, no rank sees all of them written.
                require_experts(name, trace.sizes, _count_experts(model))
            if missing := set(unfilled(model, trace, self._config)):
                raise incomplete(name, missing)
            if not is_draft:
                require_no_strays(name, trace.sizes, trace.copied, self._config.hf_text_config)

    def _get_weights_iterator(self, source: Any) -> Iterator[Named]:
        """It raises before it yields, so that a bad source leaves the model untouched."""
        self._config = self._config or source.model_config
        if (held := held_by(source.model_config)) and (staged := held.staged):
            held.staged = None  # If the copy fails, SGLang calls again for the old weights.
            self._move = staged.checkpoint.move
            self._whole = _copies(staged, held.rewritten)
            return self._whole
        options = {"device": self._device, "group": self._group} if self._group else {}
        if held and is_channel(held.path, held.info):
            options["version"] = held.info.version
        self._checkpoints.append(checkpoint := open_source(source, **options))
        if held and checkpoint.info.identity != held.info.identity:
            checkpoint.close()
            raise IntegrityError(f"{name_of(checkpoint)} no longer has the weights that are served")
        index = self.load_config.draft_model_idx
        names = wanted(checkpoint, source) if index is None else list(checkpoint.info.tensors)
        weights: Iterator[Named] = checkpoint.stream(names, device=self._device)
        if self._device:
            weights = _spilling(weights, torch.cuda.mem_get_info()[0] // 4)
        if index is None:
            self._whole = ((source.prefix + name, tensor) for name, tensor in weights)
        else:
            self._whole = self._filter_mtp_weights(weights, source.prefix, index)
        return self._whole

    def _close(self) -> None:
        """SGLang keeps the loader, so let go of everything that holds a daemon's copy."""
        self._whole = None
        for checkpoint in self._checkpoints:
            checkpoint.close()


def _unless_watched(original: Callable[[torch.Tensor], bool], weight: torch.Tensor) -> bool:
    """A dispatch mode sees only its own thread."""
    mode = _get_current_dispatch_mode()
    return not isinstance(mode, Trace | Uploads) and original(weight)


def _copies(staged: Staged, rewritten: set[str]) -> Iterator[Named]:
    """A staged tensor is the base of the next delta, or a daemon's, so nothing may write to it."""
    for name, tensor in staged.tensors.items():
        yield name, tensor.clone() if name in rewritten else tensor


def _spilling(weights: Iterable[Named], most_bytes: int) -> Iterator[Named]:
    """Some models collect every tensor before they load any, for which a GPU has no room."""
    alive: Counter[None] = Counter()
    for name, tensor in weights:
        if alive[None] > most_bytes:
            tensor = tensor.cpu()
        else:
            alive[None] += tensor.nbytes
            weakref.finalize(tensor, alive.subtract, {None: tensor.nbytes})
        yield name, tensor
        del tensor


def _require_all_taken(name: str, trace: Trace) -> None:
    """SGLang cuts each rank's share from a tensor of any size, and so would drop a wider one's."""
    group = get_parallel().tp_group
    several = group.world_size > 1 and ranks.are_several()
    if group.world_size > 1 and not several:
        return
    taken = sum(ranks.gather(trace.copied, group.cpu_group if several else None), Counter[str]())
    if larger := [it for it, count in taken.items() if count < trace.sizes.get(it, 0)]:
        raise foreign(name, "the model takes only a part of", larger)


def _count_experts(model: torch.nn.Module) -> int:
    """The fewest that any layer routes to, without shared and redundant ones."""
    layers = (it for it in model.modules() if hasattr(it, "_num_global_routed"))
    redundant = get_exec().moe.ep_num_redundant_experts
    return min((it._num_global_routed - redundant for it in layers), default=0)
