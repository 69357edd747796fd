"""The places that weights are read from. `base` says how to add one."""

import pkgutil
from typing import NamedTuple
from urllib.parse import unquote

from streamer.errors import OptionError, quote
from streamer.runtime.job import Job
from streamer.urls import expand_home, redact, scheme_of

from .base import Location
from .local import LocalLocation


class Scheme(NamedTuple):
    location: str
    """`module:name` of what takes a job and a URL and gives a `Location`. Imported on first use."""
    variables: tuple[str, ...] = ()
    """Prefixes of the store's environment variables. The disk cache uses those that name a
    server, such as `AWS_ENDPOINT_URL`, to tell equal URLs on different servers apart."""


SCHEMES = {
    "http": Scheme("streamer.sources.hub.pasted:web_location"),
    "https": Scheme("streamer.sources.hub.pasted:web_location"),
    "s3": Scheme("streamer.sources.s3.source:S3Location", ("AWS_",)),
    "gs": Scheme("streamer.sources.obstore.source:CloudLocation", ("GOOGLE_", "GCS_", "STORAGE_")),
    "az": Scheme("streamer.sources.obstore.source:CloudLocation", ("AZURE_",)),
    **dict.fromkeys(
        ("abfs", "abfss", "wasb", "wasbs"),
        Scheme("streamer.sources.obstore.source:HadoopLocation", ("AZURE_",)),
    ),
    "hf": Scheme("streamer.sources.hub.source:hub_location", ("HF_",)),
}


def locate(job: Job, source: str) -> Location:
    """The location that a path or a URL names. Nothing is opened yet."""
    scheme = scheme_of(source) or "file"
    if scheme == "file":
        return LocalLocation(job, local_path(source))
    if scheme not in SCHEMES:
        *others, last = "file", *SCHEMES
        raise OptionError(
            f"{quote(redact(source))} has an unknown scheme; use a path, or {', '.join(others)} "
            f"or {last}"
        )
    location: Location = pkgutil.resolve_name(SCHEMES[scheme].location)(job, source)
    return location


def local_path(source: str) -> str:
    """What a path or a `file://` URL names."""
    if scheme_of(source) is None:
        return expand_home(source)
    host, slash, path = source.partition("://")[2].partition("/")
    if host not in ("", "localhost") or not slash:
        raise OptionError(f"{quote(source)} is not on this host; write file:///absolute/path")
    return unquote("/" + path, errors="surrogateescape")
