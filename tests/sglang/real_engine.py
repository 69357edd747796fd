"""Stock engines that generate: from each kind of source, and after updates."""

import asyncio
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import streamer
from tests.conftest import require_program
from tests.integrations.reference import edit_weights
from tests.rigs import processes
from tests.rigs.origin import start_origin
from tests.sources.stores import start_hub

from .rig import (
    REQUEST,
    SERVING,
    Failed,
    answer_of,
    engine,
    generate,
    import_sglang,
    kill_tree,
    save,
)

import_sglang()
pytestmark = pytest.mark.timeout(300)
# Large enough that its headers, which every rank reads, are a small part of it.
SIZES = {"hidden_size": 256, "intermediate_size": 2048}


class Model:
    """A checkpoint, and what SGLang's own loader makes of it on a fresh start."""

    def __init__(self, folder):
        self.folder, self.tensors = folder, load_file(folder / "model.safetensors")
        with engine(folder, "auto") as call:
            # A prompt that is partly cached is summed in another order, which moves the last bits.
            answer = call(generate)
        self.answer = [(token, pytest.approx(logprob, abs=1e-4)) for token, logprob in answer]


@pytest.fixture(scope="session")
def old(tmp_path_factory):
    return Model(save(tmp_path_factory.mktemp("old"), **SIZES))


@pytest.fixture(scope="session")
def new(old, tmp_path_factory):
    """It differs in 2% of the elements, so it is published as a delta."""
    folder = shutil.copytree(old.folder, tmp_path_factory.mktemp("new") / "model")
    torch.manual_seed(1)
    flips = {n: torch.where(torch.rand(it.shape) < 0.02, -it, it) for n, it in old.tensors.items()}
    edit_weights(folder, flips)
    model = Model(folder)
    assert tokens(model.answer) != tokens(old.answer)
    return model


def tokens(answer):
    return [token for token, _ in answer]


def asking(engine, path, **fields):
    from sglang.srt.managers.io_struct import UpdateWeightFromDiskReqInput

    request = UpdateWeightFromDiskReqInput(model_path=str(path), **fields)
    return engine.tokenizer_manager.update_weights_from_disk(request)


def update(engine, path, fields=None):
    """The failure's message, if it failed."""
    if fields:
        succeeded, message, _ = engine.loop.run_until_complete(asking(engine, path, **fields))
    else:
        succeeded, message, _ = engine.update_weights_from_disk(str(path))
    return None if succeeded else message


def begin_update(engine, path):
    engine.updating = engine.loop.create_task(asking(engine, path))


def is_updating(engine):
    engine.loop.run_until_complete(asyncio.sleep(0.05))
    return not engine.updating.done()


def answers_across_update(engine, path):
    """Four clients ask without a break, until each has begun a request after the update."""

    async def client():
        answers, is_last = [], False
        while not is_last:
            is_last = updating.done()
            answers.append(answer_of(await engine.async_generate(**REQUEST)))
        return answers

    updating = engine.loop.create_task(asking(engine, path))
    clients = [engine.loop.create_task(client()) for _ in range(4)]
    return engine.loop.run_until_complete(asyncio.gather(*clients))


def update_while_paused(engine, path):
    from sglang.srt.managers import io_struct

    async def attempt(manager=engine.tokenizer_manager):
        long = {"sampling_params": REQUEST["sampling_params"] | {"max_new_tokens": 400}}
        replies = await engine.async_generate(**REQUEST | long, stream=True)
        await anext(replies)
        await manager.pause_generation(io_struct.PauseGenerationReqInput(mode="in_place"))
        _, message, _ = await asking(engine, path)
        await manager.continue_generation(io_struct.ContinueGenerationReqInput())
        manager.abort_request(abort_all=True)
        async for _ in replies:
            pass
        return message

    return engine.loop.run_until_complete(attempt())


def info(engine):
    manager = engine.tokenizer_manager
    return manager.served_model_name, manager.config_value("weight_version")


