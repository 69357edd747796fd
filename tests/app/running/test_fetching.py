"""Where the command of `streamer run` gets its weights from."""

import json
import subprocess
from pathlib import Path

import pytest

import streamer
from streamer.units import MiB
from tests.rigs.cgroups import memory_limit
from tests.rigs.daemons import names
from tests.rigs.processes import wait_until
from tests.rigs.tensors import assert_identical, small_model, write, write_sparse

from .conftest import ENGINE, RUN


def copy_of(folder, **options):
    """Load as an engine does, which keeps none of the shared memory."""
    return {name: it.clone() for name, it in streamer.load(folder, **options).items()}


def tensor_reads(origin):
    return sorted((it.path, it.start) for it in origin.answers if it.start and it.status < 300)


def test_one_fetch_serves_every_read_and_is_then_let_go(run, origin, model, tensors, monkeypatch):
    late = max(model.glob("*.safetensors")).name

    def meddle(answer):
        if answer.start and answer.path.endswith(late):
            answer.cut, answer.then = 0, "resume"

    origin.meddle = meddle
    running = run(f"{origin.url}/llama", "--linger", 0)
    assert (running.folder / "config.json").read_text() == (model / "config.json").read_text()
    assert not (running.folder / "modeling.py").exists()
    wait_until(lambda: len({path for path, _ in tensor_reads(origin)}) == 3)  # Nobody has asked.
    with streamer.open(running.folder) as slower:
        arriving = streamer.stream(running.folder)
        name, tensor = next(arriving)
        first = {name: tensor.clone()}
        origin.gate.set()
        assert_identical(first | {name: it.clone() for name, it in arriving}, tensors)
        assert_identical({name: it.clone() for name, it in slower.stream(tensors)}, tensors)
        fetched = tensor_reads(origin)  # The late one may have been asked for again.
        assert sum(not path.endswith(late) for path, _ in fetched) == 2
        assert running.holds_memory
    del tensor, slower
    assert "libtorch" not in Path(f"/proc/{running.process.pid}/maps").read_text()
    wait_until(lambda: not running.holds_memory)
    assert_identical(copy_of(running.folder), tensors)
    assert len(tensor_reads(origin)) > len(fetched)
    write({"other": first[name]}, model / late)
    with pytest.raises(streamer.IntegrityError, match="no longer the version"):
        streamer.load(running.folder)
    assert running.finish(7) == ""
    running.wait_until_nothing_is_left()


def test_a_named_daemon_keeps_only_what_others_hold(run, daemon, client, model, tensors):
    shared = run(model, "--url", daemon.url, "--linger", 0)
    wait_until(client.models)
    client.load(model, name="theirs", device="cpu")
    assert_identical(copy_of(shared.folder), tensors)
    assert not shared.holds_memory
    wait_until(lambda: names(client) == ["theirs"])

    named = run("streamer://theirs", "--url", daemon.url)
    assert named.folder != shared.folder
    wait_until(lambda: len(names(client)) == 2)
    client.unload("theirs")
    model.rename(model.with_name("gone"))
    assert_identical(copy_of(named.folder), tensors)
    named.process.kill()
    wait_until(lambda: not client.models())
    named.wait_until_nothing_is_left()


def test_a_model_that_does_not_fit_its_cgroup_is_streamed(run, tmp_path):
    (folder := tmp_path / "large").mkdir()
    (folder / "config.json").write_text("{}")
    write_sparse(folder / "model.safetensors", [MiB] * 1024)
    with memory_limit(512 * MiB) as group:
        running = run(folder, wrap=group.command)
        with streamer.open(running.folder) as checkpoint:
            [tensor] = checkpoint.read([next(iter(checkpoint.info.tensors))])
        assert tensor.nbytes == MiB and not running.holds_memory
        assert "does not fit in host memory" in running.finish()


def test_a_damaged_file_is_refused_even_at_the_origin(run, tmp_path, tensors):
    (tmp_path / "config.json").write_text("{}")
    streamer.save(tensors, path := tmp_path / "mine.safetensors")
    path.write_bytes(path.read_bytes()[:-6] + b"damage")
    running = run(path, "--verify")
    assert "the fetch failed" in running.process.stderr.readline()
    with pytest.raises(streamer.IntegrityError):
        streamer.load(running.folder)


def test_vllm_is_given_mistrals_own_layout(run, origin, model):
    (model / "params.json").write_text("{}")
    write(own := small_model(1), model / "consolidated.safetensors")
    running = run(f"{origin.url}/llama", command=[*ENGINE, "vllm"])
    with streamer.open(running.folder, files=["consolidated*.safetensors"]) as checkpoint:
        assert_identical(dict(checkpoint.stream(own)), own)
    assert {path for path, _ in tensor_reads(origin)} == {"/llama/consolidated.safetensors"}
    assert len(set(fetched := tensor_reads(origin))) == len(fetched) and running.holds_memory


def test_each_component_of_a_pipeline_is_fetched(run, tmp_path):
    parts = {"unet": small_model(1), "vae": small_model(2), "scheduler": None}
    (root := tmp_path / "pipeline").mkdir()
    (root / "model_index.json").write_text(json.dumps(dict.fromkeys(parts, ("diffusers", "X"))))
    for name, tensors in parts.items():
        (root / name).mkdir()
        (root / name / "config.json").write_text("{}")
        if tensors:
            write(tensors, root / name / "diffusion_pytorch_model.safetensors")
    (root / "unet/mine.py").touch()
    running = run(root, command=[*ENGINE, "--trust-remote-code"])
    assert (running.folder / "unet/mine.py").exists()
    held = [streamer.load(running.folder / name) for name in ("unet", "vae")]
    root.rename(tmp_path / "gone")
    assert_identical(held[0], parts["unet"])
    assert_identical(streamer.load(running.folder / "vae"), parts["vae"])


@pytest.mark.parametrize(
    ("source", "program", "cause"),
    [("absent", "touch", "does not exist"), ("llama", "no-such-program", "not a program")],
)
def test_bad_input_starts_nothing(model, tmp_path, monkeypatch, source, program, cause):
    monkeypatch.setenv("STREAMER_FOLDER_ROOT", str(tmp_path / "folders"))
    command = [*RUN, source, "--", program, "started", "{}"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 1 and done.stderr.startswith("error: ") and cause in done.stderr
    assert not (tmp_path / "started").exists() and not list(tmp_path.glob("folders/*"))
