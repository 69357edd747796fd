"""Pure: what a reply's ETag and Last-Modified say about which file it came from."""

import re
from email.message import Message
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple

# A digest, or Azure's clock. Others, such as a time in seconds and a size, can fit two files.
_UNIQUE_ETAG = re.compile(r'"([0-9a-fA-F]{32,}(-[0-9]+)?|0x[0-9A-F]{15})"')


class Validators(NamedTuple):
    etag: str | None = None
    modified: str | None = None

    @property
    def unique(self) -> bool:
        """They tell this file from any other, not only from others at the same URL."""
        return bool(_UNIQUE_ETAG.fullmatch(self.etag or ""))

    @property
    def conditions(self) -> dict[str, str]:
        # A weak ETag never matches.
        return {"If-Match": self.etag} if self.etag and self.etag.startswith('"') else {}

    def change_in(self, headers: Message) -> str | None:
        """The evidence, if a reply is of another version."""
        header, pinned = ("ETag", self.etag) if self.etag else ("Last-Modified", self.modified)
        seen = headers[header]
        if pinned and (seen or "").removeprefix("W/") != pinned.removeprefix("W/"):
            return f"its {header} was {pinned!r} and is now {seen!r}"
        return None


def validators_of(headers: Message) -> Validators:
    return Validators(headers["ETag"], headers["Last-Modified"])


def too_fresh(headers: Message) -> bool:
    """Whether the file could still be written again without a change to its validators.

    Last-Modified counts whole seconds, and so does an ETag made of it, as nginx's is.
    """
    written, etag = _seconds(headers["Last-Modified"]), headers["ETag"]
    if written is None or written != _seconds(headers["Date"]):
        return False
    return not etag or not {f"{written:x}", str(written)}.isdisjoint(re.findall(r"\w+", etag))


def _seconds(date: str | None) -> int | None:
    try:
        parts = parsedate_tz(date)
        return mktime_tz(parts) if parts else None
    except (ValueError, OverflowError):
        return None
