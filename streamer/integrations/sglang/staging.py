"""A scheduler's half of an update: staging a version on a thread, and then copying it in.

The steps come as requests to update from disk, with a manifest that `updates` writes.
"""

import json
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.managers.io_struct import UpdateWeightFromDiskReqOutput as Reply
from sglang.srt.model_loader.loader import DefaultModelLoader

import streamer
from streamer.errors import FormatError

from ..engines.settings import name_of
from . import ranks
from .completeness import require_like
from .held import Staged, can_share, held_by, is_channel, open_source, settings, wanted
from .hooks import FORMAT, hook
from .updates import MOVED


def hook_scheduler() -> None:
    manager = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
    hook(f"{manager}.update_weights_from_disk", _take_step)


class _Stager:
    """Every rank of a replica gets the same steps in the same order, and the same outcome."""

    def __init__(self) -> None:
        self.result: Future[Staged] | None = None
        self._thread = ThreadPoolExecutor(1, "streamer-sglang")
        self._everyone: Any = None
        self._followed: tuple[str, streamer.Follower, dict[str, torch.Tensor]] | None = None

    def start(self, runner: Any, path: str, version: int | None) -> None:
        self.drop()
        source = DefaultModelLoader.Source.init_new(runner.model_config, runner.model)
        # The engine's `--revision` is that of its first model.
        source = replace(source, model_or_path=path, revision=None)
        self.result = self._thread.submit(self._stage, source, version)

    def drop(self) -> None:
        if self.result:
            self.result.add_done_callback(_close)
        self.result = None

    def _stage(self, source: Any, version: int | None) -> Staged:
        if self._everyone is None and ranks.are_several():
            self._everyone = dist.new_group(backend="gloo")  # The scheduler's own are in use.
        shares = self._everyone and can_share(source)
        with ranks.node_group("gloo") if shares else nullcontext() as group, ExitStack() as stack:
            checkpoint = self._on_all(
                lambda: stack.enter_context(
                    closing(open_source(source, version=version, group=group))
                )
            )
            self._on_all(lambda: _check(checkpoint, source))
            if len(set(ranks.gather(ranks.version_of(checkpoint.info), self._everyone))) > 1:
                raise FormatError(MOVED)
            staged = Staged(checkpoint, self._on_all(lambda: self._read(checkpoint, source)))
            stack.pop_all()
        return staged

    def _on_all(self, step: Callable[[], Any]) -> Any:
        """If the step fails on any rank, it fails on all."""
        result, failure = None, ""
        try:
            result = step()
        except Exception as error:
            failure = str(error) or repr(error)
        if failure := next(filter(None, ranks.gather(failure, self._everyone)), ""):
            raise FormatError(failure)
        return result

    def _read(self, checkpoint: streamer.Checkpoint, source: Any) -> dict[str, torch.Tensor]:
        path, version, options = source.model_or_path, checkpoint.info.version, settings().options
        if self._followed and self._followed[0] != path:
            self._followed[1].close()
            self._followed = None
        if "via" in options or not is_channel(path, checkpoint.info):
            names = list(checkpoint.info.tensors)
            return dict(zip(names, checkpoint.read(names), strict=True))
        if not self._followed:
            tensors: dict[str, torch.Tensor] = {}
            follower = streamer.follow(
                tensors, path, version=version, wait=False, config=options["config"]
            )
            self._followed = path, follower, tensors
        _, follower, tensors = self._followed
        if follower.update(follower.wait(version)) != version:
            raise FormatError(MOVED)
        return dict(tensors)


_stager = cache(_Stager)


def _close(staging: Future[Staged]) -> None:
    if not staging.exception():
        staging.result().checkpoint.close()


def _check(checkpoint: streamer.Checkpoint, source: Any) -> None:
    held, config = held_by(source.model_config), source.model_config.hf_text_config
    assert held
    tensors = {name: checkpoint.info.tensors[name] for name in wanted(checkpoint, source)}
    require_like(name_of(checkpoint), tensors, held.used, config, settings().strict)


def _take_step(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    manifest = request.manifest or {}
    step, stager = manifest.get(FORMAT), _stager()
    if step is None and request.load_format != FORMAT:
        return original(manager, request)
    runners = [runner for _, runner in manager._select_runners()]
    if not held_by(runners[0].model_config):  # Only the draft model is ours.
        return original(manager, request)
    if not all(held_by(it.model_config) for it in runners):
        return Reply(
            success=False, message="an update needs the draft model to use this format too"
        )
    if step is None:  # Nothing has made sure that no request is running.
        return Reply(success=False, message="an update needs --tokenizer-worker-num 1")
    if step == "stage":
        stager.start(runners[0], request.model_path, manifest.get("version"))
    if step == "commit":
        try:
            return _commit(original, manager, request, runners, stager)
        finally:
            stager.drop()
    if step == "drop":
        stager.drop()
    state: dict[str, Any] = {"idle": bool(manager.is_fully_idle())}
    if stager.result and stager.result.done():
        if error := stager.result.exception():
            state["error"] = str(error)
        else:
            info = stager.result.result().checkpoint.info
            state |= {"staged": ranks.version_of(info), "version": info.version}
    # It reports no success, since SGLang would then note the new path.
    return Reply(success=False, message=json.dumps(state))


def _commit(
    original: Callable[..., Any], manager: Any, request: Any, runners: list[Any], stager: _Stager
) -> Any:
    assert stager.result
    if error := stager.result.exception():
        return Reply(success=False, message=str(error))
    staged, holders = stager.result.result(), [held_by(it.model_config) for it in runners]
    target, *drafts = holders
    assert target
    target.staged = staged
    for draft in filter(None, drafts):
        # A draft model of its own is left as it is, since it never decides a token.
        is_inside = draft.path == target.path
        draft.staged = staged if is_inside else replace(staged, tensors={})
    served = runners[0].load_config
    try:
        reply = original(manager, request)
    finally:
        for held in filter(None, holders):
            held.staged = None
    if runners[0].load_config is not served:  # SGLang replaces it once the weights have changed.
        for held in [it for it in holders if it and it.path == target.path]:
            held.path, held.info = request.model_path, staged.checkpoint.info
        if not (reply.success or manager.flush_cache()):
            # This stops the engine before it can answer from the old weights' cache.
            runners[0].model._weights_invalid_error = reply.message
    return reply
