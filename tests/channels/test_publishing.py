import json
import multiprocessing
import shutil
import time
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

import streamer
from streamer import Publisher
from streamer.formats.safetensors.header import TORCH_NAMES
from streamer.runtime.job import Job
from streamer.sources import locate
from streamer.writers.publishing import bucket, stores, targets
from tests.rigs.tensors import assert_identical, random_tensor, small_model, write

from .rig import folder_of, nbytes, newest, publish_steps, size_of, stepped


def assert_has(channel, versions):
    for version, tensors in versions.items():
        assert_identical(streamer.load(channel, version=version), tensors)
    assert_identical(streamer.load(channel), versions[max(versions)])


def test_every_version_loads_exactly(any_channel, small_blocks):
    versions = publish_steps(any_channel, 3, small_model(layers=1), 0.1, full_every=2)
    assert list(versions) == [1, 2, 3]
    assert_has(any_channel, versions)


def test_a_delta_is_under_a_hundredth(channel):
    model = {f"w{n}": torch.randn(1024, 1025).bfloat16() for n in range(3)}
    assert_has(channel, publish_steps(channel, 2, model))
    assert size_of(channel, 2) < nbytes(model) / 100


def test_changes_that_lie_far_apart(channel):
    first = {"w": torch.zeros(1 << 20, dtype=torch.uint8)}
    second = {"w": first["w"].index_fill(0, torch.tensor([5, 300, 70_000, (1 << 20) - 1]), 1)}
    with Publisher(channel) as publisher:
        assert_has(channel, {publisher.publish(it): it for it in (first, second)})


def test_large_deltas_bring_the_next_full_version_forward(channel):
    model = {"w": random_tensor((100_000,), torch.uint8)}
    versions = publish_steps(channel, 22, model, share=0.5)  # Each delta is an eighth or more.
    full = [it for it in versions if list(folder_of(channel, it).glob("*.safetensors"))]
    assert len(full) == 2 and full[1] > 10
    assert sum(size_of(channel, it) for it in range(2, full[1])) < 2.3 * nbytes(model)
    assert_has(channel, {it: versions[it] for it in (full[1] - 1, full[1], 22)})


def test_a_full_version_is_ordinary_shards_with_the_files(channel, tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "SHARD_BYTES", 300_000)
    base = tmp_path / "base"
    for path in ("config.json", "templates/a.jinja", ".git/config", "pytorch_model.bin", "empty"):
        (base / path).parent.mkdir(parents=True, exist_ok=True)
        (base / path).write_text("{}" * (path != "empty"))
    write(small_model(9), base / "checkpoint-1/model.safetensors")
    versions = publish_steps(channel, 3, files=base, full_every=2)
    assert not list(folder_of(channel, 2).glob("*.safetensors"))
    for version in (1, 3):
        folder = folder_of(channel, version)
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        shards = [load_file(folder / name) for name in set(index["weight_map"].values())]
        assert len(shards) > 1
        assert_identical({k: v for it in shards for k, v in it.items()}, versions[version])
        others = {it.name for it in folder.iterdir() if not it.name.startswith(("model", "delta"))}
        assert others == {"config.json", "templates", "empty", "manifest"}


@pytest.mark.filterwarnings("error")
def test_a_full_version_loads_as_a_plain_folder(channel):
    versions = publish_steps(channel, 2, full_every=1)
    assert_identical(streamer.load(folder_of(channel, 2), verify=True), versions[2])


def test_every_dtype_keeps_its_bits(channel, small_blocks):
    dtypes = [getattr(torch, name) for name in TORCH_NAMES.values() if hasattr(torch, name)]
    model = {str(it): random_tensor((7, 301), it) for it in dtypes}
    model |= {"scalar": torch.tensor(1.5), "none": torch.zeros(0, 3)}
    assert_has(channel, publish_steps(channel, 3, model))


def test_zeros_and_nans_differ_by_their_bits(channel):
    patterns = [[0, 0x7FC00000], [-(1 << 31), 0x7FC00001]]
    models = [{"w": torch.tensor(it, dtype=torch.int32).view(torch.float32)} for it in patterns]
    with Publisher(channel) as publisher:
        assert_has(channel, {publisher.publish(it): it for it in models})


