"""What each rank does for test_group.py. Each scenario has a copy of the model to be counted."""

import asyncio
import os
import threading
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import streamer
from streamer import Config, IntegrityError, Read, Shard, SourceError
from streamer.errors import NotFoundError, OptionError
from streamer.resolve.folder import Holder, write_folder
from tests.api.test_stand_ins import fetch
from tests.distributed.launch import play
from tests.distributed.pieces import DIMS, pieces_of, views
from tests.rigs.late_device import LateDevice
from tests.rigs.processes import start_daemon
from tests.rigs.tensors import assert_identical, cast, write

SMALL = Config(chunk_bytes=300_000, staging_bytes=1 << 20)


def model(folder):
    return load_file(folder / "model.safetensors")


def mine(dims=DIMS):
    return Shard(dist.get_rank(), dist.get_world_size(), dims)


def load(source, **options):
    return streamer.load(source, **{"group": dist.group.WORLD, **options})


def trickle(folder, **settings):
    """A stream that waits for its consumer: under a transform, small tensors come one by one."""
    return streamer.stream(
        folder / "sharded",
        group=dist.group.WORLD,
        transform=lambda _, tensor: tensor,
        config=replace(SMALL, **settings),
    )


def whole(folder, url):
    seen = []
    assert_identical(load(f"{url}/whole.safetensors", progress=seen.append), model(folder))
    total = sum(tensor.nbytes for tensor in model(folder).values())
    assert seen[-1].bytes == seen[-1].total_bytes == total
    assert seen[-1].tensors == len(model(folder))
    return seen[-1].read_bytes


def columns(folder, url):
    got = load(f"{url}/columns.safetensors", shard=mine(), config=SMALL)
    assert_identical(got, pieces_of(model(folder), mine()))
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in got.values())


def streamed(folder, url):
    stream = streamer.stream(
        f"{url}/streamed.safetensors", group=dist.group.WORLD, config=SMALL, dtype="float16"
    )
    assert_identical(dict(stream), cast(model(folder), torch.float16))


def without_ranges(folder, url):
    got = load(f"{url}/without_ranges.safetensors", shard=mine(), config=SMALL)
    assert_identical(got, pieces_of(model(folder), mine()))


def in_asyncio(folder, url):
    async def both():
        options = {"group": dist.group.WORLD, "shard": mine()}
        streamed = {n: t async for n, t in streamer.astream(folder / "sharded", **options)}
        return streamed, await streamer.aload(folder / "sharded", **options)

    for got in asyncio.run(both()):
        assert_identical(got, pieces_of(model(folder), mine()))


def transformed_on_a_late_device(folder, url):
    got = load(folder / "sharded", device=LateDevice(), transform=lambda _, t: t.clone())
    assert_identical(got, model(folder))


def replicas_of_one_piece(folder, url):
    shard, seen = Shard(1, 4, {"*.weight": 0}), []
    got = load(folder / "sharded", shard=shard, include=["*.weight"], progress=seen.append)
    assert_identical(got, {n: t for n, t in pieces_of(model(folder), shard).items() if n in got})
    assert seen[-1].read_bytes < 1.1 * seen[-1].bytes / dist.get_world_size()


def subgroup(folder, url):
    group = dist.new_group(list(range(1, dist.get_world_size())))
    if dist.get_rank():
        assert_identical(load(folder / "sharded", group=group), model(folder))
    else:
        with pytest.raises(OptionError, match="that this rank is in"):
            load(folder / "sharded", group=group)


def nothing_selected(folder, url):
    assert load(folder / "sharded", exclude=["*"]) == {}


def torch_views(folder, url):
    got = load(folder / "views.pt", config=Config(chunk_bytes=4096))
    assert_identical(got, views())
    assert all(got[name].stride() == tensor.stride() for name, tensor in views().items())
    assert got["tied"].data_ptr() == got["base"].data_ptr()
    for dim in (0, 1):
        got = load(folder / "views.pt", shard=mine({"*": dim}))
        assert_identical(got, pieces_of(views(), mine({"*": dim})))
        assert got["tied"].data_ptr() == got["base"].data_ptr()


def verified(folder, url):
    got = load(f"{url}/verified.safetensors", verify=True, shard=mine(), config=SMALL)
    assert_identical(got, pieces_of(model(folder), mine()))


def damaged(folder, url):
    with pytest.raises(IntegrityError, match=r"layers\.1\.weight"):
        load(folder / "damaged.safetensors", verify=True, shard=mine(), config=SMALL)


def versions_differ(folder, url):
    name = "whole" if dist.get_rank() == 1 else "model"
    with pytest.raises(IntegrityError, match="rank 0 disagrees with rank 1 on the version"):
        load(folder / f"{name}.safetensors")


def one_etag_for_two_models(folder, url):
    """Their sizes and first bytes are the same too."""
    name = "tuned" if dist.get_rank() == 1 else "base"
    with pytest.raises(IntegrityError, match="rank 0 disagrees with rank 1 on the version"):
        load(f"{url}/{name}.safetensors")


def held_by_a_daemon(folder, url):
    """Each rank attaches, or reads the origin alone if its holder has gone."""
    if dist.get_world_size() > 2:
        return
    rank = dist.get_rank()
    with start_daemon(folder) as daemon, pytest.MonkeyPatch.context() as patch:
        patch.setenv("STREAMER_URL", daemon.url)
        client = streamer.Client()
        client.load(folder / ("tuned.safetensors" if rank else "base.safetensors"), name="m")
        with pytest.raises(IntegrityError, match="different weights"):
            load("streamer://m")
        held = client.load(folder / "base.safetensors", name="m")
        assert_identical(load("streamer://m", shard=mine()), pieces_of(model(folder), mine()))
        own = write(model(folder), folder / f"own-{rank}" / "model.safetensors").parent
        (own / "config.json").write_text("{}")
        holder = Holder({held.id if rank else "gone": []}, daemon.url)
        write_folder(stand_in := folder / f"stand-in-{rank}", fetch(str(own)), holder)
        assert_identical(load(stand_in), model(folder))


