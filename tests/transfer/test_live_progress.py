"""Progress follows the bytes as they arrive, and ends on exact totals."""

import itertools

import pytest
import torch

import streamer
from streamer import Config
from streamer.stats import progress_bytes
from streamer.units import KiB, MiB
from tests.rigs.tensors import random_blocks, write


def assert_steady(stats):
    for figure in (lambda it: it.bytes, lambda it: it.read_bytes, progress_bytes):
        values = list(map(figure, stats))
        assert values == sorted(values)
    assert stats[-1].bytes == progress_bytes(stats[-1]) == stats[-1].total_bytes


@pytest.mark.parametrize("way", ["direct", "cached", "staged"])
def test_bytes_count_before_their_range_has_ended(origin, tmp_path, way):
    """The origin sends the start of each range, and the rest once progress has shown that."""

    def meddle(answer):
        if answer.start:  # A range that is sent again, since it has stalled, brings nothing new.
            answer.cut, answer.then = next(cuts, 0), "resume"

    def watch(now):
        stats.append(now)
        if now.read_bytes == 100 * KiB:
            origin.gate.set()

    write({"w": torch.ones(MiB // 4)}, tmp_path / "m")
    origin.meddle, stats, cuts = meddle, [], iter([100 * KiB])
    config = Config(deadline=30, cache_dir=tmp_path / "cache" if way == "cached" else None)
    dtype = torch.float16 if way == "staged" else None
    streamer.load(f"{origin.url}/m", dtype=dtype, config=config, progress=watch)
    held = next(it for it in stats if it.read_bytes == 100 * KiB)
    assert (held.bytes, progress_bytes(held)) == (0 if dtype else 100 * KiB, 100 * KiB)
    assert held.read_gbps > 0 and stats[-1].read_bytes == MiB
    assert_steady(stats)


def test_gaps_count_as_read_but_not_as_loaded(origin, tmp_path):
    def meddle(answer):
        answer.refuse(200, file.read_bytes())
        if origin.answers:
            answer.cut, answer.then = header + 300 * KiB, "resume"

    def watch(now):
        stats.append(now)
        if now.read_bytes == 300 * KiB:
            origin.gate.set()

    file = write(random_blocks(3, 200 * KiB), tmp_path / "m")
    origin.meddle, stats, header = meddle, [], file.stat().st_size - 600 * KiB
    streamer.load(f"{origin.url}/m", exclude=["t01"], config=Config(deadline=30), progress=watch)
    assert next(it.bytes for it in stats if it.read_bytes == 300 * KiB) == 200 * KiB
    assert (stats[-1].bytes, stats[-1].read_bytes) == (400 * KiB, 600 * KiB)
    assert_steady(stats)


@pytest.mark.parametrize("decoded", [False, True])
def test_retries_and_decoding_leave_the_totals_as_for_a_local_file(origin, tmp_path, decoded):
    def meddle(answer):
        if answer.start and len(answer.body) > 64 * KiB:
            answer.rate = 2 * MiB
            answer.cut = 50_000 if next(ranges) % 2 else None

    weight = torch.ones(MiB // 8, dtype=torch.complex64)
    torch.save({"w": weight.conj() if decoded else weight}, tmp_path / "m.pt")
    origin.meddle, ranges, local, remote = meddle, itertools.count(1), [], []
    config = Config(chunk_bytes=200 * KiB)
    streamer.load(tmp_path / "m.pt", progress=local.append, config=config)
    streamer.load(f"{origin.url}/m.pt", progress=remote.append, config=config)
    assert remote[-1].retries and remote[-1].read_bytes == local[-1].read_bytes
    assert_steady(remote)
