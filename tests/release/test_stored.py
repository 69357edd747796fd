"""Files, a disk cache and a state folder, as the release wrote them, open whole."""

import json
import shutil

import pytest
import torch

import streamer
from tests.rigs.daemons import files_of
from tests.rigs.tensors import assert_identical, cast, random_tensor, small_model

METADATA = {"format": "pt", "licence": "MIT"}
# What the release saves, as the arguments of `save` for each destination.
SAVED = {
    "model.safetensors": {"metadata": METADATA},
    "model.pt": {},
    "model.tensors": {},
    "passphrase.tensors": {"key": "a passphrase"},
    "raw-key.tensors": {"key": bytes(range(32))},
    "shards": {"shard_bytes": 1 << 20},
}
# Leave the passphrase out of repeated checks, since deriving its key takes a second.
QUICK = [name for name in SAVED if name != "passphrase.tensors"]
CACHED = ["model.safetensors", "model.pt", "model.tensors", "shards"]

WRITER = """
import ast, sys, torch, streamer
folder, url, saved, cached = *sys.argv[1:3], *map(ast.literal_eval, sys.argv[3:])
tensors = torch.load(f"{folder}/input.pt")
for name, options in saved.items():
    streamer.save(tensors, f"{folder}/{name}", **options)
for name in cached:
    for cache in ("cache", "cache-for-outage"):
        streamer.load(f"{url}/{name}", config=streamer.Config(cache_dir=f"{folder}/{cache}"))
"""


@pytest.fixture(scope="module")
def model():
    """Mixed dtypes, a tie, a strided view, and a tensor larger than a piece of the cache."""
    tensors = small_model()
    return tensors | {
        "large": random_tensor((5 << 20,), torch.uint8),
        "tied": tensors["layers.0.weight"],
        "transposed": tensors["layers.1.gate"].t(),
        "empty": torch.empty(0, 3),
    }


@pytest.fixture(scope="module")
def stored(release, model, shared_origin):
    """The folder in which the release has saved its files and filled its caches."""
    folder = shared_origin.root
    torch.save(model, folder / "input.pt")
    release.run("-c", WRITER, folder, shared_origin.url, SAVED, CACHED)
    return folder


@pytest.mark.parametrize(
    ("name", "verify"), [(name, True) for name in SAVED] + [(name, False) for name in QUICK]
)
def test_saved_file_opens_whole(stored, model, name, verify):
    loaded = streamer.load(stored / name, verify=verify, key=SAVED[name].get("key"))
    assert_identical(loaded, model)


def test_saved_metadata_shards_and_ties_are_found(stored):
    assert streamer.inspect(stored / "model.safetensors").metadata.items() >= METADATA.items()
    assert len(streamer.inspect(stored / "shards").files) > 1
    loaded = streamer.load(stored / "model.pt")
    assert loaded["tied"].data_ptr() == loaded["layers.0.weight"].data_ptr()


@pytest.mark.parametrize("name", QUICK)
def test_damage_to_a_saved_file_is_caught(stored, tmp_path, name):
    source = tmp_path / name
    (shutil.copytree if name == "shards" else shutil.copy)(stored / name, source)
    files = source.iterdir() if source.is_dir() else [source]
    # The middle of the largest file lies in `large`, which is over half of the model.
    file = max(files, key=lambda path: path.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)

    with pytest.raises(streamer.IntegrityError):
        streamer.load(source, verify=True, key=SAVED[name].get("key"))


@pytest.mark.parametrize("name", CACHED)
def test_cache_spares_the_origin(stored, shared_origin, model, name):
    config = streamer.Config(cache_dir=stored / "cache")
    shared_origin.answers.clear()

    assert_identical(streamer.load(f"{shared_origin.url}/{name}", config=config), model)

    # The origin is asked only for each file's version, with a request for its first bytes.
    assert [answer.start for answer in shared_origin.answers if answer.start] == []
    assert max(len(answer.body) for answer in shared_origin.answers) <= 64 << 10


@pytest.mark.parametrize("name", CACHED)
def test_cache_stands_in_for_an_origin_that_is_down(
    stored, shared_origin, model, monkeypatch, name
):
    config = streamer.Config(cache_dir=stored / "cache-for-outage", retries=0)
    monkeypatch.setattr(shared_origin, "meddle", lambda answer: answer.refuse(503))

    with pytest.warns(streamer.StreamerWarning):
        loaded = streamer.load(f"{shared_origin.url}/{name}", config=config)

    assert_identical(loaded, model)


def test_new_daemon_adopts_the_state_folder(versions, stored, model, tmp_path):
    state = tmp_path / "state"
    sources = tmp_path / "sources"
    sources.mkdir()
    requests = {
        "plain": ("model.safetensors", {"pin": True, "verify": True}),
        "team/views": ("model.pt", {}),
        "half": ("model.safetensors", {"dtype": "float16"}),
        "secret": ("raw-key.tensors", SAVED["raw-key.tensors"]),
    }
    requests["alias"] = requests["half"]
    flags = ("--socket", tmp_path / "attach.sock")
    variables = {"STREAMER_STATE_DIR": str(state)}

    with versions["old"].start_daemon(tmp_path, *flags, env=variables) as daemon:
        client = streamer.Client(daemon.url)
        for name, (file, fields) in requests.items():
            if not (sources / file).exists():
                shutil.copy(stored / file, sources)
            client.load(sources / file, name=name, device="cpu", **fields)
        before = listing(daemon)
    # Remove the sources, so that the weights can only come from the state folder.
    shutil.rmtree(sources)

    with versions["new"].start_daemon(tmp_path, *flags, env=variables) as daemon:
        assert sorted(before) == sorted(requests)
        assert listing(daemon) == before
        client = streamer.Client(daemon.url)
        for name, (_, fields) in requests.items():
            expected = cast(model, torch.float16) if "dtype" in fields else model
            assert_identical(client.attach(name), expected)
        views = client.attach("team/views")
        assert views["tied"].data_ptr() == views["layers.0.weight"].data_ptr()

        # A migrated name has a history and no files, and can be moved and rolled back.
        assert json.loads((state / "models.json").read_text())["version"] == 2
        assert [it.id for it in client.history("plain")] == [before["plain"]["id"]]
        assert files_of(client, "plain") is None
        client.alias("plain", "half")
        client.rollback("plain")
        assert listing(daemon) == before


def listing(daemon):
    """What a restart must keep of each model, by name."""
    keys = ("id", "source", "state", "device", "tier", "bytes", "tensors", "pinned", "verified")
    models = daemon.call("GET", "/models")[1]
    return {model["name"]: {key: model[key] for key in keys} for model in models}
