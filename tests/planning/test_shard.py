import io
import zipfile
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import streamer
from streamer import Config, Shard
from streamer.dtypes import UINT8, from_torch
from streamer.errors import OptionError
from streamer.formats.index import Index, TensorEntry
from streamer.loading import pipeline
from streamer.loading.options import parse_options
from streamer.regions import View
from streamer.runtime.bridge import run_blocking
from streamer.sources.base import Reader, Source
from tests.distributed.pieces import DIMS, pieces_of, views
from tests.rigs.late_device import LateDevice
from tests.rigs.tensors import assert_identical, cast, random_tensor, write

TIGHT = Config(chunk_bytes=4096, staging_bytes=16384)


@pytest.mark.parametrize("world_size", [1, 2, 3, 5])
@pytest.mark.parametrize(
    "options",
    [{}, {"config": TIGHT}, {"dtype": torch.float16}, {"mmap": True}],
    ids=["plain", "tight", "cast", "mmap"],
)
def test_each_rank_gets_its_chunk(checkpoint, tensors, world_size, options):
    expected = cast(tensors, options["dtype"]) if "dtype" in options else tensors
    for rank in range(world_size):
        shard = Shard(rank, world_size, DIMS)
        got = streamer.load(checkpoint, shard=shard, **options)
        assert_identical(got, pieces_of(expected, shard))
        assert all(t.is_contiguous() for t in got.values())
        assert all(t.untyped_storage().nbytes() == t.nbytes for t in got.values())


def test_stream_transform_and_progress_see_pieces(checkpoint, tensors):
    shard, seen = Shard(1, 3, DIMS), []
    expected = pieces_of(tensors, shard)
    stream = streamer.stream(
        checkpoint, shard=shard, config=TIGHT, transform=lambda _, t: t + 1, progress=seen.append
    )
    assert_identical(dict(stream), {name: t + 1 for name, t in expected.items()})
    assert seen[-1].bytes == seen[-1].total_bytes == sum(t.nbytes for t in expected.values())
    assert seen[-1].tensors == seen[-1].total_tensors == len(tensors)


def test_pieces_wait_for_late_copies(checkpoint, tensors):
    device, shard = LateDevice(), Shard(0, 2, DIMS)
    got = streamer.load(
        checkpoint, shard=shard, device=device, transform=lambda _, tensor: tensor.clone()
    )
    assert_identical(got, pieces_of(tensors, shard))
    assert not device.faults


def test_pieces_of_a_resident_model(checkpoint, tensors, client):
    for rank in range(2):
        shard = Shard(rank, 2, DIMS)
        got = streamer.load(checkpoint, shard=shard, via=client)
        assert_identical(got, pieces_of(tensors, shard))
    assert len(client.models()) == 1


def deflated(tensors, path):
    torch.save(tensors, plain := io.BytesIO())
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


WRITERS = {
    "m.safetensors": streamer.save,
    "m.pt": torch.save,
    "deflated.pt": deflated,
    "legacy.pt": partial(torch.save, _use_new_zipfile_serialization=False),
    "m.tensors": streamer.save,
    "secret.tensors": partial(streamer.save, key=b"k" * 32),
}


@pytest.mark.filterwarnings("ignore:.*carries no checksums")
@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("name", WRITERS)
def test_every_format(tmp_path, tensors, name, verify):
    WRITERS[name](tensors, tmp_path / name)
    options = {"verify": verify, "key": b"k" * 32 if "secret" in name else None}
    for rank in range(3):
        shard = Shard(rank, 3, DIMS)
        got = streamer.load(
            tmp_path / name, shard=shard, config=Config(chunk_bytes=70_000), **options
        )
        assert_identical(got, pieces_of(tensors, shard))


