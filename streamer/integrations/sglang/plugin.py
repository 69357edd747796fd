"""Making `streamer` a load format. Nothing more is imported or hooked until it is chosen."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from sglang.srt.arg_groups.choices import add_load_format_choices
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

import streamer
from streamer.errors import OptionError

from .hooks import FORMAT

_VERIFY = LoadConfig._verify_load_format  # An SGLang without it fails here, before any hook is in.


def install() -> None:
    register_resolution_hook("handle_model_source_paths")(_resolve_paths)
    target = f"{_VERIFY.__module__}.{_VERIFY.__qualname__}"
    HookRegistry.register(target, _choose_loader, HookType.AROUND)
    add_load_format_choices([FORMAT])


def _choose_loader(original: Callable[[Any], None], load_config: Any) -> None:
    """SGLang refuses a name that it does not know, but takes a loader's class."""
    if load_config.load_format != FORMAT:
        return original(load_config)
    from .loader import StreamerLoader

    load_config.load_format = StreamerLoader


def _resolve_paths(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Give SGLang a folder for each remote model, so its config and weights are of one version."""
    given = resolving_view(server_args)
    paths: dict[str, str | None] = {}  # Each field that names a model, with its revision.
    if given.load_format == FORMAT:
        from .updates import hook_updates

        if given.model_checksum is not None:
            raise OptionError('--model-checksum needs --load-format auto; set "verify": true')
        hook_updates()
        paths |= {"model_path": given.revision, "tokenizer_path": given.revision}
        if given.served_model_name is None:
            declare_resolution(server_args, FORMAT, served_model_name=_name(given.model_path))
    if (given.speculative_draft_load_format or given.load_format) == FORMAT:
        paths["speculative_draft_model_path"] = given.speculative_draft_model_revision
    folder_for = cache(lambda path, revision: _folder(given, path, revision))
    for field, revision in paths.items():
        path = getattr(given, field)
        # SGLang fetches a tokenizer's own repository on the Hub, which may have no config.
        is_ours = field != "tokenizer_path" or path == server_args.model_path or "://" in str(path)
        if path and is_ours:
            declare_resolution(server_args, FORMAT, **{field: folder_for(path, revision)})
    previous(server_args)


def _name(path: str) -> str:
    """`s3://models/llama` is served as `models/llama`. A name holds no colon, and no secret."""
    if "://" not in path:
        return path
    url = urlsplit(path)
    host = url.netloc.rpartition("@")[2].partition(":")[0]
    return f"{host}{url.path}".rstrip("/").replace(":", "-")


def _folder(given: Any, path: str, revision: str | None) -> str:
    from ..engines.settings import Settings

    settings, source = (
        Settings(given.model_loader_extra_config),
        Settings({}).locate(path, revision),
    )
    # If "source" names the weights, SGLang can read a config from the Hub by itself.
    is_config = path == given.model_path and settings.locate(path, revision) != source
    if os.path.exists(os.path.join(path, "config.json")) or (is_config and "://" not in path):
        return path
    options = settings.options
    via = options.get("via") if path.startswith("streamer://") else None
    code = given.trust_remote_code
    return str(streamer.model_folder(source, code=code, via=via, config=options["config"]))
