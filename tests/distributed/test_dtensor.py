import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_model

import streamer
from tests.distributed.dtensors import COUNTED, SCENARIOS, Net
from tests.distributed.launch import results, run_scenarios
from tests.rigs.origin import start_origin


@pytest.fixture(scope="module")
def world(tmp_path_factory, shared_daemon):
    folder = tmp_path_factory.mktemp("dtensor")
    for name, model in {"1": Net(1), "2": Net(2), "uneven": Net(3, inner=1006)}.items():
        save_model(model, folder / f"{name}.safetensors")
    for scenario in COUNTED:
        shutil.copy(folder / "1.safetensors", folder / f"{scenario.__name__}.safetensors")
    with start_origin(folder) as origin:
        reports = run_scenarios(
            "tests.distributed.dtensors", 4, folder, origin.url, shared_daemon.url
        )
    client = streamer.Client(shared_daemon.url)
    for model in client.models():
        client.unload(model.id, force=True)
    return SimpleNamespace(folder=folder, reports=reports, origin=origin)


@pytest.mark.parametrize("scenario", [scenario.__name__ for scenario in SCENARIOS])
def test_on_every_rank(world, scenario):
    failure = world.reports[0][scenario].get("failure", "")
    if "record_event" in failure and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run fully_shard's forward pass on a CPU")
    if "FSDP+TP sharding does not support uneven sharding" in failure:
        pytest.skip("this torch cannot build such a model")
    results(world.reports, scenario)


@pytest.mark.parametrize("name", [f"{scenario.__name__}.safetensors" for scenario in COUNTED])
def test_each_byte_leaves_the_origin_once(world, name):
    served = sum(len(answer.body) for answer in world.origin.answers if answer.path == f"/{name}")
    assert 1 <= served / (world.folder / name).stat().st_size <= 1.1


@pytest.mark.parametrize("name", ["alone", "together"])
def test_ranks_that_reshard_read_about_their_own_bytes(world, name):
    served = sum(len(it.body) for it in world.origin.answers if it.path.startswith(f"/{name}/"))
    # The module reads both copies of its tied weight. Each rank opens three files.
    model = sum(it.nbytes for it in Net(1).state_dict().values())
    assert 0.99 <= (served - 4 * 3 * (64 << 10)) / model <= 1.1
