"""Indexes and configs that are damaged, or very large."""

import json
import sys
from dataclasses import replace

import pytest

import streamer
from streamer.errors import FormatError, StreamerWarning
from streamer.formats.safetensors import reader
from streamer.units import GiB, MiB
from tests.rigs.cgroups import memory_limit
from tests.rigs.processes import run_python
from tests.rigs.tensors import assert_identical, small_model, write, write_sharded

pytestmark = pytest.mark.filterwarnings("error::streamer.errors.StreamerWarning")

INDEX = "model.safetensors.index.json"
VALUES = ["[]", "null", "7", "1.5", "true", '"model.safetensors"', "{}", '[{"weight_map": {}}]']


@pytest.mark.parametrize("text", ["", *VALUES, *(f'{{"weight_map": {it}}}' for it in VALUES)])
def test_a_damaged_index(tensors, checkpoint, tmp_path, text):
    (tmp_path / INDEX).write_text(text)
    with pytest.warns(StreamerWarning, match="read alone, though it may be only a part"):
        assert_identical(streamer.load(tmp_path), tensors)
    checkpoint.unlink()
    with pytest.raises(FormatError, match=r"index\.json (has no weight_map|is not valid JSON)"):
        streamer.load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_an_index_under_another_name(tensors, tmp_path, encoding):
    text = write_sharded(tensors, tmp_path).read_text()
    (tmp_path / "index").write_text(f"\r\n\r\n{text}", encoding)
    assert_identical(streamer.load(tmp_path / "index"), tensors)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("spelling", ["{%s,}", "{%s", "[{%s}]", "// Mine.\n{%s}"])
def test_a_broken_config_that_chooses_the_weights(tensors, checkpoint, origin, spelling, encoding):
    config = checkpoint.with_name("config.json")
    for value in ("null", '"model.safetensors"'):
        config.write_text(spelling % f'"transformers_weights": {value}', encoding)
        assert_identical(streamer.load(config.parent), tensors)
    write(small_model(seed=1), config.with_name("new.safetensors"))
    config.write_text(spelling % '"transformers_weights": "new.safetensors"', encoding)
    for source in (config.parent, origin.url):
        with pytest.raises(FormatError, match=r"config\.json chooses the weights.*mend it"):
            streamer.load(source)


def test_a_valid_config_has_chosen_over_the_standard_name(checkpoint, tmp_path):
    write(new := small_model(seed=1), tmp_path / "new.safetensors")
    (tmp_path / "config.json").write_text('{"transformers_weights": "new.safetensors"}')
    assert_identical(streamer.load(tmp_path), new)
    (tmp_path / "config.json").write_text("")
    with pytest.warns(StreamerWarning, match=r"left out: 'new\.safetensors'"):
        streamer.load(tmp_path)


def test_a_tensor_that_its_shard_lacks_matters_only_if_it_is_wanted(tensors, tmp_path):
    index = write_sharded(tensors, tmp_path)
    weight_map = json.loads(index.read_text())["weight_map"]
    index.write_text(json.dumps({"weight_map": weight_map | {"ghost": weight_map["steps"]}}))
    assert_identical(streamer.load(tmp_path, exclude=["ghost"]), tensors)
    assert list(streamer.load(tmp_path, include=["steps"])) == ["steps"]
    for call in (streamer.load, streamer.inspect, streamer.verify):
        with pytest.raises(FormatError, match="lacks: 'ghost'; fetch the index"):
            call(tmp_path)


def test_a_shards_unreadable_tensors_follow_the_index(tensors, tmp_path, monkeypatch):
    def read_index(*arguments, real=reader.read_index):
        index = real(*arguments)
        others = dict.fromkeys(tensors.keys() - {entry.name for entry in index.entries}, "stale")
        return replace(index, unreadable=others | {"odd": "it is sparse; make it dense"})

    monkeypatch.setattr(reader, "read_index", read_index)
    index = write_sharded(tensors, tmp_path)
    with pytest.warns(StreamerWarning, match="does not list.*'odd'"):
        assert_identical(streamer.load(tmp_path), tensors)
    weight_map = json.loads(index.read_text())["weight_map"]
    index.write_text(json.dumps({"weight_map": weight_map | {"odd": weight_map["steps"]}}))
    assert_identical(streamer.load(tmp_path, exclude=["odd"]), tensors)
    with pytest.raises(FormatError, match="it is sparse"):
        streamer.load(tmp_path)


def write_index(path, nbytes, member):
    """Distinct members up to `nbytes`, in blocks since formatting each would take seconds."""
    block = "".join(member % f"@{n:x}" for n in range(4096))
    with path.open("w") as file:
        file.write('{"weight_map":{')
        file.writelines(block.replace("@", f"{n:x}.") for n in range(nbytes // len(block)))
        file.write('"steps":"model.safetensors"}}')


def test_a_90_mb_index_in_2_gib_is_refused_and_the_daemon_lives(checkpoint, start):
    index = checkpoint.with_name(INDEX)
    with memory_limit(2 * GiB) as group:
        _, client = start(program=group.command(sys.executable, "-m", "streamer_app"))
        for source, value in [(index, '"ab"'), (index.parent, f"[{'[],' * 30}0]")]:
            write_index(index, 90_000_000, f'"%s":{value},')
            with pytest.raises(streamer.BudgetError, match=r"index\.json"):
                client.load(str(source))
        assert client.load(str(checkpoint)).tensors
    index.unlink()


PEAK = """
import os, sys, types
from streamer.resolve.manifests import read_shard_index
from streamer.sources.local import FileSource

def status(field):
    return next(int(row.split()[1]) << 10 for row in open("/proc/self/status") if field in row)

claims, before = [], status("VmRSS")
job = types.SimpleNamespace(claim_memory=lambda name, nbytes: claims.append(nbytes))
read_shard_index(job, FileSource(os.open(sys.argv[1], os.O_RDONLY), "index"))
print(status("VmHWM") - before, sum(claims))
"""


@pytest.mark.parametrize(
    "member", ['"%s":"ab",', '"model.layers.%s.mlp.weight": "model-00001-of-00002.safetensors",']
)
def test_the_claim_covers_what_parsing_takes(tmp_path, member):
    write_index(tmp_path / INDEX, 3 * MiB, member)
    taken, claimed = map(int, run_python(PEAK, tmp_path / INDEX).split())
    assert taken <= claimed <= 3 * taken
