"""`streamer doctor`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from ..server.settings import DEFAULT_PORT
from .flags import Json, Url
from .output import as_text, print_json


def doctor(
    url: Url = f"http://127.0.0.1:{DEFAULT_PORT}",
    socket: Annotated[
        Path | None, Option(envvar="STREAMER_SOCKET", help="The attach socket, as seen from here.")
    ] = None,
    cache_dir: Annotated[
        Path | None, Option(envvar="STREAMER_CACHE_DIR", help="Check this cache folder too.")
    ] = None,
    state_dir: Annotated[
        Path | None, Option(envvar="STREAMER_STATE_DIR", help="Check this state folder too.")
    ] = None,
    json: Json = False,
) -> None:
    """Check this machine for what would slow or stop a load. Exits with 1 if a check fails."""
    from .findings import examine

    findings = examine(url, socket, cache_dir, state_dir)
    if json:
        print_json([finding._asdict() for finding in findings])
    else:
        for check, status, detail, fix in findings:
            print(f"{status:<4}  {check:<12}  {as_text(detail)}")
            if fix:
                print(f"{'':<20}fix: {as_text(fix)}")
    if any(finding.status == "fail" for finding in findings):
        raise Exit(1)
