"""Requests to the Hugging Face Hub, and to the CDN that it sends large files to."""

import json
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import errors
from huggingface_hub.utils import hf_raise_for_status, httpx, parse_ratelimit_headers

from streamer.errors import DeniedError, NotFoundError, SourceError, quote
from streamer.runtime.job import Job
from streamer.sources.http.endpoint import Endpoint, map_status
from streamer.sources.http.retry import retry_after
from streamer.sources.http.stalls import StallDetector, TransientError, interruptibly
from streamer.sources.http.transport import Reply
from streamer.units import MiB
from streamer.urls import origin_of

from . import settings
from .cache import COMMIT, as_digest

_LONGEST_PAGE = 64 * MiB
_NEXT_PAGE = re.compile(r'<([^>]+)>;\s*rel="?next"?')
_FILE_AS_REPOSITORY = re.compile(r"hf://([\w.-]+)/([\w.-]+\.(safetensors|bin|pth?|json))")


class UnknownRepositoryError(NotFoundError):
    """The Hub answers alike for a repository that is missing and for one that is private."""


@dataclass(repr=False)
class Hub:
    """The server that `HF_ENDPOINT` names. Only it may see the token."""

    job: Job
    url: str

    @cached_property
    def token(self) -> str | None:
        return interruptibly(self.job, settings.token)

    def hosts(self, url: str) -> bool:
        return origin_of(url) == origin_of(self.url)


