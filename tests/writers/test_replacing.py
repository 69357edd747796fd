"""Shards, and what a failure or a crash leaves on disk."""

import errno
import itertools
import json
import os
import shutil
import threading
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file

import streamer
from streamer.errors import DeadlineError, OptionError, StreamerWarning
from tests.rigs.processes import run_python
from tests.rigs.tensors import assert_identical, small_model, write_sharded
from tests.writers.readers import each_format, read

OLD, NEW = small_model(1, layers=2, width=64), small_model(2, layers=2, width=64)
SHARD = 30_000


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def listed(folder):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    return sorted(set(index["weight_map"].values()))


def fail_at(monkeypatch, name, count, error):
    real, calls = getattr(os, name), itertools.count()

    def faulty(*arguments, **options):
        if next(calls) == count:
            raise error
        return real(*arguments, **options)

    monkeypatch.setattr(os, name, faulty)


def test_shards_keep_to_their_size(tmp_path):
    streamer.save(NEW, tmp_path / "out", shard_bytes="10k", metadata={"a": "b"})
    names = listed(tmp_path / "out")
    assert names == [f"model-{n + 1:05}-of-{len(names):05}.safetensors" for n in range(len(names))]
    shards = [load_file(tmp_path / "out" / name) for name in names]
    assert all(len(s) == 1 or sum(t.nbytes for t in s.values()) <= 10_000 for s in shards)
    assert_identical({name: t for shard in shards for name, t in shard.items()}, NEW)
    assert_identical(streamer.load(tmp_path / "out", verify=True), NEW)
    assert streamer.inspect(tmp_path / "out").metadata == {"a": "b"}


