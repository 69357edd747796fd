"""Models that change a little at each step, and loads that start from a held version."""

from dataclasses import replace

import torch

from streamer import Publisher
from streamer.config import Config
from streamer.formats.channel.head import HEAD
from streamer.loading import pipeline
from streamer.loading.options import parse_options
from streamer.resolve.channels import newest_version, resolve_update
from streamer.resolve.resolver import resolve
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import open_job
from streamer.spec import LoadSpec
from tests.rigs.tensors import bits, small_model


def stepped(tensors, seed, share=0.01):
    """A copy in which the lowest bit of that share of the elements is flipped."""
    generator, result = torch.Generator().manual_seed(seed), {}
    for name, tensor in tensors.items():
        raw = bits(tensor)
        raw[:: tensor.itemsize] ^= torch.rand(tensor.numel(), generator=generator) < share
        result[name] = raw.view(tensor.dtype).view(tensor.shape) if len(raw) else tensor.clone()
    return result


def publish_steps(channel, count, first=None, share=0.01, **options):
    """The tensors of each version, by its number."""
    versions, tensors = {}, first or small_model(layers=2)
    with Publisher(channel, **options) as publisher:
        for step in range(count):
            tensors = stepped(tensors, step, share)
            versions[publisher.publish(tensors)] = tensors
    return versions


def restore(channel, head):
    """Put an earlier head back, as a backup or a stale copy would."""
    (channel / "restored").write_bytes(head)
    (channel / "restored").replace(channel / HEAD)


def folder_of(channel, version):
    [folder] = channel.glob(f"v{version:06}-*")
    return folder


def size_of(channel, version):
    return sum(file.stat().st_size for file in folder_of(channel, version).rglob("*"))


def nbytes(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


def newest(channel):
    async def ask():
        async with open_job(Config()) as job:
            return await newest_version(job, str(channel))

    return run_blocking(ask())


def update(channel, held_version, held_file, version=None, channel_id=None):
    """Load as a follower does that holds the tensors of `held_file`."""

    async def opener(job):
        held = replace(await resolve(job, [str(held_file)], LoadSpec()), channel_id=channel_id)
        return await resolve_update(
            job, str(channel), LoadSpec(version=version), held_version, held
        )

    return run_blocking(pipeline.collect(opener, parse_options({})))
