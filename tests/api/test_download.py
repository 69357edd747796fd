import json
import os
import resource
import subprocess
import sys
import tracemalloc

import pytest
import torch
from safetensors.torch import load_file

import streamer
from streamer import Config, errors
from streamer.devices import host
from streamer.writers import tree
from tests.rigs.policies import assert_holds, policy_at
from tests.rigs.processes import run_python
from tests.rigs.tensors import (
    assert_identical,
    cast,
    random_tensor,
    small_model,
    write,
    write_sharded,
)

SMALL = Config(staging_bytes=1 << 20)


def contents(folder):
    return {
        str(it.relative_to(folder)): it.read_bytes() for it in folder.rglob("*") if it.is_file()
    }


def put(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)


def save(folder, version, sharded=True):
    """A version has its number in its weights, its config, and the name of a file of its own."""
    for path in contents(folder):
        (folder / path).unlink()
    tensors = small_model(version, layers=2)
    write_sharded(tensors, folder) if sharded else write(tensors, folder / "model.safetensors")
    put(folder, {"config.json": json.dumps({"v": version}), f"docs/{version}/a b%20#?.md": "é"})
    put(
        folder, {"tokenizer.json": "{}" + " " * version, ".gitattributes": "", "modeling.py": "1/0"}
    )
    return folder


@pytest.fixture
def model(tmp_path):
    return save(tmp_path / "model", 1)


@pytest.fixture
def to(tmp_path):
    return tmp_path / "copies" / "to"


def test_every_file_is_copied_once(model, to):
    reports = []
    assert streamer.download(model, to, progress=reports.append, config=SMALL) == to
    assert contents(to) == contents(model) and not (to / tree.ASIDE).exists()
    assert reports[-1].total_bytes == sum(map(len, contents(model).values()))
    streamer.download(model, to, progress=reports.append)
    assert reports[-1].total_bytes == 0 and contents(to) == contents(model)


