"""From a source string to the store that it names."""

from urllib.parse import unquote

from streamer.errors import OptionError, quote
from streamer.runtime.job import Job
from streamer.urls import expand_home, redact, scheme_of

from .base import Location
from .local import LocalLocation


def locate(job: Job, source: str) -> Location:
    scheme = scheme_of(source)
    if scheme in (None, "file"):
        return LocalLocation(job, local_path(source))
    if scheme in ("http", "https"):
        from .http.source import HttpLocation

        return HttpLocation(job, source)
    if scheme == "s3":
        from .s3.source import S3Location

        return S3Location(job, source)
    if scheme in ("gs", "az"):
        from .obstore.source import CloudLocation

        return CloudLocation(job, source)
    if scheme == "hf":
        from .hub.source import hub_location

        return hub_location(job, source)
    raise OptionError(
        f"{quote(redact(source))} has an unknown scheme; use a path, or file, http, https, s3, "
        "gs, az or hf"
    )


def local_path(source: str) -> str:
    """What a path or a `file://` URL names."""
    if scheme_of(source) is None:
        return expand_home(source)
    host, slash, path = source.partition("://")[2].partition("/")
    if host not in ("", "localhost") or not slash:
        raise OptionError(f"{quote(source)} is not on this host; write file:///absolute/path")
    return unquote("/" + path, errors="surrogateescape")
