"""torch distributed checkpoints, against torch's own writers and `dcp.load`."""

import hashlib
import os
import random
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file

import streamer
from streamer.errors import FormatError, IntegrityError, OptionError, StreamerWarning
from streamer.sources.local import FileSource
from streamer.units import KiB, MiB
from tests.distributed.pieces import pieces_of
from tests.formats.distributed import (
    MESHES,
    Cut,
    random_state,
    rows,
    save,
    save_apart,
    save_rank_files,
    torch_load,
    wholes,
    with_zstd,
)
from tests.rigs.origin import start_origin
from tests.rigs.tensors import assert_identical, cast, random_tensor, small_model

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore:Detected an existing"
)
later_torch = pytest.mark.skipif(torch.__version__ < (2, 9), reason="needs a later torch")
STANDING_IN = ["config.json", "model.safetensors"]
SMALL = streamer.Config(staging_bytes=64 * KiB, chunk_bytes=8 * KiB)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A model and its optimiser, saved by 3 ranks, and the tensors that they hold."""
    model = small_model(layers=3, width=512)
    state = {
        "model": rows(model) | {"columns": Cut(random_tensor((70, 301), torch.float32), 1)},
        "optimizer": {"state": rows(small_model(1, layers=3, width=512)), "lr": 0.1},
    }
    return save(state, (3,), tmp_path_factory.mktemp("run") / "step-5"), wholes(state)


@pytest.fixture
def served(run):
    with start_origin(run[0].parent) as origin:
        yield origin, f"{origin.url}/step-5"


def of_model(tensors):
    return {name: it for name, it in tensors.items() if name.startswith("model.")}


def require_like_torch(rng, folder, expected):
    assert_identical(streamer.load(folder), expected)
    assert_identical(
        dict(streamer.stream(folder, config=SMALL, dtype="bf16")), cast(expected, torch.bfloat16)
    )
    dims = {name: rng.randrange(it.dim()) for name, it in expected.items() if it.dim()}
    shard = streamer.Shard(rng.randrange(size := rng.randint(2, 4)), size, dims)
    assert_identical(streamer.load(folder, shard=shard), pieces_of(expected, shard))


@pytest.mark.parametrize("seed", range(2 * len(MESHES)))
def test_like_dcp_load(tmp_path, seed):
    rng, mesh = random.Random(seed), MESHES[seed % len(MESHES)]
    options = [{}, {"thread_count": 3}, {"single_file_per_rank": False}][seed % 3]
    options |= with_zstd() if seed % 5 == 4 and torch.__version__ >= (2, 9) else {}
    save(state := random_state(rng, mesh), mesh, folder := tmp_path / "in", **options)
    expected = torch_load(dcp.FileSystemReader(folder))
    assert_identical(expected, wholes(state))
    require_like_torch(rng, folder, expected)
    assert_identical(streamer.load(folder, verify=True), expected)
    assert streamer.convert(folder, tmp_path / "out.safetensors").verified
    assert_identical(load_file(tmp_path / "out.safetensors"), expected)


@later_torch
@pytest.mark.parametrize("seed", range(len(MESHES)))
def test_rank_files_like_dcp_load(tmp_path, seed):
    rng, mesh = random.Random(seed), MESHES[seed]
    state = random_state(rng, mesh, flat=True)
    for it in state.values():  # safetensors refuses a column piece, which is a strided view.
        if isinstance(it, Cut):
            it.on = lambda mesh, on=it.on: on(mesh).contiguous()
    numbers = {name: 1 + n % 3 for n, name in enumerate(state)} if seed % 2 else None
    save_rank_files(state, mesh, tmp_path, fqn_to_index_mapping=numbers)
    expected = torch_load(dcp.HuggingFaceStorageReader(str(tmp_path)))
    assert_identical(expected, wholes(state))
    with pytest.warns(StreamerWarning, match=r"whole only if (one|\d) ranks? saved"):
        require_like_torch(rng, tmp_path, expected)


@later_torch
@pytest.mark.parametrize("mesh", [(1,), (9,), (2, 2)])
def test_ranks_that_each_wrote_their_metadata(tmp_path, origin, mesh):
    state = random_state(rng := random.Random(0), mesh)
    save_apart(lambda rank: state | {f"own{rank}": torch.tensor(rank)}, mesh, tmp_path)
    ranks = len(list(tmp_path.glob("__*.metadata")))
    expected = wholes(state) | {f"own{rank}": torch.tensor(rank) for rank in range(ranks)}
    require_like_torch(rng, tmp_path, expected)
    for source in (origin.url, tmp_path / f"__{ranks - 1}.metadata", sorted(tmp_path.iterdir())):
        assert_identical(streamer.load(source, verify=True), expected)


def test_however_it_is_named(run, served):
    (folder, expected), (_, url) = run, served
    names = [".metadata", "__1_0.distcp"]
    for source in (*(folder / it for it in names), sorted(folder.iterdir())):
        assert_identical(streamer.load(source), expected)
    for source in (url, f"{url}/", *(f"{url}/{it}" for it in names)):
        assert_identical(streamer.load(source), expected)


def test_from_s3(run, minio):
    assert_identical(streamer.load(minio.upload(run[0], "distributed")), run[1])


@pytest.mark.parametrize("compressed", [False, pytest.param(True, marks=later_torch)])
def test_a_server_without_ranges_is_read_in_few_passes(tmp_path, origin, compressed):
    state = rows(small_model(layers=6))
    save(state, (2,), tmp_path, **with_zstd() if compressed else {})

    def whole_file(answer):
        if answer.status == 206:
            answer.status, answer.body = 200, (tmp_path / answer.path[1:]).read_bytes()
            del answer.headers["Content-Range"]

    origin.meddle = whole_file
    assert_identical(streamer.load(origin.url), wholes(state))
    assert sum(it.path == "/__1_0.distcp" for it in origin.answers) <= 4


def test_include_reads_nothing_of_the_optimiser(run, served):
    (folder, expected), (origin, url) = run, served
    assert_identical(streamer.load(url, include=["model.*"]), of_model(expected))
    unwanted = [
        it
        for index, it in dcp.FileSystemReader(folder).read_metadata().storage_data.items()
        if index.fqn.startswith("optimizer.state.")
    ]
    for answer in origin.answers:
        for it in unwanted if answer.start else ():  # Opening a file reads its first 64 KiB.
            apart = (
                answer.start + len(answer.body) <= it.offset
                or it.offset + it.length <= answer.start
            )
            assert apart or not answer.path.endswith(it.relative_path)
    with pytest.raises(OptionError, match=r"matches no tensor.*'model\.steps'"):
        streamer.load(url, include=["layers.*"])


def test_files_of_the_optimiser_alone_are_not_opened(tmp_path, origin):
    state = {"model": rows({"w": torch.ones(4, 2)}), "optimizer": rows({"w": torch.zeros(4, 2)})}
    save(state, (2,), tmp_path, single_file_per_rank=False)
    for source in (origin.url, tmp_path):
        assert_identical(streamer.load(source, exclude=["optimizer.*"]), of_model(wholes(state)))
    assert len({it.path for it in origin.answers if it.path.endswith(".distcp")}) == 2


@pytest.mark.parametrize("size", [2, 4])
def test_each_rank_reads_about_its_own_bytes(run, served, size):
    (_, expected), (origin, url) = run, served
    for rank in range(size):
        origin.answers.clear()
        shard = streamer.Shard(rank, size, {"*.weight": 0, "*.gate": 0})
        got = streamer.load(url, shard=shard)
        assert_identical(got, pieces_of(expected, shard))
        # Besides them: the first 64 KiB of each file, the pieces' headers, and small pieces again.
        assert origin.served < sum(it.nbytes for it in got.values()) + 450 * KiB


def test_small_pieces_share_requests(tmp_path, origin):
    state = rows({f"t{n}": random_tensor((64, 64), torch.float32, n) for n in range(150)})
    save(state, (2,), tmp_path)
    assert_identical(streamer.load(f"{origin.url}/.metadata"), wholes(state))
    assert len(origin.answers) < 20


@pytest.mark.parametrize("dim", [0, 1])
def test_a_stream_yields_before_it_has_read_much(tmp_path, dim):
    state = {f"t{n}": Cut(random_tensor((1024, 4096), torch.uint8, n), dim) for n in range(8)}
    save(state, (2,), tmp_path)
    with start_origin(tmp_path) as origin:
        stream = streamer.stream(origin.url, config=streamer.Config(staging_bytes=2 * MiB))
        first = dict([next(stream)])
        assert origin.served < 12 * MiB  # In the files' order, no tensor is whole before 18.
        assert_identical(first | dict(stream), wholes(state))


def test_inspect_verify_open_and_mmap(run):
    folder, expected = run
    found, verified = streamer.inspect(folder), streamer.verify(folder)
    assert (found.format, len(found.files)) == ("torch-distributed", 4)
    assert {n: (it.dtype, it.shape, it.tied_to) for n, it in found.tensors.items()} == {
        name: (it.dtype, it.shape, None) for name, it in expected.items()
    }
    assert found.bytes == sum(it.nbytes for it in expected.values())
    assert Path(found.tensors["model.columns"].file).name == "__0_0.distcp"
    assert verified.checksums == {"CRC-32": 3 * (len(expected) - 2) + 2} and not verified.unchecked
    name, slices = "model.layers.1.weight", (slice(100, 400, 7), slice(3, 90))
    with streamer.open(folder) as checkpoint:
        [part] = checkpoint.read([streamer.Read(name, slices=slices)])
    assert_identical({name: part}, {name: expected[name][slices]})
    assert_identical(streamer.load(folder, mmap=True), expected)


def test_convert_to_shards(run, tmp_path):
    config = streamer.Config(staging_bytes=256 * KiB)  # A quarter of one tensor.
    streamer.convert(run[0], f"{tmp_path}/", include=["model.*"], shard_bytes="2M", config=config)
    shards = sorted(tmp_path.glob("model-*.safetensors"))
    got = {name: it for shard in shards for name, it in load_file(shard).items()}
    assert len(shards) > 1
    assert_identical(got, of_model(run[1]))


@later_torch
def test_converted_rank_files_are_no_longer_pieces(tmp_path):
    save_rank_files(state := rows(small_model(layers=1)), (3,), tmp_path / "in")
    with pytest.warns(StreamerWarning, match="only if 3 ranks saved it"):
        streamer.convert(tmp_path / "in", out := tmp_path / "out.safetensors", verify=False)
    assert_identical(load_file(out), wholes(state))
    with safe_open(out, "pt") as file:
        assert "DCP_SHARDING_INFO" not in file.metadata()


def test_the_disk_cache(run, served, tmp_path):
    (_, expected), (origin, url) = run, served
    config = streamer.Config(cache_dir=tmp_path, retries=0)
    streamer.load(url, config=config)
    origin.meddle = lambda answer: answer.refuse(503)
    with pytest.warns(StreamerWarning, match="is down"):
        assert_identical(streamer.load(url, config=config), expected)


def test_the_daemon(run, served, client):
    (folder, expected), (_, url) = run, served
    assert client.load(url, name="all", verify=True).verified
    assert_identical(client.attach("all"), expected)
    assert_identical(streamer.load(folder, include=["model.*"], via=client), of_model(expected))


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("kind", ["distcp", "apart", "rank files"])
def test_a_copy_of_its_folder_and_a_stand_in(tmp_path, origin, client, listed, kind):
    if kind != "distcp" and torch.__version__ < (2, 9):
        pytest.skip("needs a later torch")
    folder, state = tmp_path / "step", rows(small_model(layers=1))
    if kind == "distcp":
        save(state, (2,), folder, single_file_per_rank=False)
    elif kind == "apart":
        save_apart(lambda _: state, (2,), folder)
    else:
        save_rank_files(state, (2,), folder)
    (folder / "config.json").write_text("{}")
    source, expected = str(folder) if listed else f"{origin.url}/step", wholes(state)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(no checksums|cannot be listed)")
        warnings.filterwarnings("ignore", ".*number of ranks")
        copy = streamer.download(source, tmp_path / "copy", verify=True)
        assert sorted(os.listdir(copy)) == sorted(os.listdir(folder))
        assert_identical(streamer.load(copy), expected)
        stand_in = streamer.model_folder(source)
        assert sorted(it.name for it in Path(stand_in).glob("[!.]*")) == STANDING_IN or listed
        assert_identical(streamer.load(stand_in), expected)
        assert list(streamer.load(stand_in, include=["mask"])) == ["mask"]
        client.load(source, name="m", exclude=["mask"])
    del expected["mask"]
    assert_identical(streamer.load("streamer://m", via=client), expected)
    assert_identical(streamer.load(streamer.model_folder("streamer://m", via=client)), expected)


@pytest.mark.parametrize("compressed", [False, pytest.param(True, marks=later_torch)])
@pytest.mark.parametrize("dim", [0, 1])
def test_damage_is_found_in_the_file_that_has_it(tmp_path, dim, compressed):
    state = {"w": Cut(random_tensor((300, 400), torch.float32), dim)}
    folder = save(state, (3,), tmp_path / "in", **with_zstd() if compressed else {})
    data = bytearray((folder / "__2_0.distcp").read_bytes())
    data[-5000] ^= 1
    (folder / "__2_0.distcp").write_bytes(data)
    for call in (
        lambda: streamer.verify(folder),
        lambda: streamer.load(folder, verify=True),
        lambda: streamer.convert(folder, tmp_path / "out.safetensors"),
    ):
        with pytest.raises(IntegrityError, match=r"__2_0\.distcp: the piece of 'w' at .* CRC-32"):
            call()


def test_a_stores_digests_cover_the_very_bytes_that_are_loaded(run, monkeypatch):
    folder, expected = run
    digests = {str(it): hashlib.sha256(it.read_bytes()).digest() for it in folder.iterdir()}
    monkeypatch.setattr(FileSource, "sha256", property(lambda file: digests[file.name]))
    reports = []
    assert_identical(streamer.load(folder, verify=True, progress=reports.append), expected)
    assert reports[-1].read_bytes <= sum(it.stat().st_size for it in folder.iterdir())


def test_layouts_that_only_a_pieces_own_pickle_tells(tmp_path):
    square, image = torch.arange(16.0).view(4, 4), torch.randn(2, 3, 4, 5)
    state = {
        "square": square,
        "turned": square.T,
        "channels": image.to(memory_format=torch.channels_last),
        "conjugated": torch.complex(square, square + 1).conj(),
        "fp8": square.to(torch.float8_e4m3fn),
        "deep": torch.ones([1] * 40 + [2]),
    }
    dcp.save(state, checkpoint_id=tmp_path)
    assert_identical(
        streamer.load(tmp_path, verify=True), torch_load(dcp.FileSystemReader(tmp_path))
    )


@later_torch
def test_torchs_settings_for_saving(tmp_path):
    from torch.utils.serialization import config

    with config.patch({"save.compute_crc32": False, "save.storage_alignment": 4096}):
        save(state := rows(small_model(layers=1)), (2,), tmp_path)
    with pytest.warns(StreamerWarning, match="carries no checksums"):
        assert_identical(streamer.load(tmp_path, verify=True), wholes(state))


@pytest.mark.parametrize("scale", [None, torch.tensor(2.0)])
def test_weights_that_were_trained_with_float8_all_gather(tmp_path, scale):
    float8 = pytest.importorskip("torchao.float8.fsdp_utils")
    weight = torch.randn(16, 32)
    wrapped = float8.WeightWithDynamicFloat8CastTensor(
        weight, float8.LinearMMConfig(), torch.float8_e4m3fn, scale
    )
    save({"w": wrapped}, (1,), tmp_path)
    assert type(wrapped).__name__.encode() in (tmp_path / "__0_0.distcp").read_bytes()
    assert_identical(torch_load(dcp.FileSystemReader(tmp_path)), {"w": weight})
    assert_identical(streamer.load(tmp_path, verify=True), {"w": weight})


def test_values_that_are_not_tensors(tmp_path):
    state = {"w": torch.ones(2), "pair": (torch.ones(MiB), 1), "step": 3}
    dcp.async_save(state, checkpoint_id=tmp_path).result()
    with pytest.warns(StreamerWarning, match="left out with any tensors in them: 'pair'"):
        assert list(streamer.load(tmp_path)) == ["w"]
    assert list(streamer.load(tmp_path, exclude=["pair"])) == ["w"]


def test_a_tensor_that_cannot_be_read_matters_only_if_it_is_wanted(tmp_path):
    from torch.testing._internal.two_tensor import TwoTensor

    dcp.save(
        {"w": torch.ones(2), "two": TwoTensor(torch.ones(2), torch.ones(2))}, checkpoint_id=tmp_path
    )
    with pytest.raises(FormatError, match=r"'two' is not a dense tensor.*TwoTensor"):
        streamer.load(tmp_path)
    with streamer.open(tmp_path) as checkpoint:
        assert checkpoint.read(["w"])[0].tolist() == [1, 1]
