"""What transformers does by itself that is switched off while we build a model.

These are settings of the whole process, so the caller holds the lock on building.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

BUILT_IN = (None, "eager", "sdpa", "flex_attention", "batched_mm", "grouped_mm")
"""For any other attention or experts, transformers may fetch a kernel from the Hub."""

_ASKING = ("use_kernels", "kernel_config", "allow_all_kernels")


def asks_for_kernels(arguments: Mapping[str, Any]) -> bool:
    """Whether the caller's own arguments, as opposed to a config, choose code from the Hub."""
    chosen = [arguments.get(f"{part}_implementation") for part in ("attn", "experts")]
    named = [it for each in chosen for it in (each.values() if isinstance(each, dict) else [each])]
    # Some quantisers are nothing but a Hub kernel, so choosing one asks for it.
    quantises = arguments.get("quantization_config") and arguments.get("use_kernels") is not False
    return any([*map(arguments.get, _ASKING), quantises, *(it not in BUILT_IN for it in named)])


@contextmanager
def hub_kernels(allowed: bool) -> Iterator[None]:
    """Some models and quantisers fetch a kernel as they are built, whatever `use_kernels` says."""
    from transformers.integrations import hub_kernels

    fetch, builder = getattr(hub_kernels, "get_kernel_hub", None), threading.current_thread()
    if allowed or fetch is None:
        yield
        return

    def refuse(name: str, *arguments: object, **keywords: object) -> object:
        if threading.current_thread() is not builder:
            return fetch(name, *arguments, **keywords)
        # Of this kind, so that a model that can do without the kernel does.
        raise FileNotFoundError(
            f"it wants the kernel {name} from the Hub; to fetch and run that, pass use_kernels=True"
        )

    with patch.object(hub_kernels, "get_kernel_hub", refuse):
        yield


@contextmanager
def no_warm_up() -> Iterator[None]:
    """Under a `device_map` it reserves room for the weights, which would be a second copy's."""
    from transformers import modeling_utils

    with patch.object(modeling_utils, "caching_allocator_warmup", lambda *_, **__: None):
        yield


@contextmanager
def no_progress_bar() -> Iterator[None]:
    """transformers' bar would time only the handing over of tensors that have arrived."""
    from transformers.utils import logging

    controls: Any = logging
    enabled = controls.is_progress_bar_enabled()
    controls.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            controls.enable_progress_bar()


@contextmanager
def silenced() -> Iterator[None]:
    """For trial builds, whose reports would repeat the real one's."""
    from transformers.utils import logging

    controls: Any = logging
    verbosity = controls.get_verbosity()
    controls.set_verbosity_error()
    try:
        with no_progress_bar():
            yield
    finally:
        controls.set_verbosity(verbosity)
