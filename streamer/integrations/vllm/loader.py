"""`--load-format streamer`: choosing and opening the files that vLLM's default loader would."""

import copy
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group, get_world_group
from vllm.distributed.parallel_state import in_the_same_node_as
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.logger import init_logger
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.model_executor.model_loader.weight_utils import get_quant_config
from vllm.model_executor.models.adapters import _load_dense_weights
from vllm.transformers_utils.config import try_get_dense_modules
from vllm.transformers_utils.repo_utils import is_mistral_model_repo

import streamer
from streamer.errors import ConflictError, FormatError, OptionError

from ..engines.settings import Settings, name_of
from ..module_folders import modules_loaded_apart
from .filling import Weights, filler_of
from .ranks import Ranks

log = init_logger("vllm.streamer")  # Under this name, it shows in vLLM's log.

_MISTRAL_FILES = ["consolidated*.safetensors", ""]


class StreamerLoader(DefaultModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any) -> None:
        self._settings = Settings(load_config.model_loader_extra_config)
        bare = copy.copy(load_config)
        bare.model_loader_extra_config = {}  # The default loader refuses our keys.
        super().__init__(bare)
        self.load_config = load_config
        self._discarded = False
        self._held: tuple[str, str | None] | None = None
        """The path and the revision that were last loaded."""

    def download_model(self, model_config: Any) -> None:
        """Have the daemon hold the model or, without one, check that the source is sound."""
        self._open(self._sources(model_config, None)[0]).close()

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        config, began = get_current_vllm_config(), time.perf_counter()
        if model_config.quantization == "torchao":
            quantization = get_quant_config(model_config, self.load_config)
            if getattr(quantization, "is_checkpoint_torchao_serialized", False):
                raise OptionError("torchao's serialised checkpoints need --load-format auto")
        if self._settings.strict and model_config.runner_type == "pooling":
            _require_projections(model_config)
        self._init_ep_weight_filter(model, model_config)
        filler = filler_of(model, config)
        filler.strict = self._settings.strict
        with self._opened(config, model_config, model) as (weights, ranks):
            draft = model_config.runner_type == "draft"
            filler.load(model, weights, ranks, self._is_elsewhere, draft)
        self._held = model_config.model, model_config.revision
        log.info("Loading weights took %.2f seconds", time.perf_counter() - began)

    def on_sleep(self, level: int) -> None:
        self._discarded |= level == 2

    def reload_model(
        self, vllm_config: Any, model_config: Any, model: Any, *, is_checkpoint_format: bool = True
    ) -> None:
        if not is_checkpoint_format:
            super().reload_model(vllm_config, model_config, model, is_checkpoint_format=False)
            return
        filler = filler_of(model, vllm_config)
        try:
            with self._opened(vllm_config, model_config, model) as (weights, ranks):
                filler.reload(model, weights, ranks)
        except Exception:
            if self._discarded:  # There are no old weights to go on with.
                filler.bar(model)
            if self._held:  # vLLM has noted the new path already, and would wake up from that.
                model_config.model, model_config.revision = self._held
            raise
        self._discarded, self._held = False, (model_config.model, model_config.revision)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """For vLLM's partial reloads, which one rank may make alone."""
        for source in self._sources(model_config, model):
            yield from self._get_weights_iterator(source)

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        with self._open(source) as checkpoint:
            names = [name for name in _used(checkpoint, source) if not self._is_elsewhere(name)]
            for name, tensor in checkpoint.stream(names):
                yield source.prefix + name, tensor

    def _is_elsewhere(self, name: str) -> bool:
        return bool(should_skip_weight(name, self.local_expert_ids))

    def _sources(self, model_config: Any, model: Any) -> list[Any]:
        path, revision, layout = (
            model_config.model,
            model_config.revision,
            model_config.config_format,
        )
        patterns = getattr(model, "allow_patterns_overrides", None)
        # A folder may hold both layouts. The weights must be those that the config was read for.
        if not patterns and (
            layout == "mistral"
            or (layout == "auto" and "://" not in path and is_mistral_model_repo(path, revision))
        ):
            patterns = _MISTRAL_FILES
        unused = getattr(model, "is_unused_checkpoint_weight", None)
        first = self.Source(
            path, revision, allow_patterns_overrides=patterns, is_unused_weight=unused
        )
        return [first, *getattr(model, "secondary_weights", ())]

    def _open(self, source: Any, **options: Any) -> streamer.Checkpoint:
        where = source.model_or_path, source.revision, source.subfolder
        return self._settings.open(*where, source.allow_patterns_overrides, **options)

    @contextmanager
    def _opened(
        self, config: Any, model_config: Any, model: Any
    ) -> Iterator[tuple[Weights, Ranks]]:
        sources, groups = self._sources(model_config, model), [get_tp_group()]
        # Only the last stage loads a draft model, and each data-parallel engine reloads alone.
        world = get_world_group()
        if not config.speculative_config and world.world_size == config.parallel_config.world_size:
            groups.insert(0, world)
        ranks, options = Ranks(groups[0]), {}
        places = [str(self._settings.locate(it.model_or_path, it.revision)) for it in sources]
        remote = all("://" in it for it in places)
        held = "via" in self._settings.options or any("streamer://" in it for it in places)
        for group in [] if held else groups:
            # Each node's own copy of a file counts as another version, so it cannot be shared.
            if group.world_size > 1 and (remote or all(in_the_same_node_as(group.cpu_group))):
                options = {"group": group.device_group, "device": filler_of(model, config).device}
                break
        is_modular = model_config.runner_type == "pooling"
        with ExitStack() as stack:
            with ranks.together(), modules_loaded_apart() if is_modular else nullcontext():
                opened = [stack.enter_context(self._open(it, **options)) for it in sources]
            # A name may move between two ranks' requests. A shared read checks that by itself.
            ids = tuple(it.info.identity for it in opened if it.info.format == "resident")
            if held and remote and len(set(filter(None, ranks.gather(ids)))) > 1:
                raise ConflictError("the ranks were given different versions; load it again")
            yield _joined(dict(zip(opened, sources, strict=True))), ranks


