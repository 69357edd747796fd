"""`streamer doctor`. Each check tries the real thing where it can."""

import http.client
import json
import os
import re
import resource
import shutil
import socket
import ssl
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from typer import Exit

from streamer.config import Config
from streamer.errors import OptionError, StreamerError
from streamer.protocol.attach import PROTOCOL
from streamer.protocol.daemon_api import DEFAULT_URL
from streamer.protocol.http_client import DirectConnection, socket_in
from streamer.runtime.capacity import available_memory, cgroups
from streamer.runtime.linux import create_memfd
from streamer.units import GiB, format_size
from streamer.urls import redact

from ..logs import as_text
from .flags import Json, Url, flag
from .output import print_json

_FEWEST_FILES = 4096
_FEWEST_THREADS = 512


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "note", "warn", "fail"]
    detail: str
    fix: str | None = None


def doctor(
    url: Url = DEFAULT_URL,
    socket: Annotated[Path | None, flag("SOCKET", "The attach socket, as seen from here.")] = None,
    cache_dir: Annotated[Path | None, flag("CACHE_DIR", "Check this cache folder too.")] = None,
    state_dir: Annotated[Path | None, flag("STATE_DIR", "Check this state folder too.")] = None,
    json: Json = False,
) -> None:
    """Check this machine for what would slow or stop a load. Exits with 1 if a check fails."""
    findings = [*gpus(), huge_pages(), shared_huge_pages(), host_memory(), open_files(), threads()]
    findings += [https(), *daemon(url, socket)]
    if cache_dir is not None:
        findings.append(folder("cache", cache_dir))
    if state_dir is not None:
        findings.append(state_folder(state_dir))
    if json:
        print_json([finding._asdict() for finding in findings])
    else:
        for check, status, detail, fix in findings:
            print(f"{status:<4}  {check:<12}  {as_text(detail)}")
            if fix:
                print(f"{'':<20}fix: {as_text(fix)}")
    if any(finding.status == "fail" for finding in findings):
        raise Exit(1)


def gpus() -> list[Finding]:
    cause, fix = "torch is not installed", "to load to a GPU, install a CUDA build of torch"
    if find_spec("torch"):
        import torch

        from streamer.devices import cuda

        if count := cuda.gpu_count():
            return [finding for index in range(count) for finding in _try_gpu(index)]
        cause = f"torch {torch.__version__} was built without CUDA"
        if torch.version.cuda:
            cause = "no GPU is visible"
            fix = "to load to one, check `nvidia-smi`, CUDA_VISIBLE_DEVICES and the pod's resources"
    gpu = Finding("gpu", "note", f"{cause}, so models go to host memory", fix)
    return [gpu, Finding("pinning", "note", "not tried: only loads to a GPU pin memory")]


def _try_gpu(index: int) -> Iterator[Finding]:
    import torch

    from streamer.devices import cuda, memory
    from streamer.resident.gpu import prove_gpu_sharing

    def describe() -> str:
        free, total = map(format_size, torch.cuda.mem_get_info(index))
        return f"cuda:{index} is {torch.cuda.get_device_name(index)}, with {free} of {total} free"

    def pin() -> str:
        staging = memory.allocate(Config().staging_bytes)
        cuda.gpu(index).pin(staging)
        cuda.gpu(index).unpin(staging)
        return f"pinned {format_size(staging.nbytes)} for cuda:{index}"

    def share() -> str:
        prove_gpu_sharing(index)
        return f"memory on cuda:{index} passed over a socket and read back right"

    without_sharing = "install the `cuda` extra, or have the daemon hold models in host memory"
    for check, trial, fix in (
        ("gpu", describe, "check the driver with `nvidia-smi`"),
        ("pinning", pin, "raise `ulimit -l`, or lower staging_bytes"),
        ("gpu sharing", share, without_sharing),
    ):
        try:
            yield Finding(check, "ok", trial())
        except Exception as error:  # A broken driver can raise any kind of error.
            yield Finding(check, "fail", str(error), fix)


def https() -> Finding:
    from streamer.sources.http.openssl import can_decrypt_in_bulk

    if can_decrypt_in_bulk():
        return Finding("https", "ok", f"{ssl.OPENSSL_VERSION} decrypts in bulk, without the GIL")
    cause = "this Python's OpenSSL cannot be called directly, as when it is linked statically"
    fix = "use a Python that is linked to a shared OpenSSL, such as Debian's or conda-forge's"
    return Finding("https", "warn", f"{cause}, so HTTPS takes the GIL for every 16 KiB", fix)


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
    from streamer.devices import memory

    check = "shared pages"
    try:
        with open(create_memfd("streamer-doctor"), "wb") as file:
            file.truncate(memory.HUGE_PAGE)
            mapping = memory.map_shared(file.fileno(), memory.HUGE_PAGE)
            huge = memory.make_huge(memory.address_of(mapping))
    except (OSError, StreamerError) as error:
        fix = "allow memfd_create and mmap in the container's seccomp profile"
        return Finding(check, "fail", f"cannot make shared memory: {error}", fix)
    if huge:
        return Finding(check, "ok", "resident models get huge pages")
    detail = f"Linux {os.uname().release} gave shared memory no huge page (MADV_COLLAPSE)"
    fix = "use Linux 6.1 or later, with transparent_hugepage/shmem_enabled not set to `deny`"
    return Finding(check, "warn", f"{detail}, so the daemon fills it more slowly", fix)


def host_memory(root: Path = Path("/")) -> Finding:
    available = available_memory(root)
    limits = [group.limit for group in cgroups(root)]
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
        with DirectConnection(None, url, connect_timeout=5, timeout=5) as connection:
            connection.request("GET", connection.prefix + "/healthz")
            health = json.loads(connection.getresponse().read(1 << 16))
        version, protocol, advertised = health["version"], health["protocol"], health["socket"]
    except ssl.SSLCertVerificationError as error:
        detail = f"the certificate of {name} is not trusted ({error.strerror})"
        yield Finding("daemon", "fail", detail, "set STREAMER_CA_FILE to its CA")
        return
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
    yield _attach_socket(str(socket_path or socket_in(url) or advertised))


def _attach_socket(path: str) -> Finding:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(5)
        try:
            probe.connect(path)
        except OSError as error:
            detail = f"cannot connect to {path}: {error.strerror or error}"
            fix = f"share its folder with the daemon and let user {os.getuid()} enter it"
            fix += "; if it is mounted at another path here, pass --socket"
            return Finding("socket", "fail", detail, fix)
    return Finding("socket", "ok", f"{path} accepts connections")


def folder(check: str, path: Path) -> Finding:
    """Check the nearest folder that exists, since the daemon creates the missing ones."""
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
