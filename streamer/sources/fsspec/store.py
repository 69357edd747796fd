"""One job's connections to a store of fsspec's, and what its errors mean."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import fsspec

from streamer.errors import DeniedError, NotFoundError, OptionError, SourceError, quote
from streamer.runtime.job import Job
from streamer.runtime.workers import raise_if_exhausted
from streamer.sources.http.stalls import TICK, TransientError, interruptibly
from streamer.urls import chain_links, logins_in, scheme_of, without_secrets

T = TypeVar("T")

_MOST_CONNECTIONS = 8  # OpenSSH begins to drop them at 10.
_PROBE = "_"
# Stores have errors of their own, whose classes cannot be imported here.
_DENIALS = ("Authentication", "PermissionDenied", "Unauthorized", "Forbidden", "BadHostKey")
_PASSING = ("SSHException", "error_temp", "error_reply", "ConnectionLost", "Timeout", "Disconnect")


class Store:
    """Many file systems, such as FTP's, take one call at a time, so each call borrows one."""

    def __init__(self, job: Job, root: str) -> None:
        self._job, self._root = job, root
        self._idle: list[tuple[Any, str]] = []
        self._turns = threading.Semaphore(_MOST_CONNECTIONS)
        self._lock = threading.Lock()
        self._is_closed = False
        job.add_cleanup(self._close)

    def call(self, name: str, key: str, function: Callable[[Any, str], T]) -> T:
        """One attempt at `function(file_system, path)`."""
        while not self._turns.acquire(timeout=TICK):
            self._job.raise_if_cancelled()
        try:
            call = partial(self._call, name, key, function)
            return interruptibly(self._job, call, self._job.config.timeout)
        finally:
            self._turns.release()

    def _call(self, name: str, key: str, function: Callable[[Any, str], T]) -> T:
        with self._lock:
            idle = self._idle.pop() if self._idle else None
        files, prefix = idle or self._connect(name)
        is_sound = False
        try:
            result, is_sound = function(files, prefix + key if key else _folder(prefix)), True
        except Exception as error:
            mapped = self._map_error(name, error)
            is_sound = isinstance(mapped, NotFoundError)
            raise mapped from None
        finally:
            with self._lock:
                if is_kept := is_sound and not self._is_closed:
                    self._idle.append((files, prefix))
            if not is_kept:
                _disconnect(files)
        return result

    def _connect(self, name: str) -> tuple[Any, str]:
        """A file system, and what its paths start with.

        fsspec sees no key, since it would cut one at `?` or `#`.
        """
        first, *inner = chain_links(self._root.removesuffix("!"))
        url = "::".join([first + _PROBE if inner else f"{first}/{_PROBE}", *inner])
        # Its own cache of file systems would keep one for each thread, for good.
        options = {scheme_of(it) or "file": {"skip_instance_cache": True} for it in inner}
        try:
            files, path = fsspec.core.url_to_fs(url, skip_instance_cache=True, **options)
        except ImportError as error:
            raise _missing_package(name, error) from None
        except (TypeError, ValueError) as error:
            raise OptionError(
                f"fsspec cannot open {name}: {self._words(error)}; check the URL, and fsspec's "
                "settings for its scheme"
            ) from None
        except Exception as error:
            raise self._map_error(name, error) from None
        return files, path.removesuffix(_PROBE)

    def _map_error(self, name: str, error: Exception) -> Exception:
        raise_if_exhausted(error)
        if isinstance(error, ImportError):
            return _missing_package(name, error)
        kinds, words = " ".join(it.__name__ for it in type(error).__mro__), self._words(error)
        if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
            return NotFoundError(f"{name} does not exist; check the path")
        is_denied = "error_perm" in kinds and str(error).startswith(("530", "550"))
        is_denied |= "No authentication methods" in words
        if is_denied or isinstance(error, PermissionError) or any(it in kinds for it in _DENIALS):
            return DeniedError(f"access to {name} was denied ({words}); check the credentials")
        if isinstance(error, OSError | EOFError) or any(it in kinds for it in _PASSING):
            return TransientError(words)
        return SourceError(f"{name} cannot be read ({words}); check the URL and the store")

    def _words(self, error: Exception) -> str:
        passwords = [login.partition(":")[2] for login in logins_in(self._root)]
        text = without_secrets(str(error).partition("\n")[0], *passwords)
        return f"{type(error).__name__}: {quote(text, 300)}"

    def _close(self) -> None:
        with self._lock:
            self._is_closed, idle, self._idle = True, self._idle, []
        for files, _ in idle:
            _disconnect(files)


def _folder(prefix: str) -> str:
    return prefix.rstrip("/") or prefix


def _disconnect(files: Any) -> None:
    """fsspec has no call for it. Most hang up when they are dropped, but SFTP's has a thread."""
    if "sftp" in files.protocol:
        with suppress(Exception):
            files.client.close()


def _missing_package(name: str, error: ImportError) -> SourceError:
    """fsspec's message names what to install, and its cause the module that was missing."""
    module = getattr(error.__cause__, "name", None) or error.name
    package = f"the package {module.partition('.')[0]}" if module else "a package"
    return SourceError(f"{name} needs {package}, which is not installed: {quote(str(error), 300)}")