def test_a_module_keeps_its_ties_and_stores_them_once(channel):
    model = torch.nn.Sequential(torch.nn.Embedding(300, 300), torch.nn.Linear(300, 300))
    model[1].weight = model[0].weight
    with Publisher(channel) as publisher:
        publisher.publish(model)
        model[0].weight.data.copy_(random_tensor((300, 300), torch.float32))
        publisher.publish(model)
        assert_identical(got := streamer.load(channel), model.state_dict())
        assert got["0.weight"].data_ptr() == got["1.weight"].data_ptr()
        assert size_of(channel, 2) < 1.05 * model[0].weight.nbytes
        model[1].weight = torch.nn.Parameter(torch.ones(300, 300))
        publisher.publish(model)
    assert_identical(streamer.load(channel), model.state_dict())


def test_a_generator_may_reuse_its_buffer(channel, small_blocks):
    def pairs(seed):
        buffer = torch.empty(5000)
        for n in range(4):
            yield f"t{n}", buffer.fill_(seed + n)

    with Publisher(channel) as publisher:
        for seed in (0, 10):
            publisher.publish(pairs(seed))
            assert_identical(streamer.load(channel), {k: v.clone() for k, v in pairs(seed)})


def test_views_are_published_by_their_values(channel):
    whole = torch.randn(600, 600, dtype=torch.complex64)
    model = {"t": whole.T, "cut": whole[::3, 1:], "conj": whole.conj(), "whole": whole}
    with Publisher(channel) as publisher:
        publisher.publish(list(model.items()))
        publisher.publish(model)
    plain = {name: it.resolve_conj().contiguous() for name, it in model.items()}
    assert_has(channel, {1: plain, 2: plain})


def test_only_a_changed_or_new_tensor_is_written(channel):
    first = small_model()
    second = first | {"layers.1.bias": torch.randn(99), "new": torch.randn(50)}
    del second["layers.0.weight"]
    with Publisher(channel) as publisher:
        assert_has(channel, {publisher.publish(it): it for it in (first, second, first)})
    assert size_of(channel, 2) < 3000


def test_noise_is_written_whole(channel, small_blocks):
    models = [{"w": random_tensor((1 << 18,), torch.uint8, seed)} for seed in (1, 2)]
    with Publisher(channel) as publisher:
        assert_has(channel, {publisher.publish(it): it for it in models})
    assert (folder_of(channel, 2) / "delta-00001").read_bytes() == models[1]["w"].numpy().tobytes()


def test_a_second_writer_is_refused_until_the_first_closes(any_channel):
    model = small_model(layers=1)
    with Publisher(any_channel) as first:
        assert first.publish(model) == 1
        with pytest.raises(streamer.ConflictError, match="another publisher"):
            Publisher(any_channel)
        assert first.publish(model) == 2
    assert Publisher(any_channel).publish(model) == 3  # It is never closed, only dropped.
    assert Publisher(any_channel).publish(model) == 4
    with pytest.raises(streamer.OptionError, match="closed"):
        first.publish(model)


def test_a_stalled_writer_loses_its_lease_and_cannot_write(s3_channel, monkeypatch):
    monkeypatch.setattr(bucket.BucketStore, "_keep", lambda self: None)
    monkeypatch.setattr(bucket, "LEASE_SECONDS", 0.2)
    with Publisher(s3_channel) as old:
        old.publish(small_model(1))
        with Publisher(s3_channel) as new:
            with pytest.raises(streamer.ConflictError):
                old.publish(small_model(2))
            assert new.publish(small_model(3)) == 2
    assert_has(s3_channel, {1: small_model(1), 2: small_model(3)})


def test_a_conditional_write_settles_a_race_for_the_head(s3_channel, monkeypatch):
    monkeypatch.setattr(bucket.BucketStore, "_keep", lambda self: None)
    monkeypatch.setattr(bucket.BucketStore, "_has_lease", lambda self, job: True)
    monkeypatch.setattr(bucket, "LEASE_SECONDS", 0)

    def overtaken(seed):
        with Publisher(s3_channel) as other:
            other.publish(small_model(seed))
        yield "w", torch.ones(3)

    for seed in (1, 2):  # With no head yet, and then with one.
        with Publisher(s3_channel) as slow, pytest.raises(streamer.ConflictError):
            slow.publish(overtaken(seed))
    assert_has(s3_channel, {1: small_model(1), 2: small_model(2)})


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_does_not_keep_the_lock(channel):
    context = multiprocessing.get_context("fork")
    publisher, ready = Publisher(channel), context.Event()
    worker = context.Process(target=lambda: (ready.set(), time.sleep(60)))
    worker.start()
    try:
        assert ready.wait(60)
        with pytest.raises(streamer.ConflictError):
            Publisher(channel)
        store = publisher._target._store
        store._held.close()  # As the trainer's death would, with no unlocking.
        store._pid = None
        Publisher(channel).close()
    finally:
        worker.kill()
        worker.join()


