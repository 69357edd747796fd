"""The daemon's SDK. It imports torch only to attach."""

from contextlib import closing
from typing import TYPE_CHECKING

from streamer.config import Config
from streamer.protocol.attach import Grant
from streamer.protocol.client import BlockingClient, DaemonClient, off_loop
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import Job

if TYPE_CHECKING:
    import torch

    from streamer.devices import Device


class AsyncClient(DaemonClient):
    """`Client` for asyncio.

    Example:
        >>> async with streamer.AsyncClient() as client:
        ...     await client.load("s3://models/llama/", name="llama")
        ...     tensors = await client.attach("llama")
    """

    async def attach(
        self, name: str, *, device: "str | int | torch.device | None" = None, id: str | None = None
    ) -> "dict[str, torch.Tensor]":
        """A resident model's tensors, without a copy unless `device` asks for one.

        Waits if it is still loading. With `id`, refuses any other weights under that name.

        Example:
            >>> model.load_state_dict(await client.attach("llama"), assign=True)
        """
        from streamer.resident import attach

        grant = await self._grant(name, id)
        with grant.ended_on_failure():
            to = attach.destination(grant.manifest, device)
            if attach.lies_on(grant.manifest, to):
                return await off_loop(lambda _: attach.map_grant(grant))
            return await _copy_grant(grant, to)


class Client(BlockingClient):
    """Asks a daemon to hold models, and attaches to them.

    `url` is `STREAMER_URL` by default, or else `http://127.0.0.1:8470`. `unix:///PATH` names the
    daemon's socket. `token` is the token, or a `Path` to its file, which is read for each request.
    By default that file is `STREAMER_TOKEN_FILE`, if it is set.
    `socket` is where this process sees the daemon's socket, if not at the path it advertises.

    Example:
        >>> client = streamer.Client("http://127.0.0.1:8470")
        >>> client.load("s3://models/llama/", name="llama")
        >>> tensors = client.attach("llama")
    """

    _async_class = AsyncClient

    def attach(
        self, name: str, *, device: "str | int | torch.device | None" = None, id: str | None = None
    ) -> "dict[str, torch.Tensor]":
        """A resident model's tensors, without a copy unless `device` asks for one.

        Waits if it is still loading. With `id`, refuses any other weights under that name.

        Example:
            >>> model.load_state_dict(client.attach("llama"), assign=True)
        """
        from streamer.resident import attach

        # Stay on this thread, whose GPU and stream apply. Starting a loop would add half the time.
        with closing(Job(Config())) as job:
            grant = self._async._request_grant(job, name, id)
        with grant.ended_on_failure():
            to = attach.destination(grant.manifest, device)
            if attach.lies_on(grant.manifest, to):
                return attach.map_grant(grant)
            return run_blocking(_copy_grant(grant, to))


async def _copy_grant(grant: Grant, device: "Device") -> "dict[str, torch.Tensor]":
    from streamer.loading.options import parse_options
    from streamer.loading.pipeline import collect
    from streamer.resolve.held import index_grant

    try:
        return await collect(lambda job: index_grant(job, grant), parse_options({"device": device}))
    finally:
        grant.lease.close()
