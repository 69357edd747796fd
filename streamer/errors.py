"""Every way a load can fail. `code` is what the daemon puts in an error's body."""

from typing import ClassVar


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
    code = "source_not_found"


class DeniedError(SourceError):
    code = "source_denied"


class NotAllowedError(SourceError):
    code = "source_not_allowed"


class DeadlineError(SourceError):
    code = "deadline"


class DeviceError(BudgetError):
    code = "device_unavailable"


class UnreachableError(DaemonError):
    code = "daemon_unreachable"


class UnknownModelError(DaemonError):
    code = "model_not_found"


class ConflictError(DaemonError):
    code = "conflict"


class UnauthorizedError(DaemonError):
    code = "unauthorized"


class BusyError(DaemonError):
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
