"""Flags that several commands share."""

from collections.abc import Callable
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def flag(name: str, help: str, *spellings: str, **details: Any) -> Any:
    """An option that also reads the variable `STREAMER_<name>`."""
    return Option(*spellings, envvar=f"STREAMER_{name}", help=help, **details)


Sources = Annotated[
    list[str], Argument(metavar="SOURCE...", help="A file, index, folder or URL, or several files.")
]
Json = Annotated[bool, flag("JSON", "Print JSON.", "--json")]
Url = Annotated[str, flag("URL", "The daemon's URL, or unix:///PATH for its socket.")]
TokenFile = Annotated[Path | None, flag("TOKEN_FILE", "A file with the daemon's token.")]
Device = Annotated[str, flag("DEVICE", "cpu, cuda or cuda:N.")]
Verify = Annotated[bool, flag("VERIFY", "Check every checksum there is.", "--verify")]

_LOAD_OPTIONS = {
    "dtype": (str, "Cast floats, as to bfloat16."),
    "variant": (str, "One of a folder's weight sets, as fp16."),
    "include": (list[str], "Only names that match this glob."),
    "exclude": (list[str], "No names that match this glob."),
    "key": (str, "An encrypted file's passphrase. Prefer the variable."),
}


def load_options(*names: str) -> Callable[[Any], Any]:
    """Give a command flags for these options of `streamer.load`, or for all, as `**options`."""

    def add_flags(command: Any) -> Any:
        *parameters, _ = signature(command).parameters.values()
        for name in names or _LOAD_OPTIONS:
            kind, help = _LOAD_OPTIONS[name]
            hint: Any = Annotated[kind | None, flag(name.upper(), help)]
            parameters += [Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=hint)]
        command.__signature__ = signature(command).replace(parameters=parameters)
        return command

    return add_flags
