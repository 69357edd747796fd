"""Hooks that are put in only once our load format is chosen, so that no other format meets them."""

from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

FORMAT = "streamer"


@cache
def hook(target: str, function: Callable[..., Any]) -> None:
    """Put `function` around a part of SGLang, after its plugins have loaded."""
    HookRegistry.register(f"sglang.srt.{target}", function, HookType.AROUND)
    HookRegistry.apply_hooks()
