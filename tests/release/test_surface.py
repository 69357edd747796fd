"""Everything that was public in the release is still there."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.rigs.tensors import write

SCRIPT = Path(__file__).with_name("surface.py")

# Facts that the script must find in the release, or a section could pass by being empty.
EXAMPLES = {
    "library": [
        "streamer.load(mmap=)",
        "streamer.save(destination) position",
        "streamer.Client.load(pin=)",
        "streamer.Config(retries=) default",
        "streamer.ModelStatus.error.code",
        "streamer.load_into().missing_keys",
    ],
    "errors": ["streamer.errors.OptionError is a ValueError", "streamer.errors.BusyError.code"],
    "commands": ["streamer load --no-wait", "streamer convert --new-key reads STREAMER_NEW_KEY"],
    "variables": [
        "streamer.Client reads STREAMER_URL",
        "streamer.Client reads STREAMER_TOKEN_FILE",
    ],
    "routes": ["POST /load request.key_base64", "GET /memory 200.gpu.budget"],
    "replies": ["DELETE /models/surface reply.id", "GET /models/surface/events reply.state"],
    "metrics": ["streamer_load_failures_total{code}", "streamer_model_bytes{tier}"],
    "packaging": ["script streamer runs", "entry point vllm.general_plugins streamer loads"],
}

# What the release assumed for a keyword left out of `**options`, where that was not `None`.
IMPLIED_DEFAULTS = {
    r"streamer\.a?(load|stream)\(device=\)": "cpu",
    r"streamer\.(Async)?Client\.load\(device=\)": "auto",
    r".*\((verify|mmap|progress)=\)": False,
    r".*\(exclude=\)": (),
    r".*\(wait=\)": True,
}


@pytest.fixture(scope="module")
def surfaces(versions, daemons, shared_origin):
    """The released surface and the present one."""

    def collect(age):
        folder = shared_origin.root / age
        folder.mkdir()
        arguments = (daemons[age].url, f"{shared_origin.url}/{age}", folder)
        return json.loads(versions[age].run(SCRIPT, *arguments))

    with ThreadPoolExecutor() as pool:
        return tuple(pool.map(collect, ("old", "new")))


@pytest.mark.parametrize("section", EXAMPLES)
def test_released_surface_is_part_of_the_present_one(surfaces, section):
    old, new = (surface[section] for surface in surfaces)
    assert [fact for fact in EXAMPLES[section] if not old.get(fact)] == []
    lost = [
        f"{fact}: was {value!r}, is {new[fact]!r}" if fact in new else f"{fact}: gone"
        for fact, value in old.items()
        if fact not in new or new[fact] != value
    ]
    assert not lost, "\n".join(lost)


def test_every_variable_on_trial_has_an_effect_in_the_release(surfaces):
    assert [fact for fact, seen in surfaces[0]["variables"].items() if not seen] == []


def test_no_call_requires_more_than_it_did(surfaces):
    old, new = (surface["required"] for surface in surfaces)
    added = {call: set(new.get(call, ())) - set(names) for call, names in old.items()}
    assert {call: names for call, names in added.items() if names} == {}


def test_keywords_made_explicit_keep_their_implied_defaults(surfaces):
    old, new = (surface["library"] for surface in surfaces)
    for keyword in old:
        fact = f"{keyword} default"
        if fact in new and fact not in old:
            implied = [it for rule, it in IMPLIED_DEFAULTS.items() if re.fullmatch(rule, keyword)]
            assert new[fact] in map(repr, [None, *implied]), fact


@pytest.mark.parametrize("age", ["old", "new"])
def test_daemon_reads_its_socket_and_cache_from_variables(daemons, origin, tensors, age):
    daemon = daemons[age]
    folder = daemon.log.parent
    write(tensors, origin.root / "model.safetensors")
    body = {"source": f"{origin.url}/model.safetensors", "device": "cpu"}

    assert daemon.call("POST", "/load", body)[0] == 200

    assert daemon.call("GET", "/healthz")[1]["socket"] == str(folder / "attach.sock")
    assert any(path.is_file() and path.stat().st_size for path in (folder / "cache").rglob("*"))
