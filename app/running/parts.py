"""Which weights of a source to fetch ahead of a command, and the folder that goes with them."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import filter as matching

from streamer.errors import DeniedError, FormatError, NotFoundError
from streamer.formats.index import Index
from streamer.resolve.folder_files import is_plain_path
from streamer.resolve.resolver import resolve
from streamer.runtime.job import Job
from streamer.sources import layouts, locate
from streamer.sources.base import Location, Source
from streamer.spec import LoadSpec
from streamer.units import MiB
from streamer.urls import join

_PIPELINE = "model_index.json"
_MISTRAL = ("params.json", "consolidated.safetensors")


@dataclass(frozen=True)
class Part:
    """What one load holds: a model, or a component of a pipeline."""

    sources: list[str]
    spec: LoadSpec
    index: Index
    subfolder: str = ""
    """It ends in `/`."""


async def find_parts(job: Job, source: str, spec: LoadSpec, consolidated: bool) -> list[Part]:
    """`consolidated` prefers Mistral's own layout, where the folder has it."""
    folder = await job.run(locate, job, source)
    source = folder.name if folder.name.startswith("hf://") else source
    names = await job.run(_names_in, folder, [_PIPELINE, *(_MISTRAL if consolidated else ())])
    if _PIPELINE in names:
        components = await job.run(_components, folder)
        found = await asyncio.gather(*(_component(job, source, it, spec) for it in components))
        return [part for part in found if part]
    sources = [source]
    if consolidated and _MISTRAL[0] in names and not spec.variant:
        sources = [
            join(source, it) for it in matching(names, "consolidated*.safetensors")
        ] or sources
    return [Part(sources, spec, await resolve(job, sources, spec))]


def _names_in(folder: Location, guesses: Sequence[str]) -> list[str]:
    """Empty for a file, or for what `resolve` will refuse in better words."""
    if folder.name.endswith((*layouts.WEIGHT_SUFFIXES, ".json")):
        return []
    with suppress(NotFoundError, DeniedError):
        if (names := folder.children()) is not None:
            return sorted(names)
    return [name for name in guesses if _open(folder, name)]


def _open(folder: Location, name: str) -> Source | None:
    with suppress(NotFoundError, DeniedError):
        file = folder.child(name).open()
        return None if file.head.lstrip().startswith(b"<") else file  # A server's page for any URL.
    return None


def _components(folder: Location) -> list[str]:
    file = folder.child(_PIPELINE).open()
    with suppress(ValueError, AttributeError, RecursionError):  # That is for diffusers to report.
        parts = json.loads(file.read(0, min(file.size, MiB))).items()
        return [key for key, it in parts if isinstance(it, list) and any(it) and is_plain_path(key)]
    return []


async def _component(job: Job, source: str, name: str, spec: LoadSpec) -> Part | None:
    """`None` for one without weights, such as a scheduler."""
    for variant in dict.fromkeys([spec.variant, None]):
        with suppress(NotFoundError, DeniedError, FormatError):
            async with (child := job.child(job.config)).running():
                sources, spec = [join(source, f"{name}/")], replace(spec, variant=variant)
                return Part(sources, spec, await resolve(child, sources, spec), f"{name}/")
    return None
