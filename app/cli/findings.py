"""The checks behind `streamer doctor`. Each tries the real thing where it can."""

import http.client
import json
import os
import re
import resource
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

import torch

from streamer.config import Config
from streamer.devices import cuda, memory
from streamer.errors import OptionError, StreamerError
from streamer.protocol.attach import PROTOCOL
from streamer.resident.gpu import prove_gpu_sharing
from streamer.runtime.capacity import available_memory, cgroups
from streamer.units import GiB, format_size
from streamer.urls import origin_of, redact

_FEWEST_FILES = 4096
_FEWEST_THREADS = 512


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "note", "warn", "fail"]
    detail: str
    fix: str | None = None


def examine(
    url: str, socket_path: Path | None, cache_dir: Path | None, state_dir: Path | None
) -> list[Finding]:
    findings = [*gpus(), huge_pages(), shared_huge_pages(), host_memory(), open_files(), threads()]
    findings += daemon(url, socket_path)
    if cache_dir is not None:
        findings.append(folder("cache", cache_dir))
    if state_dir is not None:
        findings.append(state_folder(state_dir))
    return findings


def gpus() -> Iterator[Finding]:
    if not cuda.gpu_count():
        if torch.version.cuda:
            cause = "no GPU is visible"
            fix = "to load to one, check `nvidia-smi`, CUDA_VISIBLE_DEVICES and the pod's resources"
        else:
            cause = f"torch {torch.__version__} was built without CUDA"
            fix = "to load to a GPU, install a CUDA build of torch"
        yield Finding("gpu", "note", f"{cause}, so models go to host memory", fix)
        yield Finding("pinning", "note", "not tried: only loads to a GPU pin memory")
    for card in range(cuda.gpu_count()):
        yield _attempt("gpu", partial(_describe, card), "check the driver with `nvidia-smi`")
        yield _attempt("pinning", partial(_pin, card), "raise `ulimit -l`, or lower staging_bytes")
        fix = "install the `cuda` extra, or have the daemon hold models in host memory"
        yield _attempt("gpu sharing", partial(_share, card), fix)


def _describe(card: int) -> str:
    free, total = map(format_size, torch.cuda.mem_get_info(card))
    return f"cuda:{card} is {torch.cuda.get_device_name(card)}, with {free} of {total} free"


def _pin(card: int) -> str:
    nbytes = Config().staging_bytes
    staging = memory.allocate(nbytes)
    cuda.gpu(card).pin(staging)
    cuda.gpu(card).unpin(staging)
    return f"pinned {format_size(nbytes)} for cuda:{card}"


def _share(card: int) -> str:
    prove_gpu_sharing(card)
    return f"memory on cuda:{card} passed over a socket and read back right"


def _attempt(check: str, trial: Callable[[], str], fix: str) -> Finding:
    try:
        return Finding(check, "ok", trial())
    except Exception as error:  # A broken driver shows as any kind, and is what this is for.
        return Finding(check, "fail", str(error), fix)


def huge_pages(root: Path = Path("/")) -> Finding:
    setting = "sys/kernel/mm/transparent_hugepage/enabled"
    chosen = re.search(r"\[(\w+)\]", _read(root / setting))
    slower = "so loads into host memory are several times slower"
    if chosen is None or chosen[1] == "never":
        fix = f"on the node, run `echo madvise > /{setting}`"
        return Finding("huge pages", "warn", f"off on this machine, {slower}", fix)
    if re.search(r"THP_enabled:\s+0", _read(root / "proc/self/status")):
        fix = "have whatever starts it leave PR_SET_THP_DISABLE unset"
        return Finding("huge pages", "warn", f"off for this process, {slower}", fix)
    return Finding("huge pages", "ok", f"on ({chosen[1]})")


def shared_huge_pages() -> Finding:
    check = "shared pages"
    try:
        with open(os.memfd_create("streamer-doctor"), "wb") as file:
            file.truncate(memory.HUGE_PAGE)
            mapping = memory.map_shared(file.fileno(), memory.HUGE_PAGE)
            huge = memory.make_huge(memory.address_of(mapping))
    except (OSError, StreamerError) as error:
        fix = "allow memfd_create and mmap in the container's seccomp profile"
        return Finding(check, "fail", f"cannot make shared memory: {error}", fix)
    if huge:
        return Finding(check, "ok", "resident models get huge pages")
    return Finding(
        check,
        "warn",
        f"Linux {os.uname().release} gave shared memory no huge page (MADV_COLLAPSE), so the "
        "daemon fills it more slowly",
        "use Linux 6.1 or later, with transparent_hugepage/shmem_enabled not set to `deny`",
    )


