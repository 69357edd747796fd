"""A distributed checkpoint that is incomplete, damaged or too large is refused by its cause."""

import os
import pickle
import random
import shutil
import warnings
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

import streamer
from streamer.errors import FormatError, IntegrityError, NotFoundError, StreamerWarning
from streamer.formats.distributed import metadata as parser
from tests.formats.distributed import (
    Cut,
    edited,
    rows,
    save,
    save_apart,
    save_rank_files,
    seed_checkpoint,
    wholes,
)
from tests.formats.mutation import mutate
from tests.rigs.tensors import assert_identical, write

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore:Detected an existing"
)
later_torch = pytest.mark.skipif(torch.__version__ < (2, 9), reason="needs a later torch")

STATE = rows({"w": torch.arange(24.0).view(6, 4), "b": torch.arange(6)})
SECOND = MetadataIndex("w", [2, 0])
UNFINISHED = "whose save never finished: "


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save(STATE, (3,), tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path, dirs_exist_ok=True)


def refused(source, message, kind=FormatError):
    with pytest.raises(kind, match=message):
        streamer.load(source)


def only_w_is_refused(folder, message):
    refused(folder, f"'w' {message}")
    assert_identical(streamer.load(folder, exclude=["w"]), {"b": STATE["b"].whole})


def test_a_hole(folder):
    with edited(folder) as metadata:
        del metadata.state_dict_metadata["w"].chunks[1]
    only_w_is_refused(folder, "has pieces that leave a hole: they hold 16 of its 24 elements")


def test_an_overlap(folder):
    with edited(folder) as metadata:
        metadata.state_dict_metadata["w"].chunks[1].offsets = torch.Size([1, 0])
        metadata.storage_data[MetadataIndex("w", [1, 0])] = metadata.storage_data.pop(SECOND)
    only_w_is_refused(folder, "has pieces that overlap")


def test_a_piece_with_no_place(folder):
    with edited(folder) as metadata:
        metadata.storage_data[MetadataIndex("other")] = metadata.storage_data.pop(SECOND)
    only_w_is_refused(folder, r"lacks its piece at \[2, 0\]")


@pytest.mark.parametrize("names", [["stream.rot13/1"], ["stream.zstd/2"], ["stream.zstd/1", "aes"]])
def test_an_unknown_extension(folder, names):
    with edited(folder) as metadata:
        metadata.storage_data[SECOND].transform_descriptors = names
    only_w_is_refused(folder, f"is stored with the extension .*'{names[-1]}', and only")


def test_an_unknown_dtype_or_version(folder):
    data = (folder / ".metadata").read_bytes()
    (folder / ".metadata").write_bytes(data.replace(b"float32", b"float33"))
    only_w_is_refused(folder, "has the unknown dtype 'torch.float33'")
    (folder / ".metadata").write_bytes(data)
    with edited(folder) as metadata:
        metadata.version = "2.0.0"
    refused(folder, "has the version '2.0.0'")


@pytest.mark.parametrize(
    "change, message",
    [
        ({"offset": 5}, "two items in the same bytes of '__1_0.distcp'"),
        ({"relative_path": "../__1_0.distcp"}, "must lie within its folder"),
        ({"offset": -1}, "no offset and length"),
    ],
)
def test_a_wrong_place(folder, change, message):
    with edited(folder) as metadata:
        metadata.storage_data[SECOND] = replace(metadata.storage_data[SECOND], **change)
    refused(folder, message)


def test_a_file_that_is_missing_short_long_or_unwritten(folder):
    data = (file := folder / "__1_0.distcp").read_bytes()
    for wrong, message in [
        (data[:-1], "is truncated or unfinished"),
        (b"", "is truncated or unfinished"),
        (data + data, "is of another save"),
        (bytes(len(data)), r"the piece of 'w' at \[2, 0\] is not valid"),
        (data[:-500] + bytes(500), r"the piece of 'b' at \[2\] is not valid"),
    ]:
        file.write_bytes(wrong)
        refused(folder, rf"__1_0\.distcp:? {message}")
    file.unlink()
    refused(folder, r"do not exist: '__1_0\.distcp'", NotFoundError)


def test_a_piece_of_another_save_that_has_the_same_size(folder, tmp_path_factory):
    other = save(STATE | {"w": Cut(torch.zeros(12, 2), 0)}, (3,), tmp_path_factory.mktemp("other"))
    shutil.copy(other / "__1_0.distcp", folder)
    refused(folder, r"it is float32 \[4, 2\], and the metadata says float32 \[2, 4\]")


def test_a_save_that_never_finished(folder, origin):
    temporary = shutil.copy(folder / ".metadata", folder / ".metadata.tmp")
    for source in (folder, origin.url, temporary):
        refused(source, f"{UNFINISHED}'.metadata.tmp' was never renamed")
    (folder / ".metadata").unlink()
    torch.save({"best": torch.ones(1)}, folder / "meta.pt")
    for source in (folder, origin.url, folder / "__0_0.distcp"):
        refused(source, f"{UNFINISHED}it has '__0_0.distcp' but not the hidden file '.metadata'")
    (folder / ".metadata").write_bytes(temporary.read_bytes()[:-40])
    temporary.unlink()
    refused(folder, "it is truncated")


@later_torch
def test_ranks_that_saved_apart(tmp_path, origin):
    save_apart(lambda rank: STATE | {"seed": torch.tensor(rank)}, (3,), tmp_path)
    refused(tmp_path, r"'seed' has different values at \[\] in .*__0_0.* and .*__1_0")
    assert_identical(streamer.load(tmp_path, exclude=["seed"]), wholes(STATE))
    for rank, message in [(2, "it has '__2_0.distcp', but not"), (0, "it has '__0_0.distcp' but")]:
        (tmp_path / f"__{rank}.metadata").unlink()
        refused(origin.url, UNFINISHED + message)
    refused(tmp_path, f"{UNFINISHED}it lacks '__0.metadata'")


