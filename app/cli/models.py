"""The commands that talk to the daemon."""

import sys
from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Option

from streamer.api.client import Client
from streamer.protocol.daemon_api import DEFAULT_URL, read_token
from streamer.protocol.status import ModelStatus, status_to_json
from streamer.units import format_size

from . import flags
from .output import as_text, print_json, print_stats, print_table


def load(
    sources: flags.Sources,
    name: Annotated[str | None, Option(envvar="STREAMER_NAME", help="Its id by default.")] = None,
    device: flags.Device = "auto",
    dtype: flags.Dtype = None,
    variant: flags.Variant = None,
    include: flags.Include = None,
    exclude: flags.Exclude = None,
    verify: flags.Verify = False,
    key: flags.Key = None,
    pin: Annotated[bool | None, Option(envvar="STREAMER_PIN", help="Never evict it.")] = None,
    progress: Annotated[
        bool | None,
        Option(envvar="STREAMER_PROGRESS", help="Show a bar.", show_default="on a terminal"),
    ] = None,
    wait: Annotated[bool, Option(envvar="STREAMER_WAIT", help="Wait until it is ready.")] = True,
    url: flags.Url = DEFAULT_URL,
    token_file: flags.TokenFile = None,
    json: flags.Json = False,
) -> None:
    """Have the daemon hold a model."""
    status = Client(url, read_token(token_file)).load(
        sources,
        name=name,
        device=device,
        dtype=dtype,
        variant=variant,
        include=include or None,
        exclude=exclude or None,
        verify=verify,
        key=key,
        pin=pin,
        wait=wait,
        progress=wait and sys.stderr.isatty() if progress is None else progress,
    )
    if json:
        print_json(status_to_json(status))
        return
    _print_models([status])
    if status.stats and status.stats.done:
        print()
        print_stats(status.stats)


def ls(
    url: flags.Url = DEFAULT_URL, token_file: flags.TokenFile = None, json: flags.Json = False
) -> None:
    """List the daemon's models."""
    models = Client(url, read_token(token_file)).models()
    if json:
        print_json([status_to_json(status) for status in models])
    else:
        _print_models(models)


def unload(
    name: Annotated[str, Argument(help="A name or an id.")],
    force: Annotated[
        bool, Option("--force", envvar="STREAMER_FORCE", help="Even with clients attached.")
    ] = False,
    url: flags.Url = DEFAULT_URL,
    token_file: flags.TokenFile = None,
    json: flags.Json = False,
) -> None:
    """Cancel or unload a model."""
    Client(url, read_token(token_file)).unload(name, force=force)
    if json:
        print_json({"unloaded": name})
    else:
        print(f"unloaded {as_text(name)}")


def _print_models(models: Sequence[ModelStatus]) -> None:
    rows = [
        (
            m.name,
            m.id,
            m.state + ", pinned" * m.pinned,
            m.device,
            m.tier,
            format_size(m.bytes),
            m.clients,
            m.source,
        )
        for m in models
    ]
    print_table([("NAME", "ID", "STATE", "DEVICE", "TIER", "SIZE", "CLIENTS", "SOURCE"), *rows])
    for model in models:
        if model.error:
            print(as_text(f"{model.name}: {model.error.message}"))