def plans_differ(folder, url):
    with pytest.raises(OptionError, match="rank 1 on the tensors"):
        load(folder / "sharded", exclude=["mask"] * (dist.get_rank() == 1))
    with pytest.raises(OptionError, match="rank 1 on how to load"):
        load(folder / "sharded", config=SMALL if dist.get_rank() == 1 else None)


def one_cannot_open(folder, url):
    failing = dist.get_rank() == 1
    with pytest.raises(NotFoundError, match="absent" if failing else "rank 1 failed: .*absent"):
        load(folder / ("absent" if failing else "sharded"))


def one_is_refused_midway(folder, url):
    failing = dist.get_rank() == 1
    url = url.replace("//", "//refused:x@") if failing else url
    with pytest.raises(SourceError, match="denied" if failing else "rank 1 failed: .*denied"):
        load(f"{url}/model.safetensors", config=SMALL)


def one_transform_raises(folder, url):
    failing = dist.get_rank() == 1

    def transform(name, tensor):
        return tensor if not failing else 1 / 0

    kind = ZeroDivisionError if failing else SourceError
    with pytest.raises(kind, match="zero" if failing else "rank 1 failed: .*ZeroDivisionError"):
        load(folder / "sharded", transform=transform, config=SMALL)


def one_closes_its_stream(folder, url):
    stream = trickle(folder)
    if dist.get_rank() == 1:
        next(stream)
        stream.close()
    else:
        with pytest.raises(SourceError, match=r"rank 1 failed: .*closed early"):
            list(stream)


def refused_combinations(folder, url):
    for options in ({"mmap": True}, {"via": streamer.Client(url)}):
        with pytest.raises(OptionError, match="group="):
            load(folder / "sharded", **options)
    stream = trickle(folder)
    first = next(stream)
    with pytest.raises(OptionError, match="another load"):
        load(folder / "sharded")
    assert_identical(dict([first, *stream]), model(folder))


def slow_is_not_dead(folder, url):
    if dist.get_world_size() != 2:
        return
    stream = trickle(folder, timeout=4)
    first = next(stream)
    time.sleep(4.5 * dist.get_rank())
    assert_identical(dict([first, *stream]), model(folder))


def opened_and_sliced(folder, url):
    """Each rank reads slices of its own, and uses the group itself between the calls."""
    rank, name = dist.get_rank(), "layers.1.weight"
    weight, rows = model(folder)[name], slice(rank * 50, rank * 50 + 70, rank + 1)
    with streamer.open(folder / "verified.safetensors", group=dist.group.WORLD, verify=True) as it:
        for _ in range(2):
            time.sleep(0.25)
            dist.all_reduce(total := torch.ones(1))
            assert total == dist.get_world_size()
            into = torch.zeros_like(weight[:, rows])
            got = it.read([Read(name, (rows,)), Read(name, (slice(None), rows), into), name])
            assert all(map(torch.equal, got, [weight[rows], weight[:, rows], weight]))
        assert_identical(dict(it.stream(it.info.tensors)), model(folder))
        own = [name, "mask"][:rank]  # Each may want other tensors, or none.
        assert all(map(torch.equal, it.read(own), map(model(folder).get, own)))
    streamer.open(folder / "sharded", group=dist.group.WORLD).close()


def one_fails_around_its_reads(folder, url):
    failing = dist.get_rank() == 1

    def read(source="sharded", before=lambda: None, second="mask"):
        with streamer.open(folder / source, group=dist.group.WORLD) as opened:
            before()
            opened.read(["mask"])
            opened.read([second])

    for kind, theirs, message, fault in [
        (NotFoundError, NotFoundError, "absent", {"source": "absent"}),
        (ZeroDivisionError, SourceError, "(?i)zero", {"before": lambda: 1 / 0}),
        (OptionError, OptionError, "no tensor 'absent'", {"second": "absent"}),
    ]:
        with pytest.raises(kind if failing else theirs, match=message) as caught:
            read(**fault if failing else {})
        assert failing or "rank 1 failed" in str(caught.value)


def nothing_is_left_behind(folder, url):
    before = len(os.listdir("/proc/self/fd"))
    assert_identical(load(folder / "sharded"), model(folder))
    assert len(os.listdir("/proc/self/fd")) <= before
    assert [t.name for t in threading.enumerate() if t.name.startswith("streamer")] == []


COUNTED = [whole, columns, streamed, verified]
SCENARIOS = [
    *COUNTED,
    without_ranges,
    in_asyncio,
    transformed_on_a_late_device,
    replicas_of_one_piece,
    subgroup,
    nothing_selected,
    torch_views,
    damaged,
    versions_differ,
    one_etag_for_two_models,
    held_by_a_daemon,
    plans_differ,
    one_cannot_open,
    one_is_refused_midway,
    one_transform_raises,
    one_closes_its_stream,
    refused_combinations,
    slow_is_not_dead,
    opened_and_sliced,
    one_fails_around_its_reads,
    nothing_is_left_behind,
]

if __name__ == "__main__":
    play(SCENARIOS)