@pytest.mark.parametrize("took_effect", [False, True])
def test_a_failed_publish_leaves_the_publisher_usable(channel, monkeypatch, took_effect):
    models = [stepped(small_model(), seed) for seed in range(4)]
    real = stores.FolderStore.replace_head

    def fail(*arguments):
        if took_effect:
            real(*arguments)
        raise streamer.SourceError("the reply was lost")

    with Publisher(channel) as publisher:
        versions = {publisher.publish(models[0]): models[0]}
        with monkeypatch.context() as patch, pytest.raises(streamer.SourceError):
            patch.setattr(stores.FolderStore, "replace_head", fail)
            publisher.publish(models[1])
        versions |= {2: models[1]} if took_effect else {}
        assert_has(channel, versions)
        versions |= {publisher.publish(it): it for it in models[2:]}
    assert list(versions) == list(range(1, 4 + took_effect))
    assert len(list(channel.glob("v0*"))) == len(versions)
    assert_has(channel, versions)


def test_a_generator_that_fails_publishes_nothing(channel):
    def broken():
        yield from small_model(1).items()
        raise KeyError("the trainer's own")

    with Publisher(channel) as publisher:
        publisher.publish(small_model(0))
        with pytest.raises(KeyError):
            publisher.publish(broken())
        assert newest(channel).version == 1
        assert publisher.publish(small_model(1)) == 2
    assert_has(channel, {1: small_model(0), 2: small_model(1)})


def test_keep_leaves_what_the_kept_versions_need(any_channel):
    versions = publish_steps(any_channel, 4, small_model(layers=1), full_every=2, keep=1)
    assert_has(any_channel, {4: versions[4]})
    with pytest.raises(streamer.NotFoundError, match="has no version 2; it has 3 to 4"):
        streamer.load(any_channel, version=2)
    with closing(Job(streamer.Config())) as job:
        names = locate(job, str(any_channel)).children()
    assert sorted(it[:7] for it in names if it[0] == "v") == ["v000003", "v000004"]


def test_a_publisher_whose_channel_was_deleted_is_refused(channel):
    with Publisher(channel) as old:
        old.publish(small_model(1))
        shutil.rmtree(channel)
        versions = publish_steps(channel, 1)
        with pytest.raises(streamer.ConflictError, match="deleted"):
            old.publish(small_model(2))
    assert_has(channel, versions)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({}, "no tensor"),
        (torch.ones(2), "not a Tensor"),
        ([torch.ones(2)], "pairs"),
        ({"a": 1}, "it is a int"),
        ({3: torch.ones(1)}, "string"),
        ([("a", torch.ones(1))] * 2, "twice"),
        ({"a": torch.ones(1, device="meta")}, "no values"),
        ({"a": torch.ones(2).to_sparse()}, "sparse"),
        ({"a": torch.ones(1, dtype=torch.complex128)}, "has no complex128"),
        ({"__metadata__": torch.ones(1)}, "rename"),
    ],
)
def test_what_cannot_be_published(channel, given, words):
    with Publisher(channel) as publisher, pytest.raises(streamer.OptionError, match=words):
        publisher.publish(given)
    assert not list(channel.glob("v0*"))


@pytest.mark.parametrize(
    "options", [{"full_every": 0}, {"keep": 0}, {"keep": "2"}, {"files": "/no/such"}, {"files": 3}]
)
def test_bad_options(channel, options):
    with pytest.raises(streamer.OptionError, match=next(iter(options))):
        Publisher(channel, **options)


def test_a_folder_of_weights_or_a_web_server_is_no_place_to_publish(checkpoint, origin):
    with pytest.raises(streamer.OptionError, match="folder of its own"):
        Publisher(checkpoint.parent)
    with pytest.raises(streamer.OptionError, match="s3://"):
        Publisher(origin.url)
