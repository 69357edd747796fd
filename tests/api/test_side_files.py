"""`model_folder` and `streamer folder`."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import streamer
from tests.rigs.tensors import write

CONFIG = "/model/config.json"
SIDE_FILES = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b"t" * 200_000,
    "merges.txt": b"",
    "chat_template.jinja": b"{{ messages }}",
}


def contents(folder):
    """Its side files. `test_stand_ins.py` looks at the rest."""
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    found = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    return {name: data for name, data in found.items() if ".safetensors" not in name}


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


@pytest.fixture
def model(tensors, tmp_path):
    folder = write(tensors, tmp_path / "model" / "model.safetensors").parent
    put(folder, SIDE_FILES | {"modeling.py": b"1 / 0", "model.safetensors.index.json": b"{}"})
    return folder


def test_a_local_folder_is_its_own(model, folder_root):
    for source in (
        model,
        model / "model.safetensors",
        model.as_uri(),
        [model / "model.safetensors"],
    ):
        assert streamer.model_folder(source) == model
    assert not folder_root.exists()


def test_a_listed_store_gives_every_side_file_and_no_code(model, minio):
    more = {"odd_vocab.txt": b"a", "additional_chat_templates/tools.jinja": b"b"}
    put(model, more | {"onnx/config.json": b"{}", "additional_chat_templates/x.py": b"1 / 0"})
    assert contents(streamer.model_folder(minio.upload(model, "listed"))) == SIDE_FILES | more


def test_the_hub(smollm):
    found = contents(streamer.model_folder("hf://HuggingFaceTB/SmolLM2-135M-Instruct"))
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        assert found[name] == (smollm / name).read_bytes()


def test_one_folder_however_the_model_is_named(model, origin, folder_root):
    urls = ["model", "model/", "model/model.safetensors", "model?sig=secret1", "model?sig=secret2"]
    with ThreadPoolExecutor(len(urls)) as pool:
        (folder,) = set(pool.map(lambda url: streamer.model_folder(f"{origin.url}/{url}"), urls))
    assert folder.parent == folder_root and contents(folder) == SIDE_FILES
    assert streamer.model_folder(f"{origin.url}/model?revision=2") != folder


def test_the_folder_follows_its_source(model, origin):
    folder = streamer.model_folder(f"{origin.url}/model")
    untouched = (folder / "merges.txt").stat().st_ino
    (model / "chat_template.jinja").unlink()
    put(model, {"config.json": b'{"model_type": "qwen2"}'})
    put(folder, {"tokenizer.json": b"damaged"})
    with (folder / "config.json").open("rb") as reading:
        assert streamer.model_folder(f"{origin.url}/model") == folder
        assert reading.read() == SIDE_FILES["config.json"]  # Replaced, not rewritten.
    kept = ("config.json", "tokenizer.json", "merges.txt")
    assert contents(folder) == {name: (model / name).read_bytes() for name in kept}
    assert (folder / "merges.txt").stat().st_ino == untouched


def test_a_source_that_changes_between_two_files_is_fetched_again(model, origin):
    newer = {name: data + b" " for name, data in SIDE_FILES.items() if name != "tokenizer.json"}

    def meddle(answer):
        if answer.path.endswith("/config.json") and answer.body == SIDE_FILES["config.json"]:
            put(model, newer)  # This answer is still the old one.

    origin.meddle = meddle
    assert contents(streamer.model_folder(f"{origin.url}/model")) == SIDE_FILES | newer
    origin.meddle = lambda a: put(model, {"config.json": a.body + b" "} if a.path == CONFIG else {})
    (model / "merges.txt").unlink()
    with pytest.raises(streamer.IntegrityError, match="keep changing"):
        streamer.model_folder(f"{origin.url}/model")


def test_a_folder_never_holds_files_of_two_versions(model, origin, monkeypatch):
    folder, seen = streamer.model_folder(f"{origin.url}/model"), []
    put(model, newer := {name: data + b" " for name, data in SIDE_FILES.items()})
    write_bytes = Path.write_bytes

    def look_and_write(path, data):
        seen.append(contents(folder))
        return write_bytes(path, data)

    monkeypatch.setattr(Path, "write_bytes", look_and_write)
    streamer.model_folder(f"{origin.url}/model")
    assert seen == [SIDE_FILES] * (len(newer) + 1) and contents(folder) == newer
    assert list(folder.parent.iterdir()) == [folder]


def test_a_failure_changes_nothing(model, origin):
    folder = streamer.model_folder(f"{origin.url}/model")
    put(model, {"config.json": b"{}"})
    origin.meddle = lambda answer: answer.refuse(500) if "tokenizer.json" in answer.path else None
    with pytest.raises(streamer.SourceError, match=r"tokenizer\.json"):
        streamer.model_folder(f"{origin.url}/model", config=streamer.Config(retries=0))
    assert contents(folder) == SIDE_FILES


def test_the_disk_cache_stands_in_for_an_origin_that_is_down(model, origin, tmp_path):
    put(model, files := SIDE_FILES | {"merges.txt": b"a b"})
    config = streamer.Config(cache_dir=tmp_path / "cache", retries=0)
    streamer.model_folder(f"{origin.url}/model", config=config)
    origin.meddle = lambda answer: answer.refuse(503)
    with pytest.warns(streamer.StreamerWarning):
        folder = streamer.model_folder(f"{origin.url}/model", config=config, root=tmp_path / "new")
    assert contents(folder) == files


@pytest.mark.parametrize(("status", "body"), [(403, b""), (200, b"<!DOCTYPE html><html>Hi</html>")])
def test_other_ways_to_say_that_a_file_is_absent(model, origin, status, body):
    origin.meddle = lambda answer: answer.refuse(status, body) if answer.status == 404 else None
    assert contents(streamer.model_folder(f"{origin.url}/model")) == SIDE_FILES


def test_errors(model, origin):
    with pytest.raises(streamer.SourceError, match="STREAMER_FOLDER_ROOT"):
        streamer.model_folder(f"{origin.url}/model", root=model / "config.json")
    (model / "config.json").unlink()
    for source in (model, f"{origin.url}/model?sig=secret"):
        with pytest.raises(streamer.SourceError, match=r"model has no config\.json"):
            streamer.model_folder(source)
    with pytest.raises(streamer.SourceError, match="does not exist"):
        streamer.model_folder(model / "absent.safetensors")


def test_the_command(model, origin, tmp_path):
    command = [sys.executable, "-m", "streamer_app", "folder", f"{origin.url}/model"]
    command += ["--root", tmp_path / "root"]
    printed = subprocess.check_output(command, text=True).removesuffix("\n")
    assert json.loads(subprocess.check_output([*command, "--json"])) == {"folder": printed}
    (folder,) = (tmp_path / "root").iterdir()
    assert str(folder) == printed and contents(folder) == SIDE_FILES