def host_memory(root: Path = Path("/")) -> Finding:
    available = available_memory(root)
    # With no limit, cgroup v1 shows a number near 2**63.
    limits = [group.limit for group in cgroups(root) if group.limit < 1 << 60]
    bound = f"a cgroup limit of {format_size(min(limits))}" if limits else "no cgroup limit"
    detail = f"{format_size(available)} available, with {bound}"
    if available < GiB:
        fix = "raise the container's limit or free memory: it must cover the weights and 1 GiB"
        return Finding("memory", "warn", detail, fix)
    return Finding("memory", "ok", detail)


def open_files() -> Finding:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= most < _FEWEST_FILES:
        detail = f"at most {most}; each shard, connection and attached client takes one or two"
        return Finding("open files", "warn", detail, f"run `ulimit -n {_FEWEST_FILES}` first")
    return Finding("open files", "ok", f"at most {most}")


def threads(root: Path = Path("/")) -> Finding:
    files = (root / "sys/fs/cgroup" / name for name in ("pids.max", "pids/pids.max"))
    limits = [int(text) for file in files if (text := _read(file).strip()).isdigit()]
    limits.append(resource.getrlimit(resource.RLIMIT_NPROC)[0])
    most = min((limit for limit in limits if limit >= 0), default=None)
    if most is not None and most < _FEWEST_THREADS:
        fix = f"raise `ulimit -u` and the container's pids limit to {_FEWEST_THREADS}"
        return Finding("threads", "warn", f"at most {most}; each load starts about 35", fix)
    return Finding("threads", "ok", "no limit" if most is None else f"at most {most}")


def daemon(url: str, socket_path: Path | None) -> Iterator[Finding]:
    name = redact(url)
    try:
        version, protocol, advertised = _health(url)
    except OSError as error:
        fix = "to keep models resident, run `streamer serve`, or name a daemon with --url"
        yield Finding("daemon", "note", f"none answers at {name} ({error.strerror or error})", fix)
        if socket_path is not None:
            yield folder("socket", socket_path.parent)
        return
    except OptionError as error:
        detail, _, fix = str(error).rpartition("; ")
        yield Finding("daemon", "fail", detail, fix)
        return
    except (StreamerError, http.client.HTTPException, ValueError, LookupError, TypeError):
        yield Finding("daemon", "fail", f"{name} is not a streamer daemon", "check --url")
        return
    detail = f"version {version} at {name}"
    if protocol == PROTOCOL:
        yield Finding("daemon", "ok", detail)
    else:
        detail += f" speaks protocol {protocol}, and this client {PROTOCOL}"
        yield Finding("daemon", "fail", detail, "install the same version on both sides")
    yield _attach_socket(str(socket_path or advertised))


def _health(url: str) -> tuple[object, object, object]:
    scheme, host, port = origin_of(url)
    kind = http.client.HTTPSConnection if scheme == "https" else http.client.HTTPConnection
    connection = kind(host, port, timeout=5)
    try:
        connection.request("GET", urlsplit(url).path.rstrip("/") + "/healthz")
        health = json.loads(connection.getresponse().read(1 << 16))
    finally:
        connection.close()
    return health["version"], health["protocol"], health["socket"]


def _attach_socket(path: str) -> Finding:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(5)
        try:
            probe.connect(path)
        except OSError as error:
            return Finding(
                "socket",
                "fail",
                f"cannot connect to {path}: {error.strerror or error}",
                f"share its folder with the daemon and let user {os.getuid()} enter it; if it is "
                "mounted at another path here, pass --socket",
            )
    return Finding("socket", "ok", f"{path} accepts connections")


def folder(check: str, path: Path) -> Finding:
    """The daemon makes its folders, so it is enough that the nearest one can be written."""
    nearest = _nearest(path)
    try:
        with tempfile.TemporaryFile(dir=nearest):
            free = shutil.disk_usage(nearest).free
    except OSError as error:
        fix = f"mount a volume there that user {os.getuid()} may write"
        return Finding(check, "fail", f"{path} cannot be written: {error.strerror}", fix)
    return Finding(check, "ok", f"{path} can be written, with {format_size(free)} free")


def state_folder(path: Path) -> Finding:
    finding = folder("state", path)
    if finding.status != "ok":
        return finding
    device = _nearest(path).stat().st_dev
    mount = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - tmpfs "
    if re.search(mount, _read(Path("/proc/self/mountinfo")), re.MULTILINE):
        return finding
    fix = "use a tmpfs, such as an emptyDir with `medium: Memory`"
    return Finding("state", "warn", f"{path} is not in memory, so models there go to disk", fix)


def _nearest(path: Path) -> Path:
    return next(place for place in (path, *path.absolute().parents) if os.path.exists(place))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
