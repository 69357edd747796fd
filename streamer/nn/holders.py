"""What a module holds: each distinct tensor, with every name and attribute that leads to it."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from streamer.devices.tensors import is_plain
from streamer.errors import OptionError, quote

from .dtensor import Distributed, tell_fsdp

_EXTRA_STATE = "_extra_state"


@dataclass(eq=False)
class Holder:
    """A parameter or buffer. Tied weights are one holder with several names."""

    tensor: torch.Tensor
    paths: list[str] = field(default_factory=list)
    """Where it sits in the module."""
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    """Its keys in the state dict: its paths, unless a hook renames them or it is not saved."""
    distributed: Distributed | None = None
    """If the module holds a DTensor, of which `tensor` is then this rank's piece."""

    @property
    def whole(self) -> torch.Tensor:
        return self.distributed.whole if self.distributed else self.tensor

    def replace(self, tensor: torch.Tensor) -> None:
        """Put `tensor` everywhere that the old one was, and let go of the old one."""
        if self.distributed:
            whole = self.distributed.wrap(tensor)
            for module, attribute in self.owners:
                setattr(module, attribute, whole)
                tell_fsdp(module)
            self.tensor = self.distributed.local
            return
        parameter = None
        for module, attribute in self.owners:
            old = getattr(module, attribute)
            if attribute in module._buffers:
                setattr(module, attribute, tensor)
                continue
            if parameter is None:
                parameter = _parameter_like(old, tensor)
            setattr(module, attribute, parameter)
        self.tensor = getattr(*self.owners[0])


@dataclass(frozen=True)
class Contents:
    holders: list[Holder]
    extra_state: dict[str, nn.Module]
    """The modules that take a key through `set_extra_state`."""


def contents_of(module: nn.Module) -> Contents:
    holders: dict[Hashable, Holder] = {}
    state = module.state_dict(keep_vars=True)  # First: FSDP puts its DTensors back in a hook.
    modules = dict(module.named_modules(remove_duplicate=False))
    for prefix, owner in modules.items():
        if _is_offloaded(owner):
            raise OptionError(
                f"accelerate offloads {quote(prefix or type(owner).__name__)}, and would put its "
                "old weights back at the next call; load first, and offload after"
            )
        for attribute, tensor in [*owner._parameters.items(), *owner._buffers.items()]:
            if tensor is None:
                continue
            path = _join(prefix, attribute)
            if nn.parameter.is_lazy(tensor):
                raise OptionError(f"{quote(path)} is lazy and has no shape; call the module once")
            split = Distributed.of(tensor, path)
            holder = Holder(split.local if split else tensor, distributed=split)
            holder = holders.setdefault(identity(tensor), holder)
            holder.paths.append(path)
            holder.owners.append((owner, attribute))
    extra_state = {}
    for name, value in state.items():
        prefix, _, attribute = name.rpartition(".")
        if attribute == _EXTRA_STATE and prefix in modules:
            extra_state[name] = modules[prefix]
        elif isinstance(value, torch.Tensor) and identity(value) in holders:
            holders[identity(value)].names.append(name)
        else:
            raise OptionError(
                f"the module computes {quote(name)} for its state dict, so there is no tensor to "
                "fill; use module.load_state_dict(streamer.load(source))"
            )
    return Contents(list(holders.values()), extra_state)


def loose_meta_tensors(module: nn.Module) -> Iterator[str]:
    """Tensors on `meta` that are plain attributes, which no load can reach."""
    for prefix, owner in module.named_modules():
        for attribute, value in vars(owner).items():
            # Weight norm, spectral norm and pruning compute theirs before each call.
            derived = f"{attribute}_v" in owner._parameters or hasattr(owner, f"{attribute}_orig")
            if isinstance(value, torch.Tensor) and value.is_meta and not derived:
                yield _join(prefix, attribute)


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors, even where each has a `Parameter` object of its own."""
    if not is_plain(tensor) or not tensor.numel():
        return id(tensor)
    storage = tensor.untyped_storage()
    # Storages on `meta` all have the address 0.
    place = storage.data_ptr() or ("unallocated", storage._cdata)
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
    return (tensor.device, place, *layout)


def _is_offloaded(module: nn.Module) -> bool:
    hook = getattr(module, "_hf_hook", None)
    return any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook]))


def _parameter_like(old: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, nn.Parameter):
        return tensor
    if type(tensor) is not torch.Tensor:
        return nn.Parameter(tensor, requires_grad=False)
    kind = type(old) if issubclass(type(old), nn.Parameter) and is_plain(old) else nn.Parameter
    trainable = old.requires_grad and (tensor.is_floating_point() or tensor.is_complex())
    parameter = torch.Tensor._make_subclass(kind, tensor, trainable)
    if is_plain(old):
        vars(parameter).update(vars(old))  # Frameworks keep their marks there.
    return parameter


def _join(prefix: str, attribute: str) -> str:
    return f"{prefix}.{attribute}" if prefix else attribute
