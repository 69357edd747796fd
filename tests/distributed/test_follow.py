import pytest
import torch

import streamer
from tests.distributed.followers import SCENARIOS
from tests.distributed.launch import results, run_scenarios


@pytest.fixture(scope="module")
def reports(tmp_path_factory, shared_daemon):
    folder = tmp_path_factory.mktemp("followers")
    yield run_scenarios("tests.distributed.followers", 2, folder, shared_daemon.url)
    client = streamer.Client(shared_daemon.url)
    while models := client.models():
        client.unload(models[0].name, force=True)


@pytest.mark.parametrize("scenario", [scenario.__name__ for scenario in SCENARIOS])
def test_the_ranks_hold_the_same_version_after_every_update(reports, scenario):
    failure = reports[0][scenario].get("failure", "")
    if "record_event" in failure and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run fully_shard's forward pass on a CPU")
    first, second = results(reports, scenario)
    assert first == second
