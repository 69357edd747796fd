"""A run from end to end. The main thread minds the command, and another fetches its model."""

import asyncio
import gc
import os
import shutil
import threading
import warnings
from contextlib import closing, suppress
from functools import partial
from typing import NoReturn
from urllib.parse import quote as escape

import uvloop

from streamer.config import Config
from streamer.errors import OptionError, StreamerError, StreamerWarning, quote
from streamer.protocol.client import DaemonClient
from streamer.runtime.job import Job

from .command import with_folder
from .janitor import Janitor
from .settings import RunSettings
from .supervisor import Supervisor, exit_with


def run_command(settings: RunSettings) -> NoReturn:
    command = settings.command
    if not shutil.which(command[0]):
        raise OptionError(
            f"{quote(command[0])} is not a program that can be run; check its path and its "
            "permissions, and give each of its arguments as a word of its own"
        )
    if with_folder(command, "") == command:
        warnings.warn("the command has no {}, so it gets no model", StreamerWarning, stacklevel=1)
    supervisor = Supervisor()
    janitor = Janitor(partial(_unload, settings.client))
    try:
        status = _supervise(settings, supervisor, janitor)
    finally:
        janitor.finish()
    exit_with(status)


def _supervise(settings: RunSettings, supervisor: Supervisor, janitor: Janitor) -> int:
    # The command waits for these imports, so spare them numpy's threads and the collector.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    gc.disable()
    from .preparing import Preparation

    gc.freeze()
    gc.enable()
    preparation = Preparation(settings, janitor)
    folder = preparation.folder

    async def prepare() -> None:
        try:
            await preparation.run()
        except Exception as error:
            if folder.done():
                raise
            folder.set_exception(error)
            await asyncio.Event().wait()  # The process is about to end, so unwind nothing.

    folder.add_done_callback(lambda _: supervisor.wake())
    threading.Thread(target=uvloop.run, args=(prepare(),), daemon=True).start()
    if (status := supervisor.wait_until(folder.done)) is not None:
        return status
    command = with_folder(settings.command, str(folder.result()))
    return supervisor.run(command, janitor, preparation.started.set)


def _unload(client: DaemonClient, name: str) -> None:
    with suppress(StreamerError), closing(Job(Config())) as job:
        client._api.call(job, "DELETE", f"/models/{escape(name)}?force=true")
