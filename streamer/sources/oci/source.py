"""`oci://`: the files of one manifest, which a job and its children keep to."""

import platform
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from copy import copy
from functools import partial

from streamer.errors import DeniedError, NotFoundError, StreamerError
from streamer.runtime.job import Job
from streamer.sources import layouts
from streamer.sources.base import Location, Source
from streamer.units import MiB, format_size

from .layers import LayerFiles
from .manifest import MAX_INDEX_DEPTH, Layer, Manifest, parse_manifest, past_limit
from .names import Reference, parse_reference
from .registry import Registry
from .streams import Spool
from .tar import Limits
from .tree import Entry, Tree, parts_of

_CONCURRENCY = 16
_NOTICEABLE_BYTES = 64 * MiB
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_BETTER = (
    "to have it read by ranges, publish each file as a layer with `oras push REFERENCE FILE...`, "
    "or push the image with uncompressed layers"
)


def oci_location(job: Job, url: str) -> "OciLocation":
    reference, path = parse_reference(url)
    return OciLocation(job, job.shared(reference, partial(_join, job, reference)), path)


def at_digest(job: Job, url: str) -> str:
    """`url` with the digest that the job has read in place of its tag."""
    reference, path = parse_reference(url)
    artifact = job.pins.get(reference.name)
    if not (isinstance(artifact, _Artifact) and artifact.digest):  # The disk cache stood in.
        return url
    return reference._replace(tag=None, digest=artifact.digest).name + path


def _join(job: Job, reference: Reference) -> "_Artifact":
    artifact = job.pins.setdefault(reference.name, _Artifact(reference))
    assert isinstance(artifact, _Artifact)
    artifact.jobs.append(job)
    job.add_cleanup(partial(artifact.leave, job))
    return artifact


class _Artifact:
    """What one reference stands for. Each job makes its own requests, and shares what it learns."""

    def __init__(self, reference: Reference) -> None:
        self.name, self._reference, self._registry = reference.name, reference, Registry(reference)
        self.jobs: list[Job] = []
        self.digest: str | None = None
        self._lock = threading.RLock()
        self._manifest: Manifest | None = None
        self._refusal: StreamerError | None = None
        self._spool = Spool(self.name)
        self._layers: dict[Layer, LayerFiles] = {}
        self._tree: Tree | None = None
        self._has_warned = False

    def leave(self, job: Job) -> None:
        """The last job to leave frees the files that were kept. The digest stays pinned."""
        self.jobs.remove(job)
        if not self.jobs:
            with self._lock:
                self._spool.close()
                self._spool, self._layers, self._tree = Spool(self.name), {}, None

    def manifest(self, job: Job) -> Manifest:
        with self._lock:
            if self._refusal:  # Each refused login may count towards locking the account.
                raise copy(self._refusal)
            try:
                self._manifest = self._manifest or self._resolve(job)
            except (NotFoundError, DeniedError) as error:
                self._refusal = copy(error)
                raise
            return self._manifest

    def tree(self, job: Job) -> Tree:
        with self._lock:
            self._tree = self._tree or self._list(job, self.manifest(job))
            return self._tree

    def open(self, job: Job, name: str, entry: Entry) -> Source:
        files = self._layers[entry.layer]
        is_large = entry.member.size >= _NOTICEABLE_BYTES
        if files.compression and (is_large or layouts.is_weights(name.rpartition("/")[2])):
            self._warn(job, f"has its weights in a {files.compression} layer, which streams")
        return files.open(job, name, entry.member)

    def _resolve(self, job: Job) -> Manifest:
        architecture = _ARCHITECTURES.get(platform.machine(), platform.machine())
        version = self._reference.digest or self._reference.tag
        assert version is not None
        digest, data = self._registry.manifest(job, version)
        for _ in range(MAX_INDEX_DEPTH + 1):
            if isinstance(found := parse_manifest(self.name, data, architecture), Manifest):
                self.digest = digest
                return found
            data = self._registry.manifest(job, found)[1]
        raise past_limit(self.name, "the nesting of its indexes", MAX_INDEX_DEPTH)

    def _list(self, job: Job, manifest: Manifest) -> Tree:
        limits, ended = Limits(self.name, partial(job.claim_memory, self.name)), threading.Event()
        layers = {
            layer: LayerFiles(self._registry, layer, manifest.is_image, self._spool)
            for layer in manifest.layers
        }

        def check() -> None:
            job.raise_if_cancelled()
            if ended.is_set():
                raise CancelledError

        pool = ThreadPoolExecutor(_CONCURRENCY, "streamer-layers")
        try:
            listings = {
                layer: pool.submit(files.members, job, limits, check)
                for layer, files in layers.items()
                if layer.is_archive
            }
            for listing in as_completed(listings.values()):
                listing.result()
        finally:
            ended.set()
            pool.shutdown(cancel_futures=True)
        listed, seen = [], set[Layer]()
        for it in manifest.layers:
            members = (
                listings[it].result() if it.is_archive else layers[it].members(job, limits, check)
            )
            if it in seen:  # A layer that is named again costs as much to apply again.
                limits.count(len(members), sum(len(member.path) for member in members))
            seen.add(it)
            listed.append((it, members))
        self._layers = layers
        packed = sum(layer.size for layer, files in layers.items() if files.compression)
        if manifest.is_image and packed >= _NOTICEABLE_BYTES:
            self._warn(job, f"has {format_size(packed)} of compressed layers, which stream")
        return Tree(self.name, listed, manifest.is_image, limits)

    def _warn(self, job: Job, fault: str) -> None:
        with self._lock:
            has_warned, self._has_warned = self._has_warned, True
        if not has_warned:
            job.warn(f"{self.name} {fault} in one slow pass, whatever is loaded; {_BETTER}")


class OciLocation(Location):
    def __init__(self, job: Job, artifact: _Artifact, path: str) -> None:
        self._job, self._artifact, self._path = job, artifact, "/".join(parts_of(path))
        self.name = f"{artifact.name}/{self._path}".rstrip("/")

    def open(self) -> Source:
        found = self._tree().find(self._path)
        if not isinstance(found, Entry):
            what = "does not exist" if found is None else "holds no weights"
            raise NotFoundError(f"{self.name} {what}; check the tag and the path")
        return self._artifact.open(self._job, self.name, found)

    def children(self) -> list[str]:
        return self._tree().children(self._path)

    def child(self, path: str) -> Location:
        return OciLocation(self._job, self._artifact, f"{self._path}/{path}")

    def parent(self) -> Location:
        return OciLocation(self._job, self._artifact, self._path.rpartition("/")[0])

    def snapshot(self) -> str | None:
        self._job.guard.check_url(self.name, self.name)
        self._artifact.manifest(self._job)
        return self._artifact.digest

    def _tree(self) -> Tree:
        self._job.guard.check_url(self.name, self.name)
        return self._artifact.tree(self._job)