def test_transformers_opens_a_sharded_folder(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    LlamaForCausalLM(config).save_pretrained(tmp_path)
    for _ in range(2):  # Over a single file, and then over shards.
        state = LlamaForCausalLM(config).state_dict()
        streamer.save(state, tmp_path, shard_bytes=SHARD)
        assert len(listed(tmp_path)) > 2
        assert_identical(LlamaForCausalLM.from_pretrained(tmp_path).state_dict(), state)


@pytest.mark.parametrize("shard_bytes", [None, SHARD])
@pytest.mark.parametrize("text", ["[]", "null", "7", '"a"', "", '{"weight_map": [1]}'])
@pytest.mark.filterwarnings("error::streamer.errors.StreamerWarning")
def test_a_damaged_index_is_replaced(tmp_path, text, shard_bytes):
    streamer.save(OLD, tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(text)
    streamer.save(NEW, tmp_path, shard_bytes=shard_bytes)
    assert_identical(streamer.load(tmp_path), NEW)


def test_replacing_retires_only_the_old_checkpoint(tmp_path):
    index = write_sharded(OLD, tmp_path)
    weight_map = json.loads(index.read_text())["weight_map"] | {"other": "adapter.safetensors"}
    index.write_text(json.dumps({"weight_map": weight_map}))
    others = ["adapter.safetensors", "model.fp16-00001-of-00001.safetensors"]
    for name in others:
        (tmp_path / name).touch()
    streamer.save(NEW, tmp_path, shard_bytes=SHARD)
    assert sorted(os.listdir(tmp_path)) == sorted([*others, index.name, *listed(tmp_path)])
    streamer.save(OLD, tmp_path)
    assert sorted(os.listdir(tmp_path)) == sorted([*others, "model.safetensors"])
    assert_identical(streamer.load(tmp_path), OLD)


@each_format
@pytest.mark.parametrize(
    ("call", "count", "code", "kind"),
    [
        ("pwrite", 3, errno.ENOSPC, streamer.BudgetError),
        ("fsync", 0, errno.EIO, streamer.SourceError),
        ("replace", 0, errno.EACCES, streamer.SourceError),
    ],
)
def test_a_failure_leaves_the_old_file(tmp_path, monkeypatch, suffix, call, count, code, kind):
    path = tmp_path / f"m{suffix}"
    streamer.save(OLD, path)
    before = contents(tmp_path), threading.active_count(), psutil.Process().num_fds()
    fail_at(monkeypatch, call, count, OSError(code, os.strerror(code)))
    with pytest.raises(kind, match=f"{path.name}: {os.strerror(code)}"):
        streamer.save(NEW, path)
    assert (contents(tmp_path), threading.active_count(), psutil.Process().num_fds()) == before


@pytest.mark.parametrize(("call", "count"), [("pwrite", 8), ("fsync", 2), ("replace", 1)])
def test_a_failure_leaves_the_old_shards(tmp_path, monkeypatch, call, count):
    streamer.save(OLD, tmp_path, shard_bytes=SHARD)
    before = contents(tmp_path)
    fail_at(monkeypatch, call, count, OSError(errno.EIO, "broken"))
    with pytest.raises(streamer.SourceError):
        streamer.save(NEW, tmp_path, shard_bytes=SHARD)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("old_shards", [None, SHARD])
@pytest.mark.parametrize("new_shards", [None, SHARD])
@pytest.mark.filterwarnings("ignore:.*which is read, and the shards")
def test_every_state_on_the_way_is_one_whole_checkpoint(
    tmp_path, monkeypatch, old_shards, new_shards
):
    """A crash leaves the folder as it was between two system calls."""
    folder, states = tmp_path / "model", []
    folder.mkdir()
    streamer.save(OLD, folder, shard_bytes=old_shards)

    def photographed(real):
        def call(*arguments, **options):
            states.append(shutil.copytree(folder, tmp_path / str(len(states))))
            return real(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("fsync", "link", "replace", "unlink"):
            patch.setattr(os, name, photographed(getattr(os, name)))
        streamer.save(NEW, folder, shard_bytes=new_shards)
    steps = []
    for state in [*states, folder]:
        got = streamer.load(state, verify=True)
        steps.append(int(got["steps"]))
        assert_identical(got, {1: OLD, 2: NEW}[steps[-1]])
    assert (steps[0], steps[-1]) == (1, 2) and steps == sorted(steps)


def test_a_killed_process_leaves_the_old_file_and_no_other(tmp_path):
    streamer.save(OLD, tmp_path / "m.pt")
    before = contents(tmp_path)
    script = """
        import os, sys, torch, streamer
        os.fsync = lambda fd: print("written", flush=True) or os._exit(0)
        streamer.save({"a": torch.ones(1000)}, sys.argv[1])
    """
    assert run_python(script, tmp_path / "m.pt") == "written\n"
    assert contents(tmp_path) == before


def test_a_deadline_ends_a_save(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "pwrite", lambda fd, data, offset: time.sleep(0.01) or len(data))
    config = streamer.Config(deadline=0.2, staging_bytes=8192)
    with pytest.raises(DeadlineError):
        streamer.save({"a": torch.ones(1).expand(1 << 26)}, tmp_path / "m.pt", config=config)
    assert not os.listdir(tmp_path)


def test_short_writes_and_no_nameless_files(tmp_path, monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, data, offset: pwrite(fd, data[:999], offset))
    monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # Refused, as on NFS.
    streamer.save(NEW, tmp_path / "m.pt")
    assert os.listdir(tmp_path) == ["m.pt"]
    assert_identical(read(tmp_path / "m.pt"), NEW)


def test_more_than_the_disk_holds_is_refused_up_front(tmp_path):
    with pytest.raises(streamer.BudgetError, match=r"needs \d+ bytes"):
        streamer.save({"a": torch.ones(1).expand(1 << 50)}, tmp_path / "m.safetensors")
    assert not os.listdir(tmp_path)


def test_permissions_are_kept_and_a_link_is_replaced(tmp_path):
    blob, link = tmp_path / "blob.pt", tmp_path / "m.pt"
    streamer.save(OLD, blob)
    (tmp_path / "plain").touch()
    assert blob.stat().st_mode == (tmp_path / "plain").stat().st_mode
    blob.chmod(0o600)
    link.symlink_to(blob)
    streamer.save(NEW, link)
    assert link.lstat().st_mode == blob.stat().st_mode
    assert_identical(read(blob), OLD)
    assert_identical(read(link), NEW)


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "m.pt")
    with pytest.raises(OptionError, match="not a regular file"):
        streamer.save(NEW, tmp_path / "m.pt")


def test_saving_over_the_file_that_the_tensors_map(checkpoint, tensors):
    mapped = streamer.load(checkpoint, mmap=True)
    streamer.save(mapped, checkpoint)
    assert_identical(read(checkpoint), tensors)
    assert_identical(mapped, tensors)


@pytest.mark.filterwarnings("error::streamer.errors.StreamerWarning")
def test_a_save_that_older_weights_hide_says_so(tmp_path):
    streamer.save(OLD, tmp_path, format="pt")
    streamer.save(OLD, tmp_path)
    with pytest.warns(StreamerWarning, match=r"its folder will read .*/model\.safetensors;"):
        streamer.save(NEW, tmp_path, format="pt")
    assert_identical(streamer.load(tmp_path / "pytorch_model.bin"), NEW)


@pytest.mark.filterwarnings("error::streamer.errors.StreamerWarning")
@pytest.mark.parametrize("shard_bytes", [None, 10_000])
def test_so_does_one_that_the_config_hides(tmp_path, shard_bytes):
    streamer.save(OLD, tmp_path / "old.safetensors")
    streamer.save(NEW, tmp_path, shard_bytes=shard_bytes)
    (tmp_path / "config.json").write_text('{"transformers_weights": "old.safetensors"}')
    with pytest.warns(StreamerWarning, match=r"its folder will read .*/old\.safetensors;"):
        streamer.save(NEW, tmp_path, shard_bytes=shard_bytes)
