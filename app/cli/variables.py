"""Finding `STREAMER_*` variables that nothing reads, which are most likely mistyped."""

import os
import re
from difflib import get_close_matches
from typing import Any

from streamer.errors import quote

_PREFIX = "STREAMER_"
_WITHOUT_FLAGS = ("BENCH_DATA", "CA_FILE", "FILL_HUB_CACHE", "OCI_PLAIN_HTTP")
# Kubernetes sets the first three kinds for each Service whose name starts with `streamer`.
_NOT_OURS = re.compile(r"STREAMER_((\w+_)?(SERVICE_\w+|PORT_\w+|PORT=tcp://)|TESTS_)")


def unknown_variables(cli: Any) -> list[str]:
    """A warning for each. `cli` is the group of all commands."""
    given = sorted(
        name
        for name, value in os.environ.items()
        if name.upper().startswith(_PREFIX) and not _NOT_OURS.match(f"{name}={value}")
    )
    flags = [flag for command in cli.commands.values() for flag in command.params]
    known = {flag.envvar.removeprefix(_PREFIX) for flag in flags if flag.envvar}
    known |= {flag.name.upper() for flag in cli.commands["serve"].params} | {*_WITHOUT_FLAGS}
    messages = []
    for name in given:
        if name.removeprefix(_PREFIX) not in known:
            nearest = get_close_matches(name[len(_PREFIX) :].upper(), known, 1)
            fix = f"did you mean {_PREFIX}{nearest[0]}?" if nearest else "see `streamer --help`"
            messages.append(f"streamer reads no variable {quote(name)}; {fix}")
    return messages
