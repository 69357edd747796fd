"""Web URLs, some of which are pasted from the Hub's site. Only those import huggingface_hub."""

from urllib.parse import urlsplit

from streamer.errors import DeniedError, NotFoundError, quote
from streamer.runtime.job import Job
from streamer.sources.base import Location, Source, is_web_page
from streamer.sources.http.source import HttpLocation
from streamer.urls import redact

from . import settings

_PUBLIC_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_VIEWERS = {"blob", "raw", "tree"}


def web_location(job: Job, url: str) -> Location:
    """A page of the Hub is read as its `hf://` form, and anything else as plain HTTP."""
    plain = HttpLocation(job, url)
    if (page := _page_of(url)) is None:
        return plain
    if (source := hub_source(url)) is None:
        return _HintedLocation(plain, page)
    from .source import hub_location

    return hub_location(job, source)


def hub_source(url: str) -> str | None:
    """The `hf://` form of a URL of the Hub that shows a page, where `/resolve/` gives the bytes."""
    if (page := _page_of(url)) is None:
        return None
    parts = page.split("/")
    route = next((part for part in parts[1:] if part in {*_VIEWERS, "resolve"}), None)
    if "resolve" in (route, *parts[2:3]):
        return None
    # A mirror may also serve plain files and folders, at paths that look like `org/repo`.
    if route is None and urlsplit(url).hostname not in _PUBLIC_HOSTS:
        return None
    from .names import source_of_page

    return source_of_page(page)


def _page_of(url: str) -> str | None:
    """The path of a URL on the public Hub, or under `HF_ENDPOINT`."""
    address, hub = redact(url), f"{redact(settings.endpoint())}/"
    if address.lower().startswith(hub.lower()):
        return address[len(hub) :]
    parts = urlsplit(address)
    return parts.path.lstrip("/") if parts.netloc.lower() in _PUBLIC_HOSTS else None


class _HintedLocation(Location):
    """A plain URL of the Hub, which is read with no token. Its refusals give the `hf://` form."""

    def __init__(self, plain: Location, page: str) -> None:
        self._plain, self._page = plain, page
        self.name = plain.name.rstrip("/")  # So that a folder is opened too, and gives the hint.

    def open(self) -> Source:
        try:
            source = None if self._plain.name.endswith("/") else self._plain.open()
            if source is None or is_web_page(source.head):
                raise NotFoundError(f"{self.name} is a folder or a web page; name a file")
            return source
        except (DeniedError, NotFoundError) as error:
            from .names import source_of_page

            if (form := source_of_page(self._page)) is None:
                raise
            raise type(error)(
                f"{str(error).rpartition('; ')[0]}; write {quote(form, 300)}, which lists folders "
                "and sends HF_TOKEN"
            ) from None

    def children(self) -> list[str] | None:
        return self._plain.children()

    def child(self, path: str) -> Location:
        return _HintedLocation(self._plain.child(path), self._page)

    def parent(self) -> Location:
        return _HintedLocation(self._plain.parent(), self._page)