@dataclass(repr=False, kw_only=True)
class HubEndpoint(Endpoint):
    immutable = True
    hub: Hub

    def address(self) -> tuple[str, Mapping[str, str]]:
        url = self.url
        if self.hub.token and self.hub.hosts(url):
            return url, {"Authorization": f"Bearer {self.hub.token}"}
        return super().address()

    def map_error(self, reply: Reply) -> Exception:
        error, said = _parse_error(reply), ""
        if error and (text := error.server_message):
            said = quote(text.replace(self.hub.token, "***") if self.hub.token else text, 300)
        status = f"HTTP {reply.status} {said}".rstrip()
        gated = isinstance(error, errors.GatedRepoError)
        if isinstance(error, errors.RepositoryNotFoundError) and not gated:
            return UnknownRepositoryError(
                f"{self.name} cannot be found: the repository does not exist, or is private "
                f"({status}); check its name and HF_TOKEN{_short_name_hint(self.name)}"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return NotFoundError(
                f"{self.name} cannot be found: the revision does not exist ({status}); check it"
            )
        if isinstance(error, errors.EntryNotFoundError):
            return NotFoundError(
                f"{self.name} cannot be found: the repository has no such file; check the path"
            )
        if reply.status == 402:
            return SourceError(
                f"the Hub wants payment for {self.name} ({status}); check the plan and the limits "
                "of the account"
            )
        if reply.status == 429:
            limit = parse_ratelimit_headers(dict(reply.headers))
            wait = reply.headers["Retry-After"]
            if limit and not limit.remaining:
                wait = str(limit.reset_in_seconds)
            return TransientError(status, retry_after(wait), throttled=True)
        if isinstance(error, errors.DisabledRepoError):
            return DeniedError(f"{self.name} is disabled on the Hub ({status}); ask its owner")
        if reply.status in (401, 403) and (gated or self.hub.hosts(reply.url)):
            cause = "is gated" if gated else "is private, or does not exist"
            return DeniedError(f"{self.name} {cause} ({status}); {self._way_in(reply)}")
        return map_status(self.name, reply, said)

    def _way_in(self, reply: Reply) -> str:
        if not self.hub.hosts(reply.url):
            server = origin_of(reply.url).authority
            return f"the mirror redirects to {server}, which gets no token; set HF_ENDPOINT to it"
        return "check that your token may read it" if self.hub.token else "set HF_TOKEN"

    def latest_commit(self, detector: StallDetector) -> str:
        page, _ = self._page(detector)
        commit = str(page.get("sha")) if isinstance(page, dict) else ""
        if not COMMIT.fullmatch(commit):
            raise self._not_the_hub()
        return commit

    def listing(self, detector: StallDetector) -> dict[str, str | None]:
        """The names in a folder, subfolders ending in `/`, each with its digest if it has one."""
        digests, seen = {}, set()
        url: str | None = self.url
        while url and url not in seen:
            seen.add(url)
            page, url = replace(self, url=url)._page(detector)
            try:
                for entry in page:
                    name = entry["path"].rpartition("/")[2] + "/" * (entry["type"] == "directory")
                    digests[name] = as_digest((entry.get("lfs") or entry).get("oid"))
            except (TypeError, KeyError, AttributeError):
                raise self._not_the_hub() from None
        return digests

    def _page(self, detector: StallDetector) -> tuple[Any, str | None]:
        """A reply of the API, and the URL of the next page."""
        with self.request({}, detector) as reply:
            following = _NEXT_PAGE.search(reply.headers.get("Link", ""))
            try:
                page = json.loads(reply.body(_LONGEST_PAGE))
            except (ValueError, RecursionError):
                raise self._not_the_hub() from None
            return page, following and self.follow(reply.url, following[1])

    def _not_the_hub(self) -> SourceError:
        return SourceError(f"the answer about {self.name} is not the Hub's; check HF_ENDPOINT")


class ResolveEndpoint(HubEndpoint):
    """The Hub's `/resolve/` URL. A `Range` is never sent, or the Hub would sign only that."""

    method = "HEAD"

    def is_final(self, reply: Reply) -> bool:
        if (target := self.redirect(reply)) is None:
            return reply.status == 200
        url = self.follow(reply.url, target)
        # A mirror may pass the request on to another Hub, which then gives the digest.
        to_a_hub = "/resolve/" in urlsplit(url).path and not urlsplit(url).query
        return "X-Linked-Etag" in reply.headers or not (to_a_hub or self.hub.hosts(url))

    def resolve(self, detector: StallDetector) -> tuple[str, str | None, int | None]:
        """The URL of the bytes and, if the Hub gives them, their digest and size."""
        with self.request({}, detector) as reply:
            headers = reply.headers
        etag, size = headers["X-Linked-Etag"], headers["X-Linked-Size"]
        if target := self.redirect(reply):
            url = self.follow(reply.url, target)
        else:
            url, size = reply.url, size or headers["Content-Length"]
            if self.hub.hosts(url) or "X-Repo-Commit" in headers:  # Only a Hub's ETag is a digest.
                etag = etag or headers["ETag"]
        return url, as_digest(etag), int(size) if re.fullmatch(r"[0-9]{1,19}", size or "") else None


class DownloadEndpoint(HubEndpoint):
    """A resolved file. Its signed URL lasts about an hour, and is then resolved again."""

    def __init__(self, resolver: ResolveEndpoint, url: str) -> None:
        super().__init__(resolver.job, resolver.name, url, hub=resolver.hub)
        self._resolver = resolver
        self._lock = threading.Lock()
        self._renewed = False

    def is_final(self, reply: Reply) -> bool:
        if final := super().is_final(reply):
            self._renewed = self._renewed and reply.url != self.url
        return final

    def map_error(self, reply: Reply) -> Exception:
        error = super().map_error(reply)
        if reply.status not in (401, 403) or self.hub.hosts(reply.url):
            return error
        with self._lock:
            if reply.url == self.url:  # Otherwise another range has renewed it.
                if self._renewed:
                    return error
                self.url = self._resolver.resolve(StallDetector(self.job))[0]
                self._renewed = True
        return TransientError(f"HTTP {reply.status}", final_error=error)


def _parse_error(reply: Reply) -> errors.HfHubHTTPError | None:
    """huggingface_hub's reading of a refusal, without the URL and body, which may be signed."""
    headers = [
        (name.encode("latin-1"), value.encode("latin-1"))
        for name, value in reply.headers.items()
        if name.lower().startswith("x-error-")
    ]
    response = httpx.Response(reply.status, headers=headers, request=httpx.Request("GET", "/"))
    try:
        hf_raise_for_status(response)
    except errors.HfHubHTTPError as error:
        return error
    return None


def _short_name_hint(name: str) -> str:
    match = _FILE_AS_REPOSITORY.fullmatch(name)
    return f", or write hf://{match[1]}@main/{match[2]} for a file of {match[1]}" if match else ""
