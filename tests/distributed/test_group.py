import json
import shutil
from types import SimpleNamespace

import pytest
import torch

import streamer
from tests.distributed.launch import results, run_scenarios, torchrun
from tests.distributed.pieces import views
from tests.distributed.scenarios import COUNTED, SCENARIOS
from tests.rigs.origin import start_origin
from tests.rigs.tensors import small_model, write, write_sharded


def prepare(folder):
    tensors = small_model(layers=8, width=450)
    model = write(tensors, folder / "model.safetensors")
    for name in ("whole", "columns", "streamed", "without_ranges", "base"):
        shutil.copy(model, folder / f"{name}.safetensors")
    write(tensors | {"layers.7.weight": -tensors["layers.7.weight"]}, folder / "tuned.safetensors")
    write_sharded(tensors, folder / "sharded")
    torch.save(views(), folder / "views.pt")
    streamer.save(tensors, folder / "verified.safetensors")
    data = bytearray((folder / "verified.safetensors").read_bytes())
    data[data.index(tensors["layers.1.weight"][7].numpy().tobytes())] ^= 1
    (folder / "damaged.safetensors").write_bytes(data)


@pytest.fixture(scope="module", params=[2, 3, 4])
def world(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("group")
    prepare(folder)

    def meddle(answer):
        if answer.path == "/without_ranges.safetensors":
            answer.refuse(200, (folder / "without_ranges.safetensors").read_bytes(), ETag='"1"')
        elif answer.path in ("/base.safetensors", "/tuned.safetensors"):
            answer.headers["ETag"] = '"time-size"'
        elif "Authorization" in answer.request.headers and answer.start > 3 << 20:
            answer.refuse(403)

    with start_origin(folder) as origin:
        origin.meddle = meddle
        reports = run_scenarios("tests.distributed.scenarios", request.param, folder, origin.url)
    yield SimpleNamespace(size=request.param, folder=folder, reports=reports, origin=origin)
    shutil.rmtree(folder)


def answers_for(world, name):
    return [answer for answer in world.origin.answers if answer.path == f"/{name}.safetensors"]


@pytest.mark.parametrize("scenario", [scenario.__name__ for scenario in SCENARIOS])
def test_on_every_rank(world, scenario):
    results(world.reports, scenario)


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in COUNTED])
def test_each_byte_leaves_the_origin_once(world, name):
    size = (world.folder / f"{name}.safetensors").stat().st_size
    assert size <= sum(len(answer.body) for answer in answers_for(world, name)) <= 1.05 * size


def test_the_ranks_read_equal_shares(world):
    shares = results(world.reports, "whole")
    assert max(shares) < 1.01 * min(shares)


def test_one_rank_reads_a_server_without_ranges(world):
    assert len(answers_for(world, "without_ranges")) == world.size + 1  # A probe each.


def test_the_others_name_a_rank_that_stays_away_or_dies(tmp_path):
    write(small_model(layers=8), tmp_path / "model.safetensors")
    _, output = torchrun(3, "-m", "tests.distributed.deaths", tmp_path)
    for rank in (0, 2):
        report = tmp_path / f"report-{rank}.json"
        assert report.exists(), output
        (stayed_away, seconds), (died, _) = json.loads(report.read_text())
        assert stayed_away.startswith("rank 1 died, or was silent for 2 s")
        assert seconds < 3 + 1.5  # The timeout, and slack for a loaded machine.
        assert died.startswith("rank 1 died")
