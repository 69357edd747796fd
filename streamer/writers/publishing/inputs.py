"""What a trainer hands over: a module, a mapping or pairs, of tensors or DTensors."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from streamer.dtypes import from_torch
from streamer.errors import OptionError, quote
from streamer.formats.parsing import MAX_RANK, MAX_TENSORS
from streamer.formats.safetensors.header import refusal
from streamer.runtime.job import Job

from ..options import parse_options, require_text
from ..tensors import checked, host_chunks, storages_of
from .snapshot import Update

Weights = torch.nn.Module | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]


class Inputs:
    """One pass over the tensors. With DTensors, every rank must make that pass to its end."""

    def __init__(self, given: Weights) -> None:
        given = given.state_dict() if isinstance(given, torch.nn.Module) else given
        if isinstance(given, str | bytes | torch.Tensor) or not isinstance(given, Iterable):
            raise OptionError(
                "publish takes a module, a mapping of tensors or (name, tensor) pairs, not a "
                f"{type(given).__name__}"
            )
        # A mapping of another kind may make each tensor when it is asked for, as a generator does.
        self._known = given if isinstance(given, dict) else None
        self.collective = any(map(_is_dtensor, (self._known or {}).values()))
        """Whether a DTensor has been seen. Rank 0 then writes for all."""
        self._pairs = self._gathered(given.items() if isinstance(given, Mapping) else given)

    @property
    def writes(self) -> bool:
        return not self.collective or torch.distributed.get_rank() == 0

    def feed(self, job: Job, update: Update) -> None:
        """Give the update every tensor, unless it turns out that another rank writes."""
        options = parse_options("/", None, None, None, None, job.config)
        # Only a dict shows ties, since a generator may fill one buffer for every tensor.
        ties = _ties(self._known or {})
        own = {name: it for name, it in (self._known or {}).items() if name not in ties}
        ready = {} if self.collective else checked(own)
        # `save`'s way through pinned buffers, which takes small tensors off a GPU together.
        on_gpu = {name: tensor for name, tensor in ready.items() if tensor.is_cuda}
        storages = dict(zip(on_gpu, storages_of(job, on_gpu, options), strict=True))
        if self._known is not None:
            update.expect(own)
        seen: set[str] = set()
        for name, tensor in self._pairs:
            if not self.writes:
                return
            job.raise_if_cancelled()
            if name not in ties:
                tensor = ready[name] if name in ready else checked({name: tensor})[name]
            _require_publishable(name, tensor, seen)
            if name in ties:
                update.tie(name, ties[name])
                continue
            lies_ready = tensor.is_cpu and tensor.is_contiguous()
            limit = tensor.nbytes if lies_ready else options.chunk_bytes
            chunks = storages[name].chunks() if name in storages else host_chunks(tensor, limit)
            shape = tuple(tensor.shape)
            update.add(name, from_torch(tensor.dtype), shape, (data for data, _ in chunks))
        if not seen:
            raise OptionError("there is no tensor to publish; a generator can be used only once")

    def turns_collective(self) -> bool:
        """After a failure: whether a DTensor is still to come, for which other ranks wait."""
        with suppress(Exception):
            return self._known is None and any(self.collective for _ in self._pairs)
        return False

    def drain(self) -> None:
        """Take part in the remaining gathers, so that no rank waits in vain."""
        for _ in self._pairs:
            pass

    def _gathered(self, pairs: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        for pair in pairs:
            if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
                raise OptionError(f"publish needs (name, tensor) pairs, not {quote(pair)}")
            name, tensor = pair
            if _is_dtensor(tensor):
                self.collective = True
                tensor = tensor.detach().full_tensor()
            yield str.__str__(name), tensor


def _is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # It is slow to import.
    return module is not None and isinstance(tensor, module.DTensor)


def _ties(tensors: Mapping[str, Any]) -> dict[str, str]:
    """The first name of each tensor that has several, by its later ones."""
    firsts: dict[object, str] = {}
    ties = {}
    for name, tensor in tensors.items():
        it = tensor.detach().to_local() if _is_dtensor(tensor) else tensor
        plain = type(it) in (torch.Tensor, torch.nn.Parameter) and not it.is_nested
        if plain and it.layout == torch.strided and (address := it.data_ptr()):
            how = it.stride(), it.is_conj(), it.is_neg(), getattr(tensor, "placements", None)
            key = address, it.device, it.dtype, tensor.shape, how
            if (first := firsts.setdefault(key, name)) != name:
                ties[name] = first
    return ties


def _require_publishable(name: str, tensor: torch.Tensor, seen: set[str]) -> None:
    require_text(name)
    if name in seen:
        raise OptionError(f"{quote(name)} is given twice; give each tensor one name")
    seen.add(name)
    if why := refusal(name, from_torch(tensor.dtype), tuple(tensor.shape)):
        raise OptionError(why.replace(", or save as .pt", ", or view it as another type"))
    if tensor.dim() > MAX_RANK or len(seen) > MAX_TENSORS:
        raise OptionError(
            f"cannot publish {quote(name)}: a version holds at most {MAX_TENSORS} tensors, of "
            f"{MAX_RANK} dimensions each"
        )
