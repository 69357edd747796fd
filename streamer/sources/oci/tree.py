"""The files that layers add up to, and which folder among them is the model's."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from streamer.errors import FormatError, quote
from streamer.sources import layouts

from .manifest import Layer, past_limit
from .tar import MAX_PATH_BYTES, Kind, Limits, Member, damaged

MAX_LINKS = 40  # As in Linux.

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
# The operating system and Python have `.bin` and `.pth` files that are no weights.
_SYSTEM = re.compile(
    r"(bin|boot|dev|etc|lib\w*|proc|sbin|sys|var/(lib|log|cache/(apt|debconf))|opt/conda"
    r"|usr/(local/)?(bin|cuda[^/]*|include|lib\w*|sbin|share))/|.*/(site|dist)-packages/",
    re.DOTALL,
)
# The weights of a pipeline or a channel lie in subfolders of the folder that has one of these.
_TOP_FILES = ("model_index.json", "modules.json", "streamer-channel.json")


class Entry(NamedTuple):
    layer: Layer
    member: Member


Folder: TypeAlias = "dict[str, Entry | Folder]"


def is_system_file(path: str) -> bool:
    """Whether a file of an image is most likely no part of its model."""
    return bool(_SYSTEM.match(path.lstrip("./"))) and not path.endswith(".safetensors")


def parts_of(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


class Tree:
    def __init__(
        self,
        name: str,
        layers: Sequence[tuple[Layer, Sequence[Member]]],
        is_image: bool,
        limits: Limits,
    ) -> None:
        self._name, self._is_image, self._limits = name, is_image, limits
        self._root: Folder = {}
        for layer, members in layers:
            self._apply(layer, members)
        self._home = self._model_folder() if is_image else self._only_folder()
        self._limits = Limits(name)  # For the links that are followed, which take only time.

    def find(self, path: str) -> "Entry | Folder | None":
        """A path starts at the model's folder, or else with one of the folders at the root."""
        return self._follow(self._from_root(path))

    def children(self, path: str) -> list[str]:
        parts = self._from_root(path)
        if not isinstance(folder := self._follow(parts), dict):
            return []

        def is_folder(name: str, node: "Entry | Folder") -> bool:
            is_link = isinstance(node, Entry) and node.member.kind is Kind.SYMLINK
            return isinstance(self._follow([*parts, name]) if is_link else node, dict)

        return sorted(name + "/" * is_folder(name, node) for name, node in folder.items())

    def _from_root(self, path: str) -> list[str]:
        parts = parts_of(path)
        is_at_home = not parts or self._follow([*self._home, parts[0]]) is not None
        if not is_at_home and isinstance(self._follow(parts[:1]), dict):
            return parts
        return [*self._home, *parts]

    def _follow(self, parts: Sequence[str], last_link: bool = True) -> "Entry | Folder | None":
        """Links lead no further up than the root, as in a container."""
        way, ahead, links = [self._root], list(reversed(parts)), 0
        while ahead:
            if (part := ahead.pop()) == "..":
                del way[max(1, len(way) - 1) :]
            elif isinstance(node := way[-1].get(part), dict):
                way.append(node)
            elif node is None or node.member.kind is not Kind.SYMLINK or not (ahead or last_link):
                return None if ahead else node
            elif (links := links + 1) > MAX_LINKS:
                return None
            else:
                self._limits.count(0, len(node.member.target))
                ahead += reversed(parts_of(node.member.target))
                if node.member.target.startswith("/"):
                    del way[1:]
        return way[-1]

    def _apply(self, layer: Layer, members: Sequence[Member]) -> None:
        added = []
        # A whiteout hides only what lower layers have, wherever it stands in its own.
        for member in members:
            if len(member.path) > MAX_PATH_BYTES:
                raise past_limit(self._name, "the length of a path", MAX_PATH_BYTES)
            if ".." in (parts := parts_of(member.path)):
                raise damaged(self._name, f"the path {quote(member.path)} leads out of its layer")
            if parts and self._is_image and parts[-1].startswith(_WHITEOUT):
                if parts[-1] == _OPAQUE:
                    self._make_folder(parts[:-1]).clear()
                else:
                    self._make_folder(parts[:-1]).pop(parts[-1].removeprefix(_WHITEOUT), None)
            elif parts:
                added.append(member)
            elif member.kind is not Kind.FOLDER:
                raise damaged(self._name, "one of its files has no name")
        for member in added:
            self._add(Entry(layer, member))

    def _add(self, entry: Entry) -> None:
        member = entry.member
        *parents, name = parts_of(member.path)
        if member.kind is Kind.HARD_LINK:  # It keeps these bytes, whatever later layers do.
            target = self._follow(parts_of(member.target), last_link=False)
            if not isinstance(target, Entry):
                raise damaged(self._name, f"the hard link {quote(member.path)} leads to no file")
            entry = target
        folder = self._make_folder(parents)
        old = folder.get(name)
        if member.kind is Kind.FOLDER and isinstance(old, dict):
            return
        # Only an image's layers have an order that means something.
        is_other_layer = isinstance(old, Entry) and old.layer.digest != entry.layer.digest
        if not self._is_image and is_other_layer and not entry.layer.is_archive:
            raise FormatError(
                f"{self._name} has two layers with the file {quote(member.path)}; push it again "
                "with one of them"
            )
        if member.kind is Kind.OTHER:
            folder.pop(name, None)
        else:
            folder[name] = {} if member.kind is Kind.FOLDER else entry

    def _make_folder(self, parts: Sequence[str]) -> Folder:
        folder = self._root
        for part in parts:
            if not isinstance(inner := folder.get(part), dict):
                self._limits.count(1, 0)
                inner = folder[part] = {}
            folder = inner
        return folder

    def _only_folder(self) -> list[str]:
        """The deepest folder that has every file, as after `oras push REFERENCE FOLDER`."""
        parts, folder = [], self._root
        while len(folder) == 1 and isinstance(inner := next(iter(folder.values())), dict):
            parts.append(next(iter(folder)))
            folder = inner
        return parts

    def _model_folder(self) -> list[str]:
        """The deepest folder that has all of an image's weights."""
        common: str | None = None
        for folder, name in self._files():
            is_telling = name in _TOP_FILES or name.endswith(".distcp") or layouts.is_weights(name)
            if is_telling and not is_system_file(folder + name):
                common = folder if common is None else posixpath.commonpath([common, folder])
        return parts_of(common or "")

    def _files(self) -> Iterator[tuple[str, str]]:
        """The folder, which ends in `/`, and the name of each."""
        way = [("", iter(self._root.items()))]
        while way:
            path, rest = way[-1]
            for name, node in rest:
                if isinstance(node, dict):
                    way.append((f"{path}{name}/", iter(node.items())))
                    break
                yield path, name
            else:
                way.pop()
