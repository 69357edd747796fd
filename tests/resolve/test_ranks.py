"""Checkpoints that were saved rank by rank never pass for whole ones."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

import streamer
from streamer.errors import StreamerError, StreamerWarning
from tests.rigs.tensors import assert_identical, write

pytestmark = pytest.mark.filterwarnings(
    "error::streamer.errors.StreamerWarning", "ignore:torch.distributed is disabled"
)
needs_writer = pytest.mark.skipif(torch.__version__ < (2, 9), reason="needs a later torch")

WHOLE = torch.arange(24.0).view(6, 4)


def save_ranks(folder, *ranks):
    """What torch writes for ranks that each hold `(name, first row, rows)` of `WHOLE`."""
    plans = []
    for name, first, rows in ranks:
        chunk = ChunkStorageMetadata(torch.Size([first, 0]), torch.Size([rows, 4]))
        data = TensorWriteData(chunk, TensorProperties(WHOLE.dtype), WHOLE.shape)
        item = WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data)
        plans.append(dcp.SavePlan([item]))
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    for plan, (_, first, rows) in zip(writer.prepare_global_plan(plans), ranks, strict=True):
        piece = WHOLE[first : first + rows].clone()
        writer.write_data(plan, SimpleNamespace(resolve_data=lambda _, it=piece: it)).wait()
    return sorted(folder.glob("*.safetensors"))


@needs_writer
def test_pieces_are_joined_however_they_are_named(tmp_path, origin):
    files = save_ranks(tmp_path, ("w", 0, 3), ("w", 3, 3))
    urls = [f"{origin.url}/{file.name}" for file in files]
    for source in (tmp_path, files, *files, origin.url, *urls):
        with pytest.warns(StreamerWarning, match="whole only if 2 ranks saved it"):
            assert_identical(streamer.load(source), {"w": WHOLE})
    files[1].unlink()
    with pytest.warns(StreamerWarning, match="whole only if one rank saved them"):
        streamer.load(tmp_path)


@needs_writer
def test_ranks_that_saved_whole_tensors_load(tmp_path, origin):
    files = save_ranks(tmp_path, ("a", 0, 6), ("b", 0, 6))
    for source in (files, tmp_path, origin.url):
        assert_identical(streamer.load(source), {"a": WHOLE, "b": WHOLE})
    assert_identical(streamer.load(files[0]), {"a": WHOLE})


@needs_writer
@pytest.mark.parametrize("distributed", [False, True])
def test_so_do_consolidated_files(tmp_path, distributed):
    options = {"save_distributed": distributed, "enable_consolidation": distributed}
    dcp.save({"w": WHOLE}, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path), **options))
    assert_identical(streamer.load(tmp_path), {"w": WHOLE})


@pytest.mark.parametrize(
    "names, message",
    [
        ("mp_rank_00_model_states.pt mp_rank_01_model_states.pt", "Megatron or DeepSpeed"),
        ("mp_rank_00/model_optim_rng.pt mp_rank_01/model_optim_rng.pt", "Megatron"),
        ("zero_pp_rank_0_model_states.pt zero_pp_rank_1_model_states.pt", "zero_to_fp32"),
        ("global_step5/mp_rank_00_model_states.pt zero_to_fp32.py", "zero_to_fp32"),
        ("model_world_size_2_rank_0.pt model_world_size_2_rank_1.pt", "one rank's part"),
        ("consolidated.00.pth consolidated.01.pth", "one rank's part"),
        ("model-rank-0-part-0.safetensors model-rank-1-part-0.safetensors", "one rank's part"),
        ("lora_rank16.pt lora_rank32.pt", "several sets of weights"),
    ],
)
def test_a_folder_of_ranks_says_so(tmp_path, names, message):
    for name in names.split():
        write({"w": WHOLE}, tmp_path / name)
    with pytest.raises(StreamerError, match=message):
        streamer.load(tmp_path)


@pytest.mark.parametrize(
    "name, message",
    [("consolidated.01.pth", "one rank's part"), ("zero_pp_rank_0_model_states.pt", "DeepSpeed")],
)
def test_so_does_one_ranks_file_alone(tmp_path, name, message):
    torch.save({"w": WHOLE}, tmp_path / name)
    with pytest.warns(StreamerWarning, match=message):
        assert_identical(streamer.load(tmp_path), {"w": WHOLE})