def test_without_a_listing_the_index_leads_to_its_shards(model, to, origin):
    put(model, {"notes.txt": "asked for"})
    streamer.download(f"{origin.url}/model", to, include=["*", "notes.txt"])
    unknown = ("docs/", ".git", "modeling.py")
    expected = {k: v for k, v in contents(model).items() if not k.startswith(unknown)}
    assert contents(to) == expected
    streamer.download(f"{origin.url}/model/", to)
    (model / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(errors.NotFoundError, match="00002"):
        streamer.download(f"{origin.url}/model", to)
    assert contents(to) == expected


def test_one_file_or_an_index(model, to):
    streamer.download(model / "config.json", to)
    assert list(contents(to)) == ["config.json"]
    streamer.download(model / "model.safetensors.index.json", to)
    assert len(contents(to)) == 5
    assert_identical(streamer.load(to), small_model(1, layers=2))


def test_patterns_choose_paths_and_never_leave_two_versions(model, to):
    streamer.download(model, to, include=["*.json", "docs/"], exclude="*index*")
    assert sorted(contents(to)) == ["config.json", "docs/1/a b%20#?.md", "tokenizer.json"]
    streamer.download(model, to, include="model*")
    streamer.download(model, to, include=".git*")
    assert contents(to) == contents(model)
    save(model, 2)
    with pytest.warns(errors.StreamerWarning, match="of another version"):
        streamer.download(model, to, include="config.json")
    assert contents(to) == {"config.json": b'{"v": 2}'}
    with pytest.raises(errors.OptionError, match="leave no file"):
        streamer.download(model, to, include="*.gguf")


@pytest.mark.parametrize("same_source", [True, False])
def test_a_new_version_takes_away_the_old_files_but_not_the_users(tmp_path, to, same_source):
    streamer.download(first := save(tmp_path / "a", 1, sharded=False), to)
    put(tmp_path / "extra", {"other.txt": "from another source"})
    streamer.download(tmp_path / "extra", to)
    mine = {"notes.txt": "mine", "docs/mine.md": "mine", "lora/adapter_model.safetensors": "mine"}
    put(to, mine | {"docs/1/a b%20#?.md": "edited"})
    before = {
        path: data for path, data in contents(to).items() if data != contents(first).get(path)
    }
    streamer.download(second := save(first if same_source else tmp_path / "b", 2), to)
    assert contents(to) == contents(second) | before and len(before) == 5


def test_what_stands_in_the_way_is_refused_before_anything_changes(model, to, tmp_path):
    put(to, {"model.safetensors": "mine"})
    with pytest.raises(errors.OptionError, match="would be loaded in place"):
        streamer.download(model, to)
    (to / "model.safetensors").rename(to / "docs")
    with pytest.raises(errors.OptionError, match="is a file or a link"):
        streamer.download(model, to)
    assert contents(to) == {"docs": b"mine"}
    (to / "docs").unlink()
    (outside := tmp_path / "outside").mkdir()
    (to / "docs").symlink_to(outside)
    with pytest.raises(errors.OptionError, match="is a file or a link"):
        streamer.download(model, to)
    assert not contents(outside)
    for folder in (model, model / "copy", "s3://models/x", "", None):
        with pytest.raises(errors.OptionError):
            streamer.download(model, folder)
    with pytest.raises(errors.NotFoundError):
        streamer.download(tmp_path / "absent", tmp_path / "never")
    assert not (tmp_path / "never").exists()


def test_names_from_a_store_stay_within_the_folder(model, to, monkeypatch, tmp_path):
    children, odd = streamer.sources.LocalLocation.children, ["../up", "/top", "..\\up", "../"]
    put(tmp_path, {"up": "outside"})
    monkeypatch.setattr(streamer.sources.LocalLocation, "children", lambda it: children(it) + odd)
    with pytest.warns(errors.StreamerWarning, match="'../up'.* unsafe"):
        streamer.download(model, to)
    assert contents(to.parent) == {f"to/{path}": data for path, data in contents(model).items()}


@pytest.mark.parametrize(
    "changed", ["config.json", "model-00003-of-00003.safetensors", "vocab.txt"]
)
def test_a_source_that_changes_midway_leaves_the_old_version(model, to, origin, changed):
    streamer.download(url := f"{origin.url}/model", to)
    before = contents(to)

    def change(answer):
        if len(answer.body) > 100_000:
            origin.meddle = lambda _: None
            (model / changed).write_bytes(b"{} ")

    save(model, 2)
    origin.meddle = change
    with pytest.raises(errors.IntegrityError):
        streamer.download(url, to)
    assert contents(to) == before


def test_an_end_at_any_step_leaves_files_of_one_version_and_the_next_run_mends(tmp_path, to):
    """Each step is a call that changes a name, after which the folder is as a kill leaves it."""
    old, new = save(tmp_path / "a", 1, sharded=False), save(tmp_path / "b", 2)
    streamer.download(old, to)
    states = []

    def note(function):
        def noting(*arguments, **options):
            function(*arguments, **options)
            subprocess.run(["cp", "-a", to, tmp_path / f"state{len(states)}"], check=True)
            states.append(tmp_path / f"state{len(states)}")

        return noting

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tree.Path, "unlink", note(tree.Path.unlink))
        patch.setattr(tree.Path, "rename", note(tree.Path.rename))
        streamer.download(new, to)
    assert len(states) == len(contents(old)) + len(contents(new))
    for state in states:
        left = {k: v for k, v in contents(state).items() if not k.startswith(tree.ASIDE)}
        assert any(left.items() <= contents(version).items() for version in (old, new))
        if left != contents(new):
            with pytest.raises(errors.StreamerError):
                streamer.load(state)
        streamer.download(new, state)
        assert contents(state) == contents(new)


