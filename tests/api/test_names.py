"""`streamer://NAME`, and the files that a daemon keeps for a source."""

import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import streamer
from streamer.errors import NotFoundError, UnknownModelError
from tests.api.test_side_files import put
from tests.api.test_stand_ins import DENSE, MISTRAL, SHARD, header_of, model, paths, url  # noqa: F401
from tests.rigs.tensors import assert_identical, cast, small_model, write, write_sharded

NAME = "streamer://team/prod"
pytestmark = pytest.mark.filterwarnings("ignore:.*(also holds weights|carries no checksums)")


@pytest.fixture
def hold(url, client, daemon, origin, monkeypatch):  # noqa: F811
    """Loads the name, and then takes the origin away."""
    monkeypatch.setenv("STREAMER_URL", daemon.url)

    def hold(path="", **fields):
        origin.meddle = lambda answer: None
        status = client.load(url + path, name="team/prod", device="cpu", **fields)
        origin.meddle = lambda answer: answer.refuse(403)
        origin.answers.clear()
        return status

    yield hold
    assert not origin.answers


def described(folder):
    headers = (json.loads(header_of(path)[8:]) for path in folder.glob("*.safetensors"))
    return {k: (it["dtype"], it["shape"]) for h in headers for k, it in h.items() if "dtype" in it}


def test_every_call(hold, tensors, tmp_path):
    status = hold()
    assert_identical(streamer.load(NAME), tensors)
    assert_identical(dict(streamer.stream(f"streamer://{status.id}")), tensors)
    assert set(streamer.inspect(f"{NAME}/").tensors) == set(tensors)
    assert sum(map(len, streamer.verify(NAME).unchecked.values())) == len(tensors)
    streamer.convert(NAME, tmp_path / "out.safetensors")
    assert_identical(safetensors.torch.load_file(tmp_path / "out.safetensors"), tensors)
    weight = tensors["layers.0.weight"]
    shard = streamer.Shard(1, 2, {"*": 0})
    got = streamer.load(
        NAME, include=["*.0.*"], exclude=["*.gate", "*.bias"], dtype="bf16", shard=shard
    )
    assert_identical(got, {"layers.0.weight": weight[128:].bfloat16()})
    module = torch.nn.ModuleDict({"linear": torch.nn.Module()})
    module.linear.weight = torch.nn.Parameter(torch.zeros(40_000))
    streamer.load_into(module, f"{NAME}//2_Dense")
    assert_identical(module.state_dict(), DENSE)


def test_an_open_name(hold, tensors, model):  # noqa: F811
    hold()
    with streamer.open(NAME, files=["consolidated*", "*.safetensors"]) as checkpoint:
        first, second = checkpoint.read(["layers.0.weight"] * 2)
        first.zero_()
        assert torch.equal(second, tensors["layers.0.weight"])
        put(write_sharded(newer := small_model(seed=1), model).parent, {"config.json": b"{}"})
        hold()
        assert "dtype" in json.loads(
            (streamer.model_folder(checkpoint) / "config.json").read_text()
        )
    with streamer.open(NAME, files=["[2]_*/"]) as checkpoint:
        assert list(checkpoint.info.tensors) == list(DENSE)
    folder = streamer.model_folder(NAME)
    assert (folder / "config.json").read_text() == "{}"
    assert_identical(streamer.load(folder), newer)


def test_its_folder_has_the_layout_that_is_held(hold, tensors, model):  # noqa: F811
    hold(code=True)
    folder = streamer.model_folder(NAME)
    assert paths(folder) == paths(model) - {"consolidated.safetensors", "modeling.py", "parts.py"}
    assert (folder / SHARD).read_bytes() == header_of(model / SHARD)
    assert_identical(streamer.load(folder), tensors)
    assert_identical(streamer.load(folder / "2_Dense"), DENSE)
    assert {"modeling.py", "parts.py"} < paths(streamer.model_folder(NAME, code=True))
    hold("/consolidated.safetensors")
    assert streamer.model_folder(NAME) == folder
    assert [it.name for it in folder.glob("*.safetensors*")] == ["consolidated.safetensors"]
    assert_identical(streamer.load(folder), MISTRAL)
    with pytest.warns(streamer.StreamerWarning, match="code=True"):
        streamer.model_folder(NAME, code=True)


def test_its_folder_shows_a_cast_and_a_selection(hold, tensors):
    hold(dtype="bf16", include=["layers.*.weight", "steps"])
    held = cast(
        {k: it for k, it in tensors.items() if k.endswith(("weight", "steps"))}, torch.bfloat16
    )
    folder = streamer.model_folder(NAME)
    assert described(folder) == {
        k: ("BF16" if it.ndim else "I64", [*it.shape]) for k, it in held.items()
    }
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert set(shards) == set(held)
    assert set(shards.values()) == {it.name for it in folder.glob("*.safetensors")}
    assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"
    assert_identical(streamer.load(folder), held)


