"""The daemon in a real cgroup, where the kernel must kill nothing."""

import http.client
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

import streamer
from streamer_app.server.services import _staging_and_headroom
from tests.rigs.cgroups import memory_limit
from tests.rigs.daemons import MiB, emptied, names
from tests.rigs.processes import start_daemon
from tests.rigs.tensors import raw_file, write_sparse

LIMIT = 700 * MiB
HEADROOM = _staging_and_headroom(0)[1]


@pytest.fixture(scope="module")
def group():
    with memory_limit(LIMIT) as group:
        yield group


@pytest.fixture(scope="module")
def limited(group, tmp_path_factory):
    program = group.command(sys.executable, "-m", "streamer_app")
    with start_daemon(tmp_path_factory.mktemp("limited"), program=program) as daemon:
        yield daemon


@pytest.fixture
def daemon(limited, group):
    emptied(limited)
    yield limited
    assert group.kills == 0


def taken(group):
    rows = dict(line.split() for line in group._read("memory.stat").splitlines())
    return int(rows["rss"]) + int(rows["shmem"])


def fill(group, client, tmp_path):
    """Three idle models that leave little but the headroom."""
    third = (LIMIT - taken(group) - HEADROOM - 40 * MiB) // 3
    for name in "abc":
        client.load(write_sparse(tmp_path / name, [third]), name=name)
    return third


def test_downloading_transposed_tensors_takes_little_memory(daemon, client, group, tmp_path):
    rows = torch.arange(4096, dtype=torch.int32).repeat(3072, 1)
    torch.save({"a": rows.T, "b": (rows + 1).T}, tmp_path / "m.pt")
    client.load(tmp_path / "m.pt", name="m")
    before, peak = taken(group), 0
    with closing(http.client.HTTPConnection(daemon.url.removeprefix("http://"))) as connection:
        connection.request("GET", "/models/m/model.safetensors")
        reply = connection.getresponse()
        reply.read(int.from_bytes(reply.read(8), "little"))
        for expected in (*rows.T.split(512), *(rows + 1).T.split(512)):
            assert reply.read(expected.nbytes) == expected.contiguous().numpy().tobytes()
            peak = max(peak, taken(group))
    assert peak - before < 16 * MiB  # Each tensor has 48 MiB.


def test_eight_loads_with_18000_names_each(daemon, client, tmp_path):
    wanted = [f"model.layers.{n}.mlp.experts.down_proj.weight" for n in range(18_008)]
    entries = ({"dtype": "U8", "shape": [1], "data_offsets": [n, n + 1]} for n in range(1000))
    header = dict(zip(wanted[8:1008], entries, strict=True))
    (path := tmp_path / "many").write_bytes(raw_file(header, bytes(1000)))

    def load(first):
        return client.load(path, include=wanted[first : first + 18_000]).tensors

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(load, range(8))) == [1000] * 8


@pytest.mark.parametrize("header_mib", [6, 24], ids=["within the headroom", "beyond it"])
def test_a_refused_load_evicts_nothing_to_parse_its_header(group, client, tmp_path, header_mib):
    def padded(nbytes):
        entry = {"dtype": "U8", "shape": [nbytes], "data_offsets": [0, nbytes]}
        with (tmp_path / "padded").open("wb") as file:
            header = raw_file({"__metadata__": {"notes": "x" * header_mib * MiB}, "w": entry})
            file.truncate(file.write(header) + nbytes)
        return tmp_path / "padded"

    third = fill(group, client, tmp_path)
    with pytest.raises(streamer.BudgetError):
        client.load(padded(LIMIT))
    assert names(client) == ["a", "b", "c"]
    if header_mib == 6:
        client.load(padded(third), name="fits")
        assert "a" not in names(client)


def test_a_full_daemon_makes_room_to_derive_a_key(group, client, tmp_path):
    fill(group, client, tmp_path)
    streamer.save({"w": torch.ones(4)}, tmp_path / "secret.tensors", key="words")
    assert client.load(tmp_path / "secret.tensors", key="words").state == "ready"
