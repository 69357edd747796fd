"""Fixtures last for the whole run, since each process takes seconds to import torch."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.conftest import missing, require_program
from tests.rigs.origin import start_origin
from tests.rigs.processes import free_port
from tests.rigs.release import PRESENT, RELEASE, export_release, has_release


@pytest.fixture(scope="package")
def release(tmp_path_factory):
    require_program("git")
    if not has_release():
        missing(f"commit {RELEASE[:7]} (try `git fetch --unshallow`)")
    return export_release(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="package")
def versions(release):
    return {"old": release, "new": PRESENT}


@pytest.fixture(scope="package")
def daemons(versions, tmp_path_factory):
    """The `old` daemon and the `new` one, each the other's peer.

    A daemon keeps its socket and its cache beside its log.
    """
    ports = {"old": free_port(), "new": free_port()}
    folders = {age: tmp_path_factory.mktemp(age) for age in versions}

    def start(age, other):
        folder = folders[age]
        flags = ("--port", ports[age], "--peer", f"http://127.0.0.1:{ports[other]}")
        variables = {
            "STREAMER_SOCKET": str(folder / "attach.sock"),
            "STREAMER_CACHE_DIR": str(folder / "cache"),
        }
        return stack.enter_context(versions[age].start_daemon(folder, *flags, env=variables))

    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            old, new = pool.map(start, ("old", "new"), ("new", "old"))
        yield {"old": old, "new": new}


@pytest.fixture(scope="module")
def shared_origin(tmp_path_factory):
    with start_origin(tmp_path_factory.mktemp("origin")) as origin:
        yield origin
