"""Opening the daemon's two sockets."""

import os
import socket
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from streamer.errors import DaemonError


def listen_tcp(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise DaemonError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def default_socket_path(port: int) -> Path:
    """In a folder that only this user can enter."""
    folder = Path(tempfile.gettempdir(), f"streamer-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise DaemonError(f"{folder} is not private to this user; remove it, or pass --socket")
    return folder / f"{port}.sock"


@contextmanager
def listen_unix(path: Path) -> Iterator[socket.socket]:
    """Whoever can enter the socket's folder may connect: the next container has another uid."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_if_stale(path)
            listener.bind(str(path))
            path.chmod(0o666)
            listener.listen(1024)
        except OSError as error:
            raise DaemonError(
                f"cannot listen on {path}: {error.strerror or error}; choose another --socket"
            ) from None
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _remove_if_stale(path: Path) -> None:
    if path.exists() and stat.S_ISSOCK(path.lstat().st_mode):
        with socket.socket(socket.AF_UNIX) as probe:
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:
                path.unlink()
