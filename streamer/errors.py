"""Every way a load can fail. `code` is what the daemon puts in an error's body."""

from typing import Any, ClassVar


class StreamerError(Exception):
    """Base of every failure. The message names the file, the cause and the fix."""

    code: ClassVar[str] = "error"


class SourceError(StreamerError):
    """The bytes could not be fetched."""

    code = "source_failed"


class FormatError(StreamerError):
    """The bytes are not a valid checkpoint."""

    code = "bad_format"


class IntegrityError(StreamerError):
    """The bytes fail a checksum, or changed while they were being read."""

    code = "integrity"

    def __init__(self, *args: object, source: str | None = None) -> None:
        super().__init__(*args)
        self.source = source
        """The name of the file at fault, whose bytes the disk cache then drops."""


class BudgetError(StreamerError):
    """The destination cannot hold the model."""

    code = "out_of_memory"


class DaemonError(StreamerError):
    """The daemon is unreachable, or refused the request."""

    code = "daemon"


class OptionError(StreamerError, ValueError):
    """An argument makes no sense."""

    code = "bad_option"


class NotFoundError(SourceError):
    """The file, folder or revision does not exist."""

    code = "source_not_found"


class DeniedError(SourceError):
    """The store or the file system refused access."""

    code = "source_denied"


class NotAllowedError(SourceError):
    """The daemon's `--allow` list does not cover the source."""

    code = "source_not_allowed"


class DeadlineError(SourceError):
    """`Config.deadline` passed."""

    code = "deadline"


class DeviceError(BudgetError):
    """The GPU is absent, or has failed."""

    code = "device_unavailable"


class UnreachableError(DaemonError):
    """No daemon answers."""

    code = "daemon_unreachable"


class UnknownModelError(DaemonError):
    """The daemon has no model with that name or id."""

    code = "model_not_found"


class ConflictError(DaemonError):
    """The model's state does not allow the request, or a later request replaced it."""

    code = "conflict"


class UnauthorizedError(DaemonError):
    """The daemon's token is missing or wrong."""

    code = "unauthorized"


class ForbiddenError(UnauthorizedError):
    """The token is valid, but its scope or its names do not cover the request."""

    code = "forbidden"


class BusyError(DaemonError):
    """The daemon has too many loads running or queued."""

    code = "busy"


class StreamerWarning(UserWarning):
    """The load goes on, but not quite as asked."""


def error_for(code: str, message: str) -> StreamerError:
    """Rebuild an error that crossed a socket."""
    kinds: list[type[StreamerError]] = [StreamerError]
    for kind in kinds:
        if kind.code == code:
            return kind(message)
        kinds.extend(kind.__subclasses__())
    return DaemonError(message)


def quote(value: object, limit: int = 120) -> str:
    """Text from a file or a user, made safe and short enough for a message."""
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "..."


def quote_all(values: list[str], limit: int = 10) -> str:
    shown = ", ".join(quote(value) for value in values[:limit])
    return shown if len(values) <= limit else f"{shown} and {len(values) - limit} more"


def require_type(value: object, kind: Any, rule: str) -> None:
    """Refuse an argument that is neither `None` nor of this kind."""
    if value is not None and not isinstance(value, kind):
        raise OptionError(f"{rule}, not {type(value).__name__}")
