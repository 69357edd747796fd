"""Taking a stand-in's weights from the daemon that holds them."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from streamer.errors import (
    StreamerError,
)
from streamer.formats.index import Index, named
from streamer.protocol.client import DaemonClient
from streamer.protocol.http_client import socket_in
from streamer.spec import LoadSpec

from .discover import discover
from .folder_files import FolderFiles
from .held import index_held
from .markers import Holder
from .stand_ins import StandIn, StandInLocation

log = logging.getLogger(__name__)


async def take_from_holders(
    places: Sequence[StandInLocation], spec: LoadSpec, via: DaemonClient | None, headers_only: bool
) -> tuple[list[Index], list[StandInLocation]]:
    """The weights that holders have, and the places that are left to be read as any source is."""
    indexes, rest = [], list[StandInLocation]()
    for stand_in in dict.fromkeys(place.stand_in for place in places):
        files, holder, paths = stand_in.files, stand_in.holder, list[str]()
        for path in (place.path for place in places if place.stand_in is stand_in):
            paths += [path] if path or spec.variant or not files.chosen else files.chosen
        # Only the origin has checksums. `streamer run` takes any client for its engine.
        if holder and not (files.origins and (spec.verify or (headers_only and not holder.url))):
            for model, own in holder.models.items():
                held = await stand_in.job.run(_held_among, stand_in, own, paths, spec.variant)
                if held and (index := await _attach(stand_in, holder, model, via)):
                    taken = {file for each in held.values() for file in each}
                    index = _part_of(index, files, taken, own or list(files.held))
                    if spec.verify and not (await holder.client(via).status(model)).verified:
                        index = replace(index, unchecked=index.entries)
                    indexes.append(index)
                    paths = [path for path in paths if path not in held]
        rest += [StandInLocation(stand_in, path) for path in paths]
    return indexes, rest


def _held_among(
    stand_in: StandIn, own: Sequence[str], paths: list[str], variant: str | None
) -> dict[str, list[str]]:
    """For each path whose weights are among a held model's `own` files, the files that they are."""
    if not (own := own or list(stand_in.files.held)):  # A name may have no files but its weights.
        return {"": []} if "" in paths and not variant else {}
    held = {}
    for path in paths:
        found = discover(stand_in.job, stand_in.own(path), variant, log.debug).files
        files = [stand_in.path_of(file.location.name) for file in found]
        if set(files) <= set(own):
            # An index stands for its shards too.
            files = list(own) if any(file.endswith(".json") for file in files) else files
            if all(stand_in.is_intact(file, stand_in.own(file).open()) for file in files):
                held[path] = files
    return held


async def _attach(
    stand_in: StandIn, holder: Holder, model: str, via: DaemonClient | None
) -> Index | None:
    """`None` if the holder has gone or has let the model go, and there is an origin to read."""
    if model in stand_in.attached:
        return stand_in.attached[model]
    try:
        if holder.url and (path := socket_in(holder.url)):
            stand_in.job.guard.check_path(path)
        elif holder.url:
            stand_in.job.guard.check_url(holder.url, holder.url)
        if holder.socket:
            stand_in.job.guard.check_path(holder.socket)
        return await index_held(stand_in.job, holder.client(via), model, model)
    except StreamerError as error:
        if not stand_in.files.origins:
            raise
        log.info("%s is read from its origin, since %s", stand_in.root.name, error)
        return None


def _part_of(index: Index, files: FolderFiles, taken: set[str], own: Sequence[str]) -> Index:
    index = replace(index, metadata=files.metadata, version=files.version)
    if taken.issuperset(own):
        return index
    names = {name for path in taken for name in files.held.get(path, ())}
    return replace(index, entries=named(index.entries, names.__contains__))
