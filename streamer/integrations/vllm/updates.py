"""`--weight-transfer-config '{"backend": "streamer"}'`: following a channel or a daemon's name."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from vllm.distributed import get_dp_group, get_pcp_group, get_pp_group, get_tp_group
from vllm.distributed.weight_transfer.base import ParamMeta, WeightTransferEngine

import streamer
from streamer.errors import ConflictError, DeadlineError, OptionError, StreamerError

from ..engines.settings import Settings
from .filling import Weights, filler_of
from .ranks import Ranks

_WORKERS: WeakSet[Any] = WeakSet()


@dataclass
class InitInfo:
    source: str
    via: str | None = None
    socket: str | None = None
    config: dict[str, Any] | None = None


@dataclass
class UpdateInfo:
    version: int | str | None = None
    timeout: float = 60
    require_pause: bool = True


class StreamerEngine(WeightTransferEngine):  # type: ignore[misc]
    """The whole change is made in `update_weights`, so the model is never left half done."""

    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._filler = filler_of(self.model, self.vllm_config)
        self._tensors: dict[str, torch.Tensor] = {}
        self._follower: streamer.Follower | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        """Returns at once, since the engine serves nothing while a call to a worker runs."""
        given = {name: value for name, value in vars(init_info).items() if value is not None}
        options = Settings(given, "init_info").options
        self.shutdown()
        self._follower = streamer.follow(
            self._tensors,
            init_info.source,
            options.get("via"),
            config=options["config"],
            wait=False,
        )

    def stage(self, version: int | str | None = None) -> dict[str, Any]:
        """Start to stage a version, and say how far that is. It never waits or raises."""
        staged = error = None
        try:
            staged = self._take(version, timeout=0)
            self._filler.check(self.model, self._weights(staged), Ranks())
        except DeadlineError:
            error = self._follower and self._follower.error
        except StreamerError as failure:
            staged, error = None, failure
        return {"staged": staged, "serving": self._filler.version, "error": error and str(error)}

    def start_weight_update(self) -> None:
        pass

    def receive_weights(self, update_info: UpdateInfo) -> None:
        # Data-parallel engines share a group only if they share their experts.
        ranks = Ranks(get_tp_group(), get_pcp_group(), get_pp_group(), get_dp_group())
        with ranks.together():
            if update_info.require_pause:
                self._require_pause()
            version = self._take(update_info.version, update_info.timeout)
            if update_info.version is None:  # The ranks may have seen the source at other moments.
                seen = ranks.gather(version)
                newest = max(seen) if all(isinstance(it, int) for it in seen) else seen[0]
                version = self._take(newest, update_info.timeout)
            if len(versions := set(ranks.gather(version))) > 1:
                raise ConflictError(f"the ranks were given different versions: {versions}")
        self._filler.reload(self.model, self._weights(version), ranks)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def finish_weight_update(self) -> None:
        if self._filler.barred:  # Or vLLM would report itself ready.
            raise StreamerError("the last update failed part of the way; make it again")

    def shutdown(self) -> None:
        if self._follower:
            self._follower.close()
        self._follower, self._tensors = None, {}

    def _require_pause(self) -> None:
        """vLLM tells its workers of a pause that cleared the caches, if the KV cache can grow."""
        if not self.vllm_config.cache_config.enable_extensible_kv_cache:
            return
        own = (it for it in _WORKERS if it.weight_transfer_engine is self)
        if not all(getattr(it, "_kv_cache_reclaimable", True) for it in own):
            raise ConflictError(
                "vLLM is not paused with its caches cleared, so requests would mix two versions; "
                'call /pause?mode=wait&clear_cache=true first, or set "require_pause": false'
            )

    def _take(self, version: int | str | None, timeout: float) -> int | str:
        """Put a version, or else the newest that is staged, in `_tensors`."""
        if (follower := self._follower) is None:
            raise OptionError('call init_weight_transfer_engine first, with a "source"')
        if version is not None or follower.version is None:
            follower.wait(version, timeout)
        held = follower.update(version)
        if held is None or version not in (None, held):
            raise ConflictError(f"version {version} is no longer staged; ask for it again")
        return held

    def _weights(self, version: int | str) -> Weights:
        metas = {name: ParamMeta(name, it.dtype, it.shape) for name, it in self._tensors.items()}
        return Weights(f"version {version}", metas, self._read, version)

    def _read(self, reads: list[streamer.Read]) -> list[torch.Tensor]:
        """The last copy. The model's own loaders get the other tensors where they lie."""
        tensors = [self._tensors[it.name][it.slices or ()] for it in reads]
        for read, tensor in zip(reads, tensors, strict=True):
            if read.into is not None:
                read.into.copy_(tensor)
        return tensors


class WorkerExtension:
    """For `--worker-extension-cls`. A weight-transfer engine has no way to return an answer."""

    weight_transfer_engine: StreamerEngine

    def init_worker_extension(self) -> None:
        """vLLM calls this before it makes the engine, which it gives no way to reach the worker."""
        _WORKERS.add(self)

    def streamer_stage(self, version: int | str | None = None) -> dict[str, Any]:
        return self.weight_transfer_engine.stage(version)