@pytest.mark.parametrize("options", [{}, {"verify": True}, {"mmap": True, "verify": True}])
@pytest.mark.parametrize("dim", [0, 1])
def test_views_and_ties(tmp_path, dim, options):
    torch.save(views(), tmp_path / "views.pt")
    for rank in range(4):
        shard = Shard(rank, 4, {"*": dim})
        got = streamer.load(tmp_path / "views.pt", shard=shard, **options)
        assert_identical(got, pieces_of(views(), shard))
        assert got["tied"].data_ptr() == got["base"].data_ptr()


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("row", [0, 255], ids=["in the piece", "beside it"])
def test_verify_covers_a_piece(tmp_path, tensors, dim, row):
    streamer.save(tensors, path := tmp_path / "m.safetensors")
    data = bytearray(path.read_bytes())
    data[data.index(tensors["layers.2.weight"][row].numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(streamer.IntegrityError, match=r"layers\.2\.weight"):
        streamer.load(path, shard=Shard(0, 2, {"*.weight": dim}), verify=True)


def fetch(origin, tmp_path, shape, shard):
    """Load a piece, and return the answers that carried it."""
    tensors = {"w": random_tensor(shape, torch.uint8)}
    write(tensors, tmp_path / "w.safetensors")
    got = streamer.load(f"{origin.url}/w.safetensors", shard=shard)
    assert_identical(got, pieces_of(tensors, shard))
    return [answer for answer in origin.answers if answer.start]


def test_rows_cost_exactly_their_bytes(origin, tmp_path):
    answers = fetch(origin, tmp_path, (1001, 4096), Shard(2, 3, {"w": 0}))
    assert sum(len(answer.body) for answer in answers) == 333 * 4096


def test_columns_take_few_requests(origin, tmp_path):
    assert len(fetch(origin, tmp_path, (4096, 2048), Shard(1, 4, {"w": 1}))) <= 8


def test_long_gaps_are_not_read(origin, tmp_path):
    answers = fetch(origin, tmp_path, (3, 4, 2 << 20), Shard(1, 4, {"w": 1}))
    assert sum(len(answer.body) for answer in answers) == 3 * (2 << 20)


def test_a_server_without_ranges_is_read_once(origin, checkpoint, tensors):
    origin.meddle = lambda answer: answer.refuse(200, checkpoint.read_bytes(), ETag='"1"')
    shard = Shard(1, 2, DIMS)
    got = streamer.load(f"{origin.url}/{checkpoint.name}", shard=shard, config=TIGHT)
    assert_identical(got, pieces_of(tensors, shard))
    assert len(origin.answers) == 2


class Memory(Source, Reader):
    name, version = "memory", "1"

    def __init__(self, data):
        self.data, self.size = data, len(data)

    def reader(self, offset, nbytes):
        return Memory(self.data[offset : offset + nbytes])

    def fill(self, buffers):
        for buffer in buffers:
            buffer[:], self.data = self.data[: len(buffer)], self.data[len(buffer) :]


@given(
    axes=st.lists(st.tuples(st.integers(1, 12), st.integers(0, 400)), min_size=1, max_size=4),
    dtype=st.sampled_from([torch.uint8, torch.bfloat16, torch.float64, torch.complex128]),
    data=st.data(),
)
def test_any_view_at_any_offset(axes, dtype, data):
    shape, stride = zip(*axes, strict=True)
    first, pad = data.draw(st.integers(0, 9)), data.draw(st.integers(0, 17))
    storage = random_tensor((first + sum((n - 1) * step for n, step in axes) + 1,), dtype)
    source = Memory(bytes(pad) + storage.view(torch.uint8).numpy().tobytes())
    entries = [
        TensorEntry(
            "view", from_torch(dtype), shape, source, pad, storage.nbytes, View(first, stride)
        ),
        TensorEntry("bytes", UINT8, (storage.nbytes,), source, pad, storage.nbytes),
    ]
    size = data.draw(st.integers(1, 5))
    dims = {"view": data.draw(st.integers(0, len(shape) - 1)), "bytes": 0}
    shard = Shard(data.draw(st.integers(0, size - 1)), size, dims)

    async def index(job):
        return Index(entries, [source], "test")

    got = run_blocking(pipeline.collect(index, parse_options({"shard": shard, "config": TIGHT})))
    whole = {"view": storage.as_strided(shape, stride, first), "bytes": storage.view(torch.uint8)}
    assert_identical(got, pieces_of(whole, shard))


@pytest.mark.parametrize(
    "arguments",
    [(2, 2, {}), (-1, 2, {}), (0, 0, {}), ("0", 2, {}), (0, 2, ["a"]), (0, 2, {"a": 0.5})],
)
def test_a_senseless_shard_is_refused(arguments):
    with pytest.raises(OptionError):
        Shard(*arguments)


def test_dims_that_do_not_fit_are_refused(checkpoint, tensors):
    with pytest.raises(OptionError, match="match no tensor"):
        streamer.load(checkpoint, shard=Shard(0, 2, {"*.wieght": 0}))
    with pytest.raises(OptionError, match=r"'steps'.*no dimension 0"):
        streamer.load(checkpoint, shard=Shard(0, 2, {"*": 0}))
    shard = Shard(0, 2, {"steps": None, "*": 0})
    assert_identical(streamer.load(checkpoint, shard=shard), pieces_of(tensors, shard))
    assert "steps" not in streamer.load(checkpoint, shard=Shard(0, 2, {"*": 0}), exclude=["steps"])


def test_a_group_must_be_a_group(checkpoint):
    with pytest.raises(OptionError, match="process group"):
        streamer.load(checkpoint, group=-100)