def test_from_a_folder_and_bad_updates_leave_it_serving(old, new, tmp_path):
    name = "model.layers.1.self_attn.k_proj.weight"
    lacking, reshaped, cut = (shutil.copytree(new.folder, tmp_path / it) for it in "abc")
    edit_weights(lacking, {name: None})
    edit_weights(reshaped, {name: torch.zeros(8, 8)})
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-9])
    with engine(old.folder) as call, start_origin(new.folder) as failing:
        failing.meddle = lambda answer: answer.start and answer.refuse(403)
        assert call(generate) == old.answer
        for bad, cause in [
            (lacking, name),
            (reshaped, f"{name} is torch.float32 [8, 8]"),
            (cut, "model.safetensors"),
            (save(tmp_path / "qwen", "Qwen2", **SIZES), "q_proj.bias"),
            (tmp_path / "nowhere", "nowhere"),
            (f"{failing.url}/model.safetensors", "403"),
        ]:
            assert cause in call(update, bad)
            assert call(generate) == old.answer
        assert "unfinished" in call(update_while_paused, new.folder)
        assert call(generate) == old.answer
        # The prompt is in the radix cache by now, which must go even if the caller says otherwise.
        assert call(update, new.folder, {"flush_cache": False}) is None
        assert call(generate) == new.answer
        assert call(update, new.folder) is None
        assert call(update, old.folder, {"load_format": "auto"}) is None
        assert call(generate) == old.answer


def test_an_incomplete_checkpoint_stops_the_start(old, tmp_path, capfd):
    folder = shutil.copytree(old.folder, tmp_path / "model")
    edit_weights(folder, {"model.layers.0.mlp.up_proj.weight": None})
    with pytest.raises(Failed), engine(folder):
        pass
    assert "lacks 'model.layers.0.mlp.up_proj.weight'" in capfd.readouterr().err


