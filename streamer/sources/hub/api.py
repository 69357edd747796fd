"""Requests to the Hugging Face Hub, and to the CDN that it sends large files to."""

import json
import re
import threading
from collections.abc import Mapping
from typing import Any

from streamer.errors import DeniedError, NotFoundError, SourceError
from streamer.runtime.job import Job
from streamer.sources.http.endpoint import Endpoint, map_status
from streamer.sources.http.retry import retry_after
from streamer.sources.http.stalls import StallDetector, TransientError
from streamer.sources.http.transport import Reply
from streamer.units import MiB
from streamer.urls import Origin, origin_of

from .cache import as_digest

_LONGEST_PAGE = 64 * MiB
_NEXT_PAGE = re.compile(r'<([^>]+)>;\s*rel="?next"?')
_MISSING = {
    "RepoNotFound": "the repository does not exist, or is private; check its name and HF_TOKEN",
    "RevisionNotFound": "the revision does not exist; check it",
    "EntryNotFound": "the repository has no such file; check the path",
}


class HubEndpoint(Endpoint):
    immutable = True

    def __init__(self, job: Job, name: str, url: str, hub: Origin, token: str | None) -> None:
        super().__init__(job, name, url)
        self._hub = hub
        self._token = token

    def address(self) -> tuple[str, Mapping[str, str]]:
        url = self.url
        if self._token and origin_of(url) == self._hub:
            return url, {"Authorization": f"Bearer {self._token}"}
        return super().address()

    def map_error(self, reply: Reply) -> Exception:
        code = reply.headers["X-Error-Code"]
        if code in _MISSING:
            return NotFoundError(f"{self.name} cannot be found: {_MISSING[code]}")
        if reply.status in (401, 403) and origin_of(reply.url) == self._hub:
            cause = "is gated" if code == "GatedRepo" else "is private, or does not exist"
            fix = "check that your token may read it" if self._token else "set HF_TOKEN"
            return DeniedError(f"{self.name} {cause} (HTTP {reply.status}); {fix}")
        wait = re.search(r"\bt=(\d{1,9})", reply.headers.get("RateLimit", ""))
        if reply.status == 429 and wait:
            return TransientError("HTTP 429", retry_after(wait[1]))
        return map_status(self.name, reply)

    def page(self, detector: StallDetector) -> tuple[Any, str | None]:
        """A reply of the API, and the URL of the next page."""
        with self.request({}, detector) as reply:
            following = _NEXT_PAGE.search(reply.headers.get("Link", ""))
            try:
                page = json.loads(reply.body(_LONGEST_PAGE))
            except (ValueError, RecursionError):
                raise not_the_hub(self.name) from None
            return page, following and self.follow(reply.url, following[1])


class ResolveEndpoint(HubEndpoint):
    """The Hub's `/resolve/` URL. It sends no `Range`, which would limit the signed URL to it."""

    def is_final(self, reply: Reply) -> bool:
        if (target := self.redirect(reply)) is None:
            return reply.status == 200
        leaves = origin_of(self.follow(reply.url, target)) != self._hub
        return leaves or "X-Linked-Etag" in reply.headers

    def resolve(self, detector: StallDetector) -> tuple[str, str | None, int | None]:
        """The URL of the bytes and, if the Hub gives them, their digest and size."""
        with self.request({}, detector, "HEAD") as reply:
            headers, target = reply.headers, self.redirect(reply)
            own = ("", "") if target else (headers["ETag"], headers["Content-Length"])
            size = headers["X-Linked-Size"] or own[1] or ""
            return (
                self.follow(reply.url, target) if target else reply.url,
                as_digest(headers["X-Linked-Etag"] or own[0]),
                int(size) if re.fullmatch(r"[0-9]{1,19}", size) else None,
            )


class DownloadEndpoint(HubEndpoint):
    """A resolved file. Its signed URL lasts about an hour, and is then resolved again."""

    def __init__(self, resolver: ResolveEndpoint, url: str) -> None:
        super().__init__(resolver.job, resolver.name, url, resolver._hub, resolver._token)
        self._resolver = resolver
        self._lock = threading.Lock()
        self._renewed = False

    def is_final(self, reply: Reply) -> bool:
        if final := super().is_final(reply):
            self._renewed = self._renewed and reply.url != self.url
        return final

    def map_error(self, reply: Reply) -> Exception:
        error = super().map_error(reply)
        if reply.status not in (401, 403) or origin_of(reply.url) == self._hub:
            return error
        with self._lock:
            if reply.url == self.url:  # Otherwise another range has renewed it.
                if self._renewed:
                    return error
                self.url = self._resolver.resolve(StallDetector(self.job))[0]
                self._renewed = True
        return TransientError(f"HTTP {reply.status}", final_error=error)


def not_the_hub(name: str) -> SourceError:
    return SourceError(f"the answer about {name} is not the Hub's; check HF_ENDPOINT")