def test_a_full_disk_changes_nothing_and_no_torch_is_needed(model, to):
    streamer.download(model, to)
    before = contents(to)
    script = f"""
import resource, signal, sys, streamer
sys.modules["torch"] = None
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
try:
    streamer.download({str(save(model, 2))!r}, {str(to)!r})
except streamer.BudgetError:
    print("refused")
"""
    assert "refused" in run_python(script) and contents(to) == before
    command = [sys.executable, "-m", "streamer_app", "download", model, to, "--exclude", "docs/"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == f"{to}\n"
    assert contents(to) == {k: v for k, v in contents(model).items() if not k.startswith("docs/")}


def test_memory_and_descriptors_are_bounded(tmp_path, to, monkeypatch):
    write({"w": random_tensor((48 << 20,), torch.uint8)}, tmp_path / "m/model.safetensors")
    put(tmp_path / "m", {f"many/{n}": str(n) for n in range(90)})
    monkeypatch.setattr(host, "_SMALLEST_MAPPING", 1 << 40)  # So that tracemalloc sees each block.
    monkeypatch.setattr("streamer.api.download._OPEN_FILES", 20)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 70, limits[1]))
    tracemalloc.start()
    try:
        streamer.download(tmp_path / "m", to, config=Config(staging_bytes=4 << 20))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert contents(to) == contents(tmp_path / "m") and peak < 24 << 20


def test_verify_refuses_a_damaged_file(tmp_path, to, tensors):
    streamer.save(tensors, path := tmp_path / "m" / "model.safetensors")
    write(tensors, tmp_path / "m" / "plain.safetensors")
    torch.save(SMALL, tmp_path / "m" / "training_args.bin")
    with pytest.warns(errors.StreamerWarning, match="plain.safetensors.* not verified"):
        streamer.download(path.parent, to, verify=True)
    before = contents(to)
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with pytest.raises(errors.IntegrityError):
        streamer.download(path.parent, to, verify=True)
    assert contents(to) == before and len(before) == 3


def test_a_name_gives_real_files_with_its_origin_gone(model, to, client):
    client.load(model, name="whole", code=True)
    client.load(model, name="part", dtype="float16", exclude=["layers.1.*"])
    expected = {k: v for k, v in contents(model).items() if not k.startswith(("docs/", ".git"))}
    model.rename(model.with_name("gone"))
    streamer.download("streamer://whole", to, via=client)
    assert contents(to) == expected
    streamer.download("streamer://part", to, via=client)
    tensors = {k: v for k, v in small_model(1, layers=2).items() if not k.startswith("layers.1")}
    files = [load_file(path) for path in to.glob("*.safetensors")]
    assert_identical({k: v for it in files for k, v in it.items()}, cast(tensors, torch.float16))


@pytest.mark.filterwarnings("ignore:.*only the tensors")
@pytest.mark.parametrize("has_config", [True, False])
def test_a_name_from_another_format_becomes_safetensors(tmp_path, to, client, has_config):
    weight = torch.randn(300, 200)
    tensors = {"w": weight, "tied": weight, "turned": weight.T, "row": weight[7], "no": weight[:0]}
    put(tmp_path / "m", {"config.json" if has_config else "notes": "{}"})
    torch.save(tensors, tmp_path / "m" / "pytorch_model.bin")
    client.load(tmp_path / "m", name="old")
    streamer.download("streamer://old", to, via=client)
    assert sorted(contents(to)) == ["config.json"] * has_config + ["model.safetensors"]
    assert_identical(load_file(to / "model.safetensors"), tensors)


def test_a_folder_that_stands_for_a_source_gives_its_real_files(model, to, origin, tmp_path):
    stand_in = streamer.model_folder(f"{origin.url}/model", root=tmp_path / "root")
    streamer.download(stand_in, to)
    assert contents(to).items() <= contents(model).items() and len(contents(to)) == 6


def test_a_channel_gives_one_version_as_plain_files(tmp_path, to, origin):
    put(tmp_path / "files", {"config.json": "{}"})
    with streamer.Publisher(tmp_path / "channel", files=tmp_path / "files") as publisher:
        for version in (1, 2, 3):
            publisher.publish(policy_at(version))
    for source, version in [(tmp_path / "channel", 2), (f"{origin.url}/channel", None)]:
        streamer.download(source, to, version=version)
        assert sorted(contents(to)) == ["config.json", "model.safetensors"]
        assert_holds(load_file(to / "model.safetensors"), version or 3)