def test_from_minio_and_updated_from_the_hub(old, new, minio, tmp_path, monkeypatch):
    with start_hub(tmp_path / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.api.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        shutil.copytree(new.folder, hub.commit(), dirs_exist_ok=True)
        with engine(minio.upload(old.folder, "old")) as call:
            assert call(generate) == old.answer
            assert call(update, "hf://org/repo") is None
            assert call(info)[0] == "models/old"
            assert call(generate) == new.answer
        with engine("org/repo") as call:
            assert call(generate) == new.answer


def test_from_a_name_with_its_origin_stopped_and_after_the_name_moves(
    old, new, tmp_path, monkeypatch
):
    require_program("minio")
    with ExitStack() as stack:
        with processes.start_minio(tmp_path) as minio:
            daemon = stack.enter_context(processes.start_daemon(tmp_path, env=minio.environment))
            client = streamer.Client(daemon.url)
            client.load(minio.upload(old.folder, "old"), name="prod")
            client.load(minio.upload(new.folder, "new"), name="next")
        monkeypatch.setenv("STREAMER_URL", daemon.url)
        with engine("streamer://prod") as call:
            assert call(generate) == old.answer
            client.alias("prod", "next")
            assert call(update, "streamer://prod") is None
            assert call(generate) == new.answer
            client.rollback("prod")
            assert call(update, "streamer://prod") is None
            assert call(generate) == old.answer
            with streamer.Publisher("streamer://policy", via=client) as publisher:
                publisher.publish(new.tensors)
            assert call(update, "streamer://policy") is None
            assert (call(generate), call(info)[0]) == (new.answer, "prod")


def test_an_engine_of_another_format_can_update_through_ours(old, new, origin, tmp_path):
    edit_weights(shutil.copytree(new.folder, tmp_path / "bad"), {"model.norm.weight": None})
    shutil.copytree(new.folder, tmp_path / "good")
    with engine(old.folder, "auto") as call:
        ours = {"load_format": "streamer"}
        assert "model.norm.weight" in call(update, f"{origin.url}/bad/", ours)
        assert call(generate) == old.answer
    with engine(old.folder, "auto") as call:
        assert call(update, f"{origin.url}/good/", ours) is None
        assert call(generate) == new.answer


def test_it_serves_while_an_update_is_staged(old, new):
    with engine(old.folder) as call, start_origin(new.folder) as origin:
        origin.hold_tensors()
        call(begin_update, f"{origin.url}/model.safetensors")
        processes.wait_until(lambda: call(is_updating) and any(it.start for it in origin.answers))
        assert call(generate) == old.answer
        assert call(is_updating)
        origin.gate.set()
        processes.wait_until(lambda: not call(is_updating))
        assert call(generate) == new.answer


def test_it_follows_a_channel_by_deltas_and_never_mixes_versions(old, new, tmp_path):
    size = (old.folder / "model.safetensors").stat().st_size
    with streamer.Publisher(tmp_path / "c", old.folder) as publisher, start_origin(tmp_path) as web:
        first, channel = publisher.publish(old.tensors), f"{web.url}/c/"
        with engine(channel) as call:
            assert call(generate) == old.answer
            assert call(update, channel) is None
            web.answers.clear()
            second = publisher.publish(new.tensors)
            for answers in call(answers_across_update, channel):
                seen = list(map(tokens, answers))
                olds = seen.count(tokens(old.answer))
                assert seen[olds:] == [tokens(new.answer)] * (len(seen) - olds) != []
            assert call(generate) == new.answer
            assert call(info)[1] == str(second)
            assert web.served < size / 2
            assert "99" in call(update, channel, {"manifest": {"version": 99}})
            assert call(update, channel, {"manifest": {"version": first}}) is None
            assert call(generate) == old.answer


@pytest.mark.parametrize("layout", ["tp_size", "pp_size", "dp_size"])
def test_two_ranks_share_a_read_and_move_together(layout, old, new, tmp_path):
    size = (old.folder / "model.safetensors").stat().st_size
    reads = 2 if layout == "dp_size" else 1  # Replicas have no process group in common.
    lacking = shutil.copytree(new.folder, tmp_path / "lacking")
    edit_weights(lacking, {"model.layers.1.mlp.down_proj.weight": None})
    with (
        start_origin(old.folder) as before,
        start_origin(new.folder) as after,
        streamer.Publisher(tmp_path / "channel") as publisher,
        engine(f"{before.url}/", **{layout: 2}) as call,
    ):

        def both():
            """Each replica answers once. Ranks add in another order, so logprobs may differ."""
            return [tokens(call(generate)) for _ in range(2)]

        assert size <= before.served < 1.15 * reads * size
        assert "layers.1.mlp.down_proj" in call(update, lacking)
        assert both() == [tokens(old.answer)] * 2
        assert call(update, f"{after.url}/") is None
        assert size <= after.served < 1.15 * reads * size
        assert both() == [tokens(new.answer)] * 2
        for model in (old, new):
            publisher.publish(model.tensors)
            assert call(update, tmp_path / "channel") is None
            assert both() == [tokens(model.answer)] * 2


def test_the_one_line(old, new, minio, tmp_path):
    """Nothing is forked or replaced here: each of SGLang's processes finds the plugin itself."""
    programs, port = Path(sys.executable).parent, processes.free_port()
    flags = [
        f"--{k.replace('_', '-')}" + ("" if v is True else f"={v}") for k, v in SERVING.items()
    ]
    command = [programs / "streamer", "run", minio.upload(old.folder, "old"), "--"]
    command += [programs / "sglang", "serve", "--model-path", "{}", "--load-format", "streamer"]
    command += [*flags, "--port", port, "--skip-server-warmup", "--admin-api-key", "test"]
    url, log = f"http://127.0.0.1:{port}", tmp_path / "log"

    def post(path, body):
        status, reply = processes.call(url, "POST", path, body, {"Authorization": "Bearer test"})
        assert status == 200, reply
        return reply

    with processes.running(command, log) as process:
        try:

            def is_up():
                assert process.poll() is None, log.read_text()
                return processes.answers(url, "/model_info")

            processes.wait_until(is_up, 240)
            assert answer_of(post("/generate", REQUEST)) == old.answer
            post("/update_weights_from_disk", {"model_path": minio.upload(new.folder, "new")})
            assert answer_of(post("/generate", REQUEST)) == new.answer
        finally:
            kill_tree(process.pid)
