import functools
import http.server
import json
import shutil
import threading

import pytest
import torch

import streamer
from streamer import Publisher
from streamer.formats.channel.head import HEAD
from streamer.sources.http import source as http_source
from tests.conftest import require_program
from tests.rigs.processes import free_port, start_nginx
from tests.rigs.tensors import assert_identical, cast, random_tensor, small_model, write

from .rig import folder_of, nbytes, newest, publish_steps, stepped, update


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 4
    path.write_bytes(data)


def fetched(origin):
    """The files that were served since the last call, without their folders' tokens."""
    paths = {it.path.removeprefix("/channel/") for it in origin.answers if it.status < 300}
    origin.answers.clear()
    return {f"{int(it[1:7])}/{it.partition('/')[2].split('-')[0]}" for it in paths - {HEAD}}


def test_every_option_applies_to_a_version(channel, small_blocks):
    expected = publish_steps(channel, 3)[2]
    load = functools.partial(streamer.load, channel, version=2)
    assert_identical(load(dtype="bf16"), cast(expected, torch.bfloat16))
    assert_identical(load(include="steps"), {"steps": expected["steps"]})
    assert_identical(load(verify=True, mmap=True), expected)
    assert_identical(dict(streamer.stream(channel, version=2)), expected)
    assert_identical(load(config=streamer.Config(chunk_bytes=4096, staging_bytes=8192)), expected)
    halves = {k: v[:, 128:] if k.endswith("weight") else v for k, v in expected.items()}
    assert_identical(load(shard=streamer.Shard(1, 2, {"*.weight": 1})), halves)
    with streamer.open(channel, version=2) as opened:
        [part] = opened.read([streamer.Read("layers.1.gate", slices=(slice(9, 99), slice(3, 5)))])
    assert_identical({"": part}, {"": expected["layers.1.gate"][9:99, 3:5]})
    assert streamer.inspect(channel).bytes == nbytes(expected)
    assert streamer.verify(channel).checksums["XXH3-128"] >= nbytes(expected) / 4096


def test_a_channel_may_be_named_like_a_file(tmp_path):
    versions = publish_steps(tmp_path / "policy.ckpt", 1)
    assert_identical(streamer.load(tmp_path / "policy.ckpt"), versions[1])


def test_a_module_loads_a_version(channel):
    source, target = torch.nn.Linear(30, 30), torch.nn.Linear(30, 30)
    versions = publish_steps(channel, 3, source.state_dict())
    streamer.load_into(target, channel, version=2)
    assert_identical(target.state_dict(), versions[2])


def test_versions_that_do_not_exist(channel, checkpoint):
    with Publisher(channel), pytest.raises(streamer.NotFoundError):
        streamer.load(channel)
    publish_steps(channel, 2)
    for version in (0, 3):
        with pytest.raises(streamer.NotFoundError, match="it has 1 to 2"):
            streamer.load(channel, version=version)
    for source, options in [
        *((channel, {"version": it}) for it in (-1, "2", True, 1.0)),
        (checkpoint, {"version": 1}),
        (channel, {"variant": "fp16"}),
        ([channel, checkpoint], {}),
    ]:
        with pytest.raises(streamer.OptionError):
            streamer.load(source, **options)


def test_a_server_with_listings_and_no_ranges(channel, tmp_path):
    versions = publish_steps(channel, 3)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            for end in ("", "/"):
                url = f"http://127.0.0.1:{server.server_port}/channel{end}"
                assert_identical(streamer.load(url), versions[3])
        finally:
            server.shutdown()


def test_no_cache_gives_an_old_head_or_an_earlier_channel(channel, tmp_path, origin):
    """nginx ignores the request's Cache-Control, and here keeps every answer for an hour."""
    require_program("nginx")
    port, proxy = free_port(), tmp_path / "proxy"
    proxy.mkdir()
    directives = f"""proxy_cache_path {proxy}/kept keys_zone=kept:1m;
        server {{ listen 127.0.0.1:{port};
            proxy_cache kept; proxy_cache_valid any 1h;
            location / {{ proxy_pass {origin.url}; }} }}"""
    url, config = f"http://127.0.0.1:{port}/channel", streamer.Config(cache_dir=tmp_path / "cache")
    with start_nginx(proxy, tmp_path, directives):
        for seed in (1, 2):
            with Publisher(channel) as publisher:
                for step in (1, 2):
                    model = stepped(small_model(seed), step)
                    assert publisher.publish(model) == step
                    assert_identical(streamer.load(url, config=config), model)
            shutil.rmtree(channel)


def test_a_new_version_is_read_without_waiting_out_its_second(channel, origin, monkeypatch):
    versions = publish_steps(channel, 2)
    monkeypatch.setattr(http_source, "too_fresh", lambda headers: True)
    monkeypatch.setattr("streamer.runtime.job.Job.sleep", lambda *_: pytest.fail("it slept"))
    assert_identical(streamer.load(f"{origin.url}/channel"), versions[2])


