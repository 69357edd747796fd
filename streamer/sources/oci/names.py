"""`oci://registry/repository[:tag][@digest][/path]`."""

import re
from typing import NamedTuple

from streamer.errors import OptionError, quote
from streamer.urls import origin_of, redact

DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
DOCKER_HUB = "registry-1.docker.io"

_HOST = re.compile(r"([a-z0-9._-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")
_REPOSITORY = re.compile(r"[a-z0-9]++(([./_]|__|-++)[a-z0-9]++)*+")
_TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_PARTS = re.compile(r"([^/]*)/?([^:@]*)(?::([^/@]*))?(?:@([^/]*))?(.*)", re.DOTALL)
_LONGEST_REPOSITORY = 255


class Reference(NamedTuple):
    registry: str
    repository: str
    tag: str | None
    digest: str | None

    @property
    def name(self) -> str:
        """It always has a tag or a digest, so that a path can follow."""
        tag = self.tag or (None if self.digest else "latest")
        version = (f":{tag}" if tag else "") + (f"@{self.digest}" if self.digest else "")
        return f"oci://{self.registry}/{self.repository}{version}"

    @property
    def server(self) -> str:
        return server_of(self.registry)

    @property
    def remote_repository(self) -> str:
        """The repository, as the registry's API names it."""
        is_official = self.server == DOCKER_HUB and "/" not in self.repository
        return f"library/{self.repository}" if is_official else self.repository


def server_of(registry: str) -> str:
    return DOCKER_HUB if registry in ("docker.io", "index.docker.io") else registry


def split_reference(url: str) -> tuple[Reference, str]:
    """The reference and the path within it, unchecked."""
    match = _PARTS.fullmatch(url.partition("://")[2])
    assert match is not None
    return Reference(match[1].lower(), match[2].rstrip("/"), match[3], match[4]), match[5]


def parse_reference(url: str) -> tuple[Reference, str]:
    reference, path = split_reference(url)
    registry, repository, tag, digest = reference
    if "@" in url.partition("://")[2].partition("/")[0] or (digest and ":" not in digest):
        # A password may hold a `/`, so show nothing of it.
        raise OptionError(
            "an oci:// source takes no credentials, and only a digest after `@`; log in with "
            "`docker login` or `oras login`"
        )
    if not _HOST.fullmatch(registry):
        shown = "the source" if "@" in url else quote(redact(url))
        raise OptionError(f"{shown} names no registry; write oci://registry/repository:tag")
    origin_of(f"https://{registry}")
    if len(repository) > _LONGEST_REPOSITORY or not _REPOSITORY.fullmatch(repository):
        fault = "no valid repository, which is in lower case"
    elif tag is not None and not _TAG.fullmatch(tag):
        fault = "no valid tag"
    elif digest is not None and not DIGEST.fullmatch(digest):
        fault = "no valid digest, which is sha256: and 64 hex digits"
    elif ".." in path.split("/"):
        fault = "`..` in its path"
    else:
        return reference._replace(tag=tag or (None if digest else "latest")), path
    raise OptionError(
        f"{quote(redact(url), 300)} has {fault}; write oci://registry/repository:tag, with any "
        "path after the tag"
    )
