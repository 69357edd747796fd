"""Which device each of a module's tensors goes to."""

from collections.abc import Mapping, Sequence

import torch

from streamer.devices import Device, DeviceArgument, open_device
from streamer.errors import OptionError, quote, quote_all

from .holders import Holder

DeviceMap = Mapping[str, DeviceArgument]


def place(
    module: torch.nn.Module,
    holders: Sequence[Holder],
    device_map: DeviceMap | None,
    default: Device,
    *,
    move: bool,
) -> dict[Holder, Device]:
    """Call this on the caller's thread, as for `parse_options`.

    What the map leaves out goes to `default` if it is on `meta` or `move` is set, or else stays.
    """
    if not isinstance(device_map, Mapping | None):
        raise OptionError(
            f"device_map must map module names to devices, not be {quote(device_map)}; "
            "accelerate.infer_auto_device_map(module) makes one"
        )
    known = {name for name, _ in module.named_modules(remove_duplicate=False)}
    known.update(path for holder in holders for path in holder.paths)
    if unknown := [prefix for prefix in device_map or () if prefix not in known]:
        raise OptionError(
            f"device_map names {quote_all(unknown)}, which the module does not have; "
            "use the names in module.named_modules()"
        )
    opened = {default.name: default}

    def opening(argument: DeviceArgument) -> Device:
        # One object for each card, since each has a stream.
        device = opened.get(str(argument)) or open_device(argument)
        return opened.setdefault(device.name, device)

    mapped = {prefix: opening(device) for prefix, device in (device_map or {}).items()}
    devices = {}
    for holder in holders:
        nearest = (next((p for p in _prefixes(path) if p in mapped), None) for path in holder.paths)
        asked = {mapped[prefix] for prefix in nearest if prefix is not None}
        if len(asked) > 1:
            raise OptionError(
                f"device_map parts the tied weights {quote_all(holder.paths)} between "
                f"{quote_all(sorted(device.name for device in asked))}; give them one device"
            )
        if asked:
            devices[holder] = asked.pop()
        elif holder.distributed:
            # Its mesh decides, unless it has been offloaded already.
            mesh = holder.distributed.whole.device_mesh
            devices[holder] = opening(
                mesh.device_type if holder.tensor.is_meta else holder.tensor.device
            )
        elif move or holder.tensor.is_meta:
            devices[holder] = default
        else:
            devices[holder] = opening(holder.tensor.device)
    return devices


def _prefixes(path: str) -> list[str]:
    """Longest first, down to the empty one."""
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), -1, -1)]