def test_a_variant(hold, model):  # noqa: F811
    write(half := cast(MISTRAL, torch.float16), model / "model.fp16.safetensors")
    hold(variant="fp16")
    for source in (NAME, streamer.model_folder(NAME)):
        assert_identical(streamer.load(source), half)
        assert_identical(streamer.load(source, variant="fp16"), half)
        with pytest.raises(NotFoundError, match="variant='fp16'"):
            streamer.load(source, variant="ema")


def test_what_the_daemon_does_not_have(hold, client, model, tensors):  # noqa: F811
    write_sharded({"w": torch.ones(1 << 15)}, model / "1_Pooling", shards=1)
    hold()
    with pytest.raises(streamer.SourceError, match="does not hold its tensors"):
        streamer.load(f"{NAME}//1_Pooling")
    folder = streamer.model_folder(NAME)
    client.unload("team/prod", force=True)
    for source in (NAME, folder):
        with pytest.raises(UnknownModelError):
            streamer.load(source)
    with pytest.raises(streamer.OptionError, match="names no model"):
        streamer.load("streamer://")
    client.load(write(tensors, model.parent / "bare/w.safetensors"), name="team/prod")
    assert_identical(streamer.load(NAME), tensors)
    with pytest.raises(NotFoundError, match=r"no config\.json"):
        streamer.model_folder(NAME)


def test_via_names_the_daemon(hold, client, url, tensors, monkeypatch, tmp_path):  # noqa: F811
    hold()
    monkeypatch.setenv("STREAMER_URL", "http://127.0.0.1:1")
    assert_identical(streamer.load(NAME, via=client), tensors)
    assert set(streamer.inspect(NAME, via=client).tensors) == set(tensors)
    assert streamer.verify(NAME, via=client).tensors == len(tensors)
    streamer.convert(NAME, tmp_path / "out.safetensors", via=client)
    assert_identical(safetensors.torch.load_file(tmp_path / "out.safetensors"), tensors)
    for source in (NAME, url):
        assert_identical(streamer.load(streamer.model_folder(source, via=client)), tensors)
    assert len(client.models()) == 1


def test_each_shard_of_a_held_model_is_a_model_of_its_own(hold, client, model):  # noqa: F811
    hold()
    shards = sorted(streamer.model_folder(NAME).glob("model-*.safetensors"))
    assert len(shards) > 1
    for shard in shards:
        stored = safetensors.torch.load_file(model / shard.name)
        assert_identical(client.attach(client.load(shard, device="cpu").id), stored)


def test_a_checkpoint_through_the_daemon_gets_its_own_versions_files(client, url, model):  # noqa: F811
    config = (model / "config.json").read_bytes()
    with (
        streamer.open(url, via=client, dtype="bf16") as first,
        streamer.open(url, via=client, dtype="bf16") as second,
    ):
        assert (streamer.model_folder(first) / "config.json").read_bytes() == config
        assert len(client.models()) == 1
        put(write_sharded(small_model(seed=1), model).parent, {"config.json": b"{}"})
        assert (streamer.model_folder(second) / "config.json").read_bytes() == config
        with pytest.raises(streamer.IntegrityError, match="changed after it was opened"):
            streamer.model_folder(second, code=True)  # The daemon has to fetch these.


def test_a_command(hold):
    hold()
    command = [sys.executable, "-m", "streamer_app", "inspect", "--json", NAME]
    assert "steps" in json.loads(subprocess.check_output(command))["tensors"]


def test_a_channel(client, tmp_path, origin):
    put(tmp_path / "files", {"config.json": b"{}"})
    versions = [small_model(seed, layers=1) for seed in (1, 2)]
    with streamer.Publisher(tmp_path / "channel", files=tmp_path / "files") as publisher:
        publisher.publish(versions[0])
        folders = [
            streamer.model_folder(it) for it in (tmp_path / "channel", f"{origin.url}/channel")
        ]
        publisher.publish(versions[1])
    for folder in folders:
        assert paths(folder) == {"config.json", "model.safetensors"}
        assert set(described(folder)) == set(versions[0]) and streamer.inspect(folder).version == 1
        assert_identical(streamer.load(folder / "model.safetensors"), versions[0])
        with pytest.raises(streamer.OptionError, match="stands for one version"):
            streamer.load(folder, version=2)
    assert streamer.model_folder(tmp_path / "channel", version=1) != folders[0]
    client.load(tmp_path / "channel", name="policy", device="cpu")
    with streamer.open("streamer://policy", via=client, version=2) as checkpoint:
        assert checkpoint.info.version == 2
        assert_identical(streamer.load(streamer.model_folder(checkpoint)), versions[1])
    with pytest.raises(NotFoundError, match="does not hold version 1"):
        streamer.load("streamer://policy", via=client, version=1)
