"""Pure: what an `hf://` source names, and which one a page of the Hub stands for."""

import re
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

from huggingface_hub import parse_hf_uri
from huggingface_hub.errors import HfUriError

from streamer.errors import OptionError, quote
from streamer.urls import redact

from .settings import PUBLIC_HUB

_UNSAFE = re.compile(r"[\x00-\x1f\ud800-\udfff]")
# The Hub still serves names such as `gpt2`, but its parser wants an organisation, so lend it one.
_LENT = "no-organisation/"
_TYPE = r"((?:models|datasets|spaces|kernels|buckets)(?:/|$))?+"
# `hf_...@` is no name with a revision, but a token in the place of a user name.
_SHORT_NAME = re.compile(rf"{_TYPE}((?!hf_)[\w.-]+(@.*)?)")
_SHORT_PAGE = re.compile(rf"{_TYPE}([\w.-]+(/?|/(blob|raw|resolve|tree)/.*))")


class Revision(NamedTuple):
    """A branch, a tag or a commit of a repository."""

    type: str
    """`model`, `dataset`, `space` or `kernel`."""
    repository: str
    ref: str
    name: str
    """Its `hf://` form. `ref` is spelled as it was given, since model ids rest on the name."""


def parse_name(source: str) -> tuple[Revision, str]:
    """The revision that a source names, and the path within it."""
    body = re.sub("/+", "/", source.partition("://")[2]).strip("/")
    short = _SHORT_NAME.fullmatch(body)
    if short and "@" not in body:
        body += "@main"  # Or the name of a file in it would read as `org/repo`.
    try:
        uri = parse_hf_uri(f"hf://{_with_organisation(short) if short else body}")
    except HfUriError:
        raise _malformed(source) from None
    ref = uri.revision or "main"
    if (
        _UNSAFE.search(source + ref)
        or {".", ".."} & set(unquote(body).split("/"))
        or {"", ".."} & set(ref.split("/"))
    ):
        raise _malformed(source)
    if uri.is_bucket:
        raise OptionError(
            f"{quote(redact(source))} is in a storage bucket of the Hub, and only its repositories "
            "can be loaded; copy the files to a folder with `hf buckets sync`, and load that"
        )
    name = body.removeprefix("models/").removesuffix(uri.path_in_repo).rstrip("/")
    repository = uri.id.removeprefix(_LENT) if short else uri.id
    return Revision(uri.type, repository, ref, f"hf://{name}"), uri.path_in_repo


def source_of_page(page: str) -> str | None:
    """The `hf://` form of a path on the Hub's site, such as `org/repo/blob/main/file`."""
    short = _SHORT_PAGE.fullmatch(page)
    for path in (page, _with_organisation(short)) if short else (page,):
        with suppress(HfUriError):
            source = parse_hf_uri(f"{PUBLIC_HUB}/{path}").to_uri()
            return source.replace(_LENT, "", 1).replace("hf://models/", "hf://", 1)
    return None


def _with_organisation(short: re.Match[str]) -> str:
    return f"{short[1] or ''}{_LENT}{short[2]}"


def _malformed(source: str) -> OptionError:
    return OptionError(
        f"{quote(redact(source))} names no model; write hf://org/repo or hf://datasets/org/repo, "
        "optionally followed by @revision and /path"
    )