def test_the_disk_cache_keeps_a_version_and_drops_damage(channel, origin, tmp_path):
    versions = publish_steps(channel, 2)
    url, config = f"{origin.url}/channel", streamer.Config(cache_dir=tmp_path / "cache")

    def damage(answer):
        if answer.start and answer.path.endswith(".safetensors"):
            answer.body = bytes(len(answer.body))

    origin.meddle = damage
    with pytest.raises(streamer.IntegrityError):
        streamer.load(url, config=config)
    origin.meddle = lambda answer: None
    assert_identical(streamer.load(url, config=config), versions[2])
    origin.answers.clear()
    assert_identical(streamer.load(url, config=config), versions[2])
    assert not any(answer.start for answer in origin.answers)


def test_small_tensors_share_requests(channel, origin, tmp_path):
    dtypes = [torch.half, torch.float]
    model = {f"e.{n}": torch.full((400,), n / 7, dtype=dtypes[n % 2]) for n in range(1000)}
    versions = publish_steps(channel, 3, model)
    assert_identical(streamer.load(f"{origin.url}/channel", version=3), versions[3])
    assert len(origin.answers) <= 15


def test_an_update_takes_the_cheaper_way(channel, origin, tmp_path):
    models = [{"w": random_tensor((200_000,), torch.uint8, seed)} for seed in range(2)]
    for step in range(5):
        models.append(stepped(models[-1], step))
    with Publisher(channel, full_every=5) as publisher:
        versions = {publisher.publish(it): it for it in models}

    def files_for(held, version=None, **options):
        file = write(versions[held], tmp_path / "held.safetensors")
        got = update(f"{origin.url}/channel", held, file, version, **options)
        assert_identical(got, versions[version or 7])
        return {it for it in fetched(origin) if not it.endswith("manifest")}

    assert files_for(7) == set()
    assert files_for(6) == {"7/delta"}
    assert files_for(4) == {"5/delta", "6/delta", "7/delta"}  # 6 is full, but has a delta too.
    assert files_for(1) == {"6/model", "7/delta"}  # 2 is as large as the model.
    assert files_for(7, version=6) == {"6/model"}
    assert files_for(6, channel_id="0" * 16) == {"6/model", "7/delta"}
    assert files_for(6, channel_id=newest(channel).channel_id) == {"7/delta"}


def test_what_is_held_in_part_or_cast_comes_from_the_store(channel, tmp_path):
    versions = publish_steps(channel, 4)
    some = {name: it for name, it in versions[3].items() if "gate" not in name}
    for held in (some, cast(versions[3], torch.half), {"other": torch.ones(1)}):
        assert_identical(update(channel, 3, write(held, tmp_path / "h.safetensors")), versions[4])


def test_deltas_too_large_to_prefetch_are_read_as_needed(channel, tmp_path, monkeypatch):
    monkeypatch.setattr("streamer.resolve.channels._PREFETCH_BYTES", 0)
    versions = publish_steps(channel, 3)
    held = write(versions[1], tmp_path / "held.safetensors")
    assert_identical(update(channel, 1, held), versions[3])


def test_a_wrong_base_is_refused(channel, tmp_path):
    versions = publish_steps(channel, 3)
    with pytest.raises(streamer.IntegrityError, match="its base, version 2"):
        update(channel, 2, write(versions[1], tmp_path / "held.safetensors"))


@pytest.mark.parametrize("file", ["delta-00001", "manifest", "*.safetensors"])
def test_damage_is_refused(channel, file):
    versions = publish_steps(channel, 3)
    [path] = folder_of(channel, 1 if "*" in file else 3).glob(file)
    whole = path.read_bytes()
    for position in (0, len(whole) // 2, -9):
        flip(path, position)
        with pytest.raises((streamer.IntegrityError, streamer.FormatError)):
            streamer.load(channel)
        path.write_bytes(whole[:position])
        with pytest.raises(streamer.FormatError):
            streamer.load(channel)
        path.write_bytes(whole)
    assert_identical(streamer.load(channel), versions[3])
    path.unlink()
    with pytest.raises(streamer.NotFoundError):
        streamer.load(channel)


def test_a_version_in_the_wrong_place_is_refused(channel):
    publish_steps(channel, 3)
    shutil.copytree(folder_of(channel, 2), folder_of(channel, 3), dirs_exist_ok=True)
    with pytest.raises(streamer.IntegrityError, match="another version"):
        streamer.load(channel)


def test_a_load_that_keep_overtakes_gets_the_newer_version(channel, origin):
    waiting = [small_model(2)]

    def overtake(answer):
        if answer.path.endswith("manifest") and waiting:
            publisher.publish(waiting.pop())

    with Publisher(channel, full_every=1, keep=1) as publisher:
        publisher.publish(small_model(1))
        origin.meddle = overtake
        assert_identical(streamer.load(f"{origin.url}/channel"), small_model(2))


def test_a_later_format_asks_for_an_upgrade(channel):
    publish_steps(channel, 1)
    (channel / HEAD).write_text(json.dumps({"format_version": 2}))
    for use in (streamer.load, Publisher):
        with pytest.raises(streamer.FormatError, match="upgrade streamer"):
            use(channel)
