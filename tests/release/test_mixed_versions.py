"""Old and new clients, daemons and peers work together, as they must during an upgrade."""

import base64
import json

import pytest
import torch

import streamer
from tests.rigs.daemons import files_of
from tests.rigs.tensors import (
    assert_identical,
    cast,
    random_tensor,
    small_model,
    write,
    write_sharded,
)

RAW_KEY = bytes(range(32))
# Each case is a file in the `sources` fixture, and the other fields of `POST /load`.
REQUESTS = {
    "plain": ("model.safetensors", {}),
    "dtype": ("model.safetensors", {"dtype": "bfloat16"}),
    "dtype as torch prints it": ("model.safetensors", {"dtype": "torch.float16"}),
    "include": ("model.safetensors", {"include": ["layers.1.*", "layers.0.*"]}),
    "exclude": ("model.safetensors", {"exclude": ["*.bias"]}),
    "verify": ("model.safetensors", {"verify": True}),
    "pt": ("model.pt", {}),
    "tensorizer": ("model.tensors", {}),
    "shards": ("shards", {}),
    "variant": ("variants", {"variant": "fp16"}),
    "passphrase": ("passphrase.tensors", {"key": "a passphrase"}),
    "raw key": ("raw-key.tensors", {"key_base64": base64.b64encode(RAW_KEY).decode()}),
}

# Uses each call of the SDK, and saves the tensors that it got for the test to compare.
CLIENT = """
import sys, warnings, torch, streamer
url, source, output = sys.argv[1:]
# Fail on a warning, since `via=` only warns when it gives up on the daemon.
warnings.simplefilter("error", streamer.StreamerWarning)
client, reports = streamer.Client(url), []
status = client.load(source, name="mixed", device="cpu", progress=reports.append)
assert reports and status.state == "ready"
attached = client.attach("mixed", id=status.id)
assert attached["tied"].data_ptr() == attached["layers.0.weight"].data_ptr()
assert client.status("mixed").clients == 1
assert "mixed" in [model.name for model in client.models()]
try:
    client.unload("mixed")
except streamer.DaemonError as error:
    assert error.code == "conflict"
else:
    raise AssertionError("the attachment holds no lease")
via = streamer.load(source, dtype=torch.float16, via=client)
client.unload("mixed", force=True)
torch.save([{name: it.clone() for name, it in got.items()} for got in (attached, via)], output)
"""


@pytest.fixture(scope="module")
def model():
    """Mixed dtypes, a tie, a strided view, and more bytes than a peer is asked for at once."""
    tensors = small_model()
    return tensors | {
        "large": random_tensor((9 << 20,), torch.uint8),
        "tied": tensors["layers.0.weight"],
        "transposed": tensors["layers.1.gate"].t(),
    }


@pytest.fixture(scope="module")
def sources(shared_origin):
    folder, tensors = shared_origin.root, small_model(width=16)
    for name in ("model.safetensors", "model.pt", "model.tensors"):
        streamer.save(tensors, folder / name)
    streamer.save(tensors, folder / "passphrase.tensors", key="a passphrase")
    streamer.save(tensors, folder / "raw-key.tensors", key=RAW_KEY)
    write_sharded(tensors, folder / "shards")
    write(tensors, folder / "variants/model.fp16.safetensors")
    return {"file": str(folder), "http": shared_origin.url}


@pytest.mark.parametrize(
    ("case", "scheme"),
    [(case, "file") for case in REQUESTS] + [(case, "http") for case in ("plain", "pt", "shards")],
)
def test_both_daemons_give_a_model_the_same_id(daemons, sources, case, scheme):
    file, fields = REQUESTS[case]
    body = {"source": f"{sources[scheme]}/{file}", "device": "cpu", **fields}
    ids = []
    for daemon in daemons.values():
        status, reply = daemon.call("POST", "/load", body)
        assert status == 200, reply
        ids.append(reply["id"])
        daemon.call("DELETE", f"/models/{reply['id']}")
    assert ids[0] == ids[1]


def test_old_client_uses_a_new_daemon(release, daemons, model, tmp_path):
    source, output = tmp_path / "model.pt", tmp_path / "output.pt"
    torch.save(model, source)

    release.run("-c", CLIENT, daemons["new"].url, source, output)

    attached, via = torch.load(output)
    assert_identical(attached, model)
    assert_identical(via, cast(model, torch.float16))


def test_new_client_uses_an_old_daemon(daemons, model, tmp_path, monkeypatch):
    source, output = tmp_path / "model.pt", tmp_path / "output.pt"
    torch.save(model, source)

    # Run the same script in this process, which has imported torch already.
    monkeypatch.setattr("sys.argv", ["client", daemons["old"].url, str(source), str(output)])
    exec(CLIENT, {})

    attached, via = torch.load(output)
    assert_identical(attached, model)
    assert_identical(via, cast(model, torch.float16))


def test_new_client_is_told_what_an_old_daemon_cannot_do(daemons, sources):
    client = streamer.Client(daemons["old"].url)
    status = client.load(f"{sources['file']}/model.pt", name="m", follow=False, code=False)
    assert (status.version, status.following, files_of(client, "m")) == (None, None, None)
    for call in (client.history, client.rollback, lambda name: next(client.watch(name))):
        with pytest.raises(streamer.DaemonError, match="upgrade the daemon"):
            call("m")
    client.unload("m")


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("model.safetensors", {}),
        ("model.safetensors", {"verify": True}),
        ("model.safetensors", {"dtype": "bfloat16"}),
        ("model.pt", {}),
        ("model.tensors", {}),
    ],
    ids=["plain", "verify", "dtype", "pt", "tensorizer"],
)
@pytest.mark.parametrize(("holder", "taker"), [("old", "new"), ("new", "old")])
def test_daemon_takes_a_model_from_a_peer(daemons, origin, model, holder, taker, file, fields):
    streamer.save(model, origin.root / file)
    source = f"{origin.url}/{file}"
    held = streamer.Client(daemons[holder].url).load(source, device="cpu", **fields)

    client = streamer.Client(daemons[taker].url)
    client.load(source, device="cpu", **fields)

    expected = cast(model, torch.bfloat16) if "dtype" in fields else model
    assert_identical(client.attach(held.id), expected)
    # Check the log too, since a daemon falls back to the origin when its peers fail.
    lines = daemons[taker].log.read_text().splitlines()
    events = [json.loads(line) for line in lines if "taken_from_peers" in line]
    assert [event["complete"] for event in events if event["id"] == held.id] == [True]