@later_torch
def test_safetensors_within_distcp_files(tmp_path):
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    save(STATE, (2,), tmp_path, serialization_format=SerializationFormat.SAFETENSORS)
    refused(tmp_path, "SerializationFormat.SAFETENSORS")


@later_torch
def test_rank_files_that_are_missing(tmp_path, origin):
    save_rank_files(STATE, (3,), tmp_path, fqn_to_index_mapping={"w": 1, "b": 2})
    files = sorted(tmp_path.iterdir())
    for source in (tmp_path, files, files[3], f"{origin.url}/{files[3].name}"):
        with pytest.warns(StreamerWarning, match="whole only if 3 ranks saved it; check"):
            assert_identical(streamer.load(source), wholes(STATE))
    alone = shutil.copy(files[2], tmp_path / "alone.bin")
    refused(alone, "'w' has pieces that leave a hole")
    alone.unlink()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*had nothing to write to 'shard-0000[23]")
        for file, message in [(4, f"lacks its piece in '{files[4].name}'"), (2, "has .* a hole")]:
            data = files[file].read_bytes()
            files[file].unlink()
            only_w_is_refused(tmp_path, message)
            files[file].write_bytes(data)


@later_torch
def test_a_missing_rank_that_had_only_whole_tensors(tmp_path):
    save_rank_files({name: torch.ones(9) for name in "abc"}, (3,), tmp_path)
    next(tmp_path.glob("shard-00002-*")).unlink()
    with pytest.warns(StreamerWarning, match="no file shard-00002-.*tensors may be missing"):
        assert len(streamer.load(tmp_path)) == 2


def test_nothing_in_the_metadata_is_run(folder):
    class Touch:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    with edited(folder) as metadata:
        metadata.planner_data = Touch()
    assert_identical(streamer.load(folder), wholes(STATE))
    assert not (folder / "ran").exists()


def test_what_trainers_put_beside_it(original, tmp_path, origin):
    expected = wholes(STATE)
    for name in ("step-10", "step-20", "last.ckpt"):
        folder = shutil.copytree(original, tmp_path / "run" / name)
    refused(tmp_path / "run", "its folders: 'last.ckpt/', 'step-10/', 'step-20/'", NotFoundError)
    for name in ("meta.pt", "common.pt"):
        torch.save({"best": torch.ones(1)}, folder / name)
    shutil.copy(folder / "__0_0.distcp", folder / "__7_0.distcp")  # Of an earlier, larger run.
    for source in (folder, f"{origin.url}/run/last.ckpt"):
        assert_identical(streamer.load(source), expected)
    torch.save(exported := {"x": torch.ones(1)}, folder / "ema.pt")
    with pytest.warns(StreamerWarning, match="left out: 'ema.pt'"):
        assert_identical(streamer.load(folder), expected)
    write(exported, tmp_path / "run/step-10/model.safetensors")
    with pytest.warns(StreamerWarning, match="is a part of a torch distributed checkpoint; name"):
        assert_identical(streamer.load(tmp_path / "run/step-10"), exported)


def test_limits(folder, monkeypatch):
    valid = (file := folder / ".metadata").read_bytes()
    os.truncate(file, (256 << 20) + 1)
    refused(folder, "its size is 268435457, above the limit")
    file.write_bytes(valid)
    with edited(folder) as metadata:  # Checking so many corners would never end.
        corner = torch.Size([0] * 50)
        metadata.storage_data[MetadataIndex("w", corner)] = metadata.storage_data.pop(SECOND)
        w = metadata.state_dict_metadata["w"]
        w.size, w.chunks = (
            torch.Size([2] * 50),
            [ChunkStorageMetadata(corner, torch.Size([1] * 50))],
        )
    only_w_is_refused(folder, "is cut along 50 dimensions, above the limit of 6")
    with edited(folder) as metadata:  # Each of these refers to the one list.
        w.chunks *= 200_000
        metadata.state_dict_metadata = {f"w{n}": w for n in range(1000)}
    refused(folder, "opcode count is above the limit")
    file.write_bytes(valid)
    monkeypatch.setattr(parser, "MAX_PIECES", 5)
    refused(folder, "its count of pieces is above the limit of 5")


def test_another_pickle_of_the_same_module(tmp_path):
    (tmp_path / "x.bin").write_bytes(pickle.dumps(dcp.Metadata({})))
    refused(tmp_path / "x.bin", "it has no storage_data")


@pytest.mark.parametrize("kind", ["metadata", "distcp", "zstd", "rank-file"])
def test_mutants_load_or_are_refused(tmp_path, kind):
    if kind in ("zstd", "rank-file") and torch.__version__ < (2, 9):
        pytest.skip("needs a later torch")
    file, expected = seed_checkpoint(kind, tmp_path)
    valid, generator, loaded = file.read_bytes(), random.Random(kind), 0
    for _ in range(60):
        file.write_bytes(mutate(valid, generator))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                got = streamer.load(tmp_path, verify=True)
            except (FormatError, IntegrityError, NotFoundError):
                continue
        loaded += 1
        assert sum(it.nbytes for it in got.values()) < 100_000
        if kind in ("distcp", "zstd"):  # These have a checksum for all that matters.
            assert_identical(got, expected)
    assert 0 < loaded < 60
