"""A module's distinct tensors: the names that lead to each, and the device that it goes to."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from streamer.api.reads import device_opener
from streamer.devices import HOST, Device, DeviceArgument
from streamer.devices.tensors import is_plain, to_torch
from streamer.dtypes import CASTABLE, DType, from_torch
from streamer.errors import OptionError, quote, quote_all

from .dtensor import LocalShard, local_shard, notify_fsdp

DeviceMap = Mapping[str, DeviceArgument]
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@dataclass(eq=False)
class Weight:
    """A parameter or a buffer. Tied ones are a single `Weight` with several names."""

    tensor: torch.Tensor
    shard: LocalShard | None
    """Set if the module holds a DTensor, of which `tensor` is then this rank's piece."""
    owners: dict[str, tuple[nn.Module, str]] = field(default_factory=dict)
    """The submodule and the attribute that hold it, by its path in the module."""
    names: list[str] = field(default_factory=list)
    """Its keys in the state dict: its paths, unless a hook renames them or it is not saved."""
    device: Device = HOST
    """Where the load puts it."""

    @property
    def whole(self) -> torch.Tensor:
        return self.shard.whole if self.shard else self.tensor

    def replace(self, tensor: torch.Tensor) -> None:
        """Put `tensor` everywhere that the old one was, and let go of the old one."""
        parameter = self.shard.wrap(tensor) if self.shard else None
        for module, attribute in self.owners.values():
            is_buffer = attribute in module._buffers and not self.shard
            if parameter is None and not is_buffer:
                parameter = _parameter_like(getattr(module, attribute), tensor)
            setattr(module, attribute, tensor if is_buffer else parameter)
            if self.shard:
                notify_fsdp(module)
        self.tensor = self.shard.local if self.shard else getattr(*next(iter(self.owners.values())))


def state_of(module: nn.Module) -> tuple[list[Weight], dict[str, nn.Module]]:
    """The module's weights and, by their keys, the submodules that take extra state."""
    weights: dict[Hashable, Weight] = {}
    state = module.state_dict(keep_vars=True)  # First, since FSDP restores its DTensors in a hook.
    modules = dict(module.named_modules(remove_duplicate=False))
    for prefix, owner in modules.items():
        hook = getattr(owner, "_hf_hook", None)
        if any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook])):
            raise OptionError(
                f"accelerate offloads {quote(prefix or type(owner).__name__)}, and would put its "
                "old weights back at the next call; load first, and offload after"
            )
        for attribute, tensor in [*owner._parameters.items(), *owner._buffers.items()]:
            if tensor is None:
                continue
            path = f"{prefix}.{attribute}".removeprefix(".")
            shard = local_shard(tensor, path)
            weight = Weight(shard.local if shard else tensor, shard)
            weights.setdefault(identity(tensor), weight).owners[path] = owner, attribute
    extra_state = {}
    for name, value in state.items():
        prefix, _, attribute = name.rpartition(".")
        if attribute == "_extra_state" and prefix in modules:
            extra_state[name] = modules[prefix]
        elif isinstance(value, torch.Tensor) and identity(value) in weights:
            weights[identity(value)].names.append(name)
        else:
            raise OptionError(
                f"the module computes {quote(name)} for its state dict, so there is no tensor to "
                "fill; use module.load_state_dict(streamer.load(source))"
            )
    unsaved = paths_on_meta([weight for weight in weights.values() if not weight.names])
    if left := [*unsaved, *_plain_attributes_on_meta(module)]:
        raise OptionError(
            f"{quote_all(left)} would be left on meta, since checkpoints hold no non-persistent "
            "buffers or plain attributes; create those with device='cpu', build the module under "
            "accelerate.init_empty_weights() in place of torch.device('meta'), or use "
            "streamer.from_pretrained"
        )
    return list(weights.values()), extra_state


def place(
    module: nn.Module, weights: Sequence[Weight], device_map: DeviceMap, default: Device, move: bool
) -> None:
    """Set each weight's device. Call this on the caller's thread, as for `parse_options`.

    What the map leaves out goes to `default` if it is on `meta` or `move` is set, or else stays.
    """
    known = {name for name, _ in module.named_modules(remove_duplicate=False)}
    known.update(path for weight in weights for path in weight.owners)
    if unknown := [prefix for prefix in device_map if prefix not in known]:
        raise OptionError(
            f"device_map names {quote_all(unknown)}, which the module does not have; "
            "use the names in module.named_modules()"
        )
    open_device = device_opener(default)
    mapped = {prefix: open_device(device) for prefix, device in device_map.items()}
    for weight in weights:
        asked = {device for path in weight.owners if (device := _longest_match(mapped, path))}
        if len(asked) > 1:
            raise OptionError(
                f"device_map parts the tied weights {quote_all(list(weight.owners))} between "
                f"{quote_all(sorted(device.name for device in asked))}; give them one device"
            )
        if asked:
            weight.device = asked.pop()
        elif weight.shard and weight.tensor.is_meta:
            weight.device = open_device(weight.shard.whole.device_mesh.device_type)
        elif weight.tensor.is_meta or (move and not weight.shard):
            weight.device = default
        else:
            weight.device = open_device(weight.tensor.device)


def paths_on_meta(weights: Sequence[Weight]) -> list[str]:
    return [next(iter(weight.owners)) for weight in weights if weight.tensor.is_meta]


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors, even where each has a `Parameter` object of its own."""
    if nn.parameter.is_lazy(tensor) or not is_plain(tensor) or not tensor.numel():
        return id(tensor)
    storage = tensor.untyped_storage()
    # Storages on `meta` all have the address 0.
    place = storage.data_ptr() or ("unallocated", storage._cdata)
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
    return (tensor.device, place, *layout)


def _longest_match(mapped: Mapping[str, Device], path: str) -> Device | None:
    while path and path not in mapped:
        path = path.rpartition(".")[0]
    return mapped.get(path)


def _plain_attributes_on_meta(module: nn.Module) -> Iterator[str]:
    for prefix, owner in module.named_modules():
        for attribute, value in vars(owner).items():
            # Weight norm, spectral norm and pruning compute theirs before each call.
            derived = f"{attribute}_v" in owner._parameters or hasattr(owner, f"{attribute}_orig")
            if isinstance(value, torch.Tensor) and value.is_meta and not derived:
                yield f"{prefix}.{attribute}".removeprefix(".")


def _parameter_like(old: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, nn.Parameter):
        return tensor
    if type(tensor) is not torch.Tensor:
        return nn.Parameter(tensor, requires_grad=False)
    kind = type(old) if issubclass(type(old), nn.Parameter) and is_plain(old) else nn.Parameter
    trainable = old.requires_grad and (tensor.is_floating_point() or tensor.is_complex())
    parameter = torch.Tensor._make_subclass(kind, tensor, trainable)
    if is_plain(old):
        vars(parameter).update(vars(old))  # Frameworks keep their own attributes there.
    return parameter


def converts(stored: DType, held: torch.dtype) -> bool:
    """Whether a load may cast. Narrow floats and quantised integers would lose their scales."""
    if to_torch(stored) in _INTEGERS and held in _INTEGERS:
        return torch.promote_types(to_torch(stored), held) == held
    return stored is from_torch(held) or (stored in CASTABLE and from_torch(held) in CASTABLE)
