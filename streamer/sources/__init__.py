"""The places that weights are read from. `base` says how to add one."""

import pkgutil
import re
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
    "oci": Scheme("streamer.sources.oci.source:oci_location"),
}
_WRAPPER = re.compile(r"\w+::(?=.*://)")


def locate(job: Job, source: str) -> Location:
    """The location that a path or a URL names. Nothing is opened yet."""
    scheme = scheme_of(source) or "file"
    if wrapper := _WRAPPER.match(source):
        raise OptionError(
            f"the source starts with {quote(wrapper[0])}; leave out a cache of fsspec's and set "
            "cache_dir, or write an archive as in zip://model::sftp://host/models.zip"
        )
    if scheme == "file":
        return LocalLocation(job, local_path(source))
    if not is_known(scheme):
        shown = f"{scheme}://" if "@" in source else redact(source)
        raise OptionError(f"{quote(shown)} has an unknown scheme; use {known_schemes()}")
    location: Location = pkgutil.resolve_name(scheme_named(scheme).location)(job, source)
    return location


def scheme_named(scheme: str) -> Scheme:
    variables = ("FSSPEC_", f"{scheme.upper()}_")
    return SCHEMES.get(scheme) or Scheme(
        "streamer.sources.fsspec.source:fsspec_location", variables
    )


def is_for_fsspec(source: str) -> bool:
    """Whether it has a scheme that we have no source for."""
    return scheme_of(source) not in (None, "file", "streamer", *SCHEMES)


def is_known(scheme: str) -> bool:
    if scheme in SCHEMES:
        return True
    from .fsspec import source

    return source.is_known(scheme)


def known_schemes() -> str:
    return f"a path, or file, {', '.join(SCHEMES)} or a scheme that fsspec knows"


def local_path(source: str) -> str:
    """What a path or a `file://` URL names."""
    if scheme_of(source) is None:
        return expand_home(source)
    host, slash, path = source.partition("://")[2].partition("/")
    if host not in ("", "localhost") or not slash:
        raise OptionError(f"{quote(source)} is not on this host; write file:///absolute/path")
    return unquote("/" + path, errors="surrogateescape")