def _require_projections(model_config: Any) -> None:
    """vLLM reads those of sentence-transformers itself, and leaves out any that it cannot read."""
    for module in try_get_dense_modules(model_config.model, model_config.revision) or ():
        layer = torch.nn.Linear(
            module["in_features"], module["out_features"], module.get("bias", True)
        )
        if not _load_dense_weights(layer, module["folder"], model_config):
            raise FormatError(
                f"vLLM cannot read the projection in {model_config.model}/{module['folder']}, and "
                "would serve without it; start from a whole copy, as `streamer download` makes"
            )


def _used(checkpoint: streamer.Checkpoint, source: Any) -> list[str]:
    """A draft model that lies within its target's checkpoint needs only a small part of it."""
    unused = source.is_unused_weight
    return [name for name in checkpoint.info.tensors if not (unused and unused(name))]


def _joined(sources: dict[streamer.Checkpoint, Any]) -> Weights:
    """The tensors of several checkpoints as one set, under the names that the model expects."""
    homes = {
        source.prefix + name: (checkpoint, checkpoint.info.tensors[name])
        for checkpoint, source in sources.items()
        for name in _used(checkpoint, source)
    }

    def read(reads: list[streamer.Read]) -> list[torch.Tensor]:
        asked: defaultdict[streamer.Checkpoint, list[streamer.Read]] = defaultdict(list)
        for it in reads:
            checkpoint, tensor = homes[it.name]
            asked[checkpoint].append(replace(it, name=tensor.name))
        answers = {checkpoint: iter(checkpoint.read(asked[checkpoint])) for checkpoint in sources}
        return [next(answers[homes[it.name][0]]) for it in reads]

    metas = {name: ParamMeta(name, it.dtype, it.shape) for name, (_, it) in homes.items()}
    return Weights(name_of(next(iter(sources))), metas, read)
