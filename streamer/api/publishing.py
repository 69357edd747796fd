"""`Publisher`: a trainer's side of live weights."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Self

import torch

from streamer.config import Config, parse_config
from streamer.errors import (
    DeadlineError,
    OptionError,
    StreamerError,
    error_for,
    quote,
    require_type,
)
from streamer.protocol.client import BlockingClient, DaemonClient
from streamer.runtime.job import Job, Stopped
from streamer.urls import scheme_of
from streamer.writers.options import parse_path
from streamer.writers.publishing.daemon import DaemonTarget
from streamer.writers.publishing.files import parse_folder, read_side_files
from streamer.writers.publishing.inputs import Inputs, Weights
from streamer.writers.publishing.snapshot import Snapshot, Update
from streamer.writers.publishing.stores import FolderStore, Store
from streamer.writers.publishing.targets import ChannelTarget, Target


class Publisher:
    """Publishes versions of a model to a channel, most of them as small, exact deltas.

    A channel has one publisher at a time, and a second gets `ConflictError`. The publisher keeps
    one copy of the model in host memory, until it is closed.

    Args:
        channel: a folder, an `s3://` prefix, or `streamer://NAME` for a daemon's name.
        files: a folder of config and tokenizer files, to publish with the weights.
        full_every: write every so many versions as ordinary safetensors.
        keep: how many of the newest versions stay loadable. By default, all.
        via: the `Client` whose daemon `streamer://` means.
        config: a `Config`, for its timeout, retries and deadline.

    Example:
        >>> with streamer.Publisher("s3://models/policy/", files="base/") as publisher:
        ...     version = publisher.publish(model)
    """

    def __init__(
        self,
        channel: str | os.PathLike[str],
        files: str | os.PathLike[str] | None = None,
        full_every: int = 50,
        keep: int | None = None,
        *,
        via: BlockingClient | DaemonClient | None = None,
        config: Config | None = None,
    ) -> None:
        for name, value in (("full_every", full_every), ("keep", 1 if keep is None else keep)):
            if type(value) is not int or value < 1:
                raise OptionError(f"{name} must be an integer of at least 1, not {quote(value)}")
        require_type(via, (BlockingClient, DaemonClient), "via must be a streamer.Client")
        self._config = parse_config(config)
        self._files = partial(read_side_files, parse_folder(files))
        if isinstance(channel, str) and scheme_of(channel) == "streamer":
            if not (name := channel.partition("://")[2]):
                raise OptionError("streamer:// needs a name, as in streamer://policy")
            client = via._async if isinstance(via, BlockingClient) else via or DaemonClient()
            self._open = partial(_open_daemon, client, name)
        elif via is not None:
            raise OptionError("via= names the daemon of a streamer:// channel; leave it out")
        else:
            self._open = partial(_open_channel, parse_path(channel), full_every, keep)
        self._target: Target | None = None
        self._snapshot = Snapshot()
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._held = ExitStack()
        self._finalizer = weakref.finalize(self, self._held.close)
        # Among several ranks, only the tensors show which of them will write.
        if not _has_peers():
            with _blocking_job(self._config) as job:
                self._claimed(job)

    def publish(self, tensors: Weights) -> int:
        """Publish the next version, and return its number once readers can see it.

        Args:
            tensors: a module, a mapping or `(name, tensor)` pairs, on any device. If any is a
                DTensor, every rank must call, and rank 0 writes.

        If it fails, the channel is as it was or has the whole version, and `publish` may be called
        again.
        """
        if self._pid != os.getpid():
            raise OptionError("this publisher belongs to the parent process; publish from there")
        with self._lock:
            if not self._finalizer.alive:
                raise OptionError("this publisher is closed; make a new one")
            inputs = Inputs(tensors)
            try:
                version = self._publish(inputs) if inputs.writes else 0
            except Exception as error:
                if inputs.collective or (_has_peers() and inputs.turns_collective()):
                    _share(inputs, error)
                raise
            return _share(inputs, version) if inputs.collective else version

    def close(self) -> None:
        """Free the copy of the model, and let another publisher have the channel."""
        with self._lock:
            self._snapshot, self._target = Snapshot(), None
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _claimed(self, job: Job) -> Target:
        if self._target is None:
            self._target = self._held.enter_context(closing(self._open(job)))
        return self._target

    def _publish(self, inputs: Inputs) -> int:
        # Take the snapshot away, so that after a failure no delta is made against it.
        snapshot, self._snapshot = self._snapshot, Snapshot()
        with _blocking_job(self._config) as job:
            target, version = self._target, 0
            if target is not None:
                # Start afresh too once most offsets are those of tensors that are gone.
                if not snapshot.layout or snapshot.block_count > 4 * len(snapshot.blocks) + 64:
                    target.last = None
                version = target.begin(job)
            if target is None or target.last is None:
                snapshot = Snapshot()
            # With no base, every tensor counts as being there since the first version.
            since = version if snapshot.layout else 1
            spill = target.spiller(job) if target else None
            with closing(Update(snapshot, since, spill)) as update:
                inputs.feed(job, update)
                if not inputs.writes:
                    return 0
                delta = update.finish()
            if target is None:
                version = (target := self._claimed(job)).begin(job)
            target.commit(job, snapshot, delta, self._files)
        self._snapshot = snapshot
        return version


def _open_daemon(client: DaemonClient, name: str, job: Job) -> Target:
    return DaemonTarget(job, client._api, name)


def _open_channel(path: str, full_every: int, keep: int | None, job: Job) -> Target:
    root = path.rstrip("/") or "/"
    if scheme_of(root) is None:
        store: Store = FolderStore(root)
    else:
        from streamer.writers.publishing.bucket import BucketStore  # botocore is slow to import.

        store = BucketStore(job, root)
    return ChannelTarget(job, root, store, full_every, keep)


def _has_peers() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size() > 1
    return os.environ.get("WORLD_SIZE", "1") != "1"


def _share(inputs: Inputs, outcome: int | Exception) -> int:
    """Tell every rank the writer's version, or its failure."""
    inputs.drain()
    message: list[int | tuple[str, str]] = [outcome if isinstance(outcome, int) else ("", "")]
    if isinstance(outcome, Exception):
        code = outcome.code if isinstance(outcome, StreamerError) else StreamerError.code
        message = [(code, f"rank 0 could not publish: {outcome}")]
    torch.distributed.broadcast_object_list(message, src=0)
    if isinstance(message[0], int):
        return message[0]
    if isinstance(outcome, Exception):
        return 0
    raise error_for(*message[0])


@contextmanager
def _blocking_job(config: Config) -> Iterator[Job]:
    """A job for the caller's own thread, where a generator and its collectives must run."""
    with closing(Job(config)) as job, ExitStack() as timers:
        if config.deadline is not None:
            late = DeadlineError(
                f"the deadline of {config.deadline:g} s passed while publishing; check the store, "
                "or raise Config.deadline"
            )
            (timer := threading.Timer(config.deadline, job.abort, [late])).start()
            timers.callback(timer.cancel)
        try:
            yield job
        except Stopped:
            raise job.failure or StreamerError("publishing was stopped") from None
