"""The folder that stands for a source: what an engine finds in it, and what a load gets from it."""

import json
import shutil
import stat
import subprocess
import sys

import pytest
import safetensors
import safetensors.torch
import torch

import streamer
from streamer.resolve.folder import FolderFiles, Holder, fetch_folder, write_folder
from streamer.resolve.folder_files import MARKER, SECRETS
from streamer.resolve.resolver import resolve
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import open_job
from streamer.spec import LoadSpec
from tests.api.test_side_files import put
from tests.conftest import missing
from tests.rigs.tensors import assert_identical, small_model, write, write_sharded
from tests.sources.conftest import hub  # noqa: F401 (a fixture)
from tests.sources.test_hub import REPO

SHARD = "model-00001-of-00003.safetensors"
DENSE = {"linear.weight": torch.arange(40_000.0)}
MISTRAL = {"tok_embeddings.weight": torch.arange(50_000.0)}
MODULES = [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]


def paths(folder):
    return {str(it.relative_to(folder)) for it in folder.rglob("[!.]*") if it.is_file()}


def header_of(path):
    data = path.read_bytes()
    return data[: 8 + int.from_bytes(data[:8], "little")]


def fetch(source, *, with_index=True):
    async def run():
        async with open_job(streamer.Config()) as job:
            index = await resolve(job, [source], LoadSpec()) if with_index else None
            return await fetch_folder(job, [source], index)

    return run_blocking(run())


@pytest.fixture
def model(tensors, tmp_path):
    """Both of Mistral's layouts, and a module of sentence-transformers."""
    folder = write_sharded(tensors, tmp_path / "model").parent
    write(MISTRAL, folder / "consolidated.safetensors")
    write(DENSE, folder / "2_Dense/model.safetensors")
    config = {"dtype": "float32", "auto_map": {"AutoModel": "modeling.Model"}}
    put(folder, {"config.json": json.dumps(config).encode(), "params.json": b"{}"})
    put(folder, {"modules.json": json.dumps(MODULES).encode(), "2_Dense/config.json": b"{}"})
    put(folder, {"modeling.py": b"from .parts import x\n1 / 0", "parts.py": b"1 / 0"})
    return folder


@pytest.fixture
def url(model, origin):
    return f"{origin.url}/model"


@pytest.fixture(params=["http", "s3"])
def source(request, url, model):
    if request.param == "http":
        return url
    return request.getfixturevalue("minio").upload(model, request.node.name.replace("[", "-")[:-1])


pytestmark = pytest.mark.filterwarnings("ignore:.*(also holds weights|carries no checksums)")


def test_it_has_every_header_and_small_file(model, source, tensors):
    folder = streamer.model_folder(source)
    assert paths(folder) == paths(model) - {"modeling.py", "parts.py"}
    for path in paths(folder):
        is_large = "/" not in path and (model / path).stat().st_size > 1 << 16
        real = header_of(model / path) if is_large else (model / path).read_bytes()
        assert (folder / path).read_bytes() == real
    assert_identical(streamer.load(folder), tensors)
    assert_identical(streamer.load(folder / "consolidated.safetensors"), MISTRAL)
    assert_identical(streamer.load(folder / "2_Dense"), DENSE)
    assert streamer.model_folder(source, code=True) == folder and paths(folder) == paths(model)


def test_every_call_follows_it(model, url, tensors, tmp_path):
    folder = streamer.model_folder(url)
    (link := tmp_path / "link").symlink_to(folder)
    assert streamer.inspect(link).tensors == streamer.inspect(model).tensors
    assert streamer.verify(folder.as_uri()).tensors == len(tensors)
    streamer.convert(folder, tmp_path / "one.safetensors")
    assert_identical(safetensors.torch.load_file(tmp_path / "one.safetensors"), tensors)
    assert_identical(streamer.load(folder / SHARD), streamer.load(model / SHARD))
    with streamer.open(folder, files=["*.pt", "cons*.safetensors"]) as checkpoint:
        assert_identical(dict(checkpoint.stream(checkpoint.info.tensors)), MISTRAL)
        assert streamer.model_folder(checkpoint) == folder


@pytest.mark.parametrize("legacy", [False, True])
def test_other_loaders_fail(model, url, tensors, legacy):
    torch.save(tensors, model / "pytorch_model.bin", _use_new_zipfile_serialization=not legacy)
    folder = streamer.model_folder(url)
    with pytest.raises(safetensors.SafetensorError):
        safetensors.safe_open(folder / SHARD, "pt")
    for mmap in (False, True):
        with pytest.raises((EOFError, RuntimeError)):
            torch.load(folder / "pytorch_model.bin", mmap=mmap)
    assert_identical(streamer.load(folder / "pytorch_model.bin"), tensors)


def test_transformers_fails_on_it_and_from_pretrained_does_not(origin, tmp_path):
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    saved = AutoModelForCausalLM.from_config(
        LlamaConfig(vocab_size=4000, num_hidden_layers=1, **sizes)
    )
    saved.save_pretrained(tmp_path / "llama")
    folder = streamer.model_folder(f"{origin.url}/llama")
    with pytest.raises(safetensors.SafetensorError):
        AutoModelForCausalLM.from_pretrained(folder)
    assert_identical(streamer.from_pretrained(folder).state_dict(), saved.state_dict())


@pytest.mark.parametrize("config", ["params.json", "adapter_config.json", "model_index.json"])
def test_other_kinds_of_model(config, tensors, origin, tmp_path):
    put(tmp_path / "m", {config: b'{"vae": ["diffusers", "AutoencoderKL"], "no": [null, null]}'})
    file = {"params.json": "consolidated", "adapter_config.json": "adapter_model"}.get(config)
    path = f"{file or 'vae/diffusion_pytorch_model'}.safetensors"
    write(tensors, tmp_path / "m" / path)
    folder = streamer.model_folder(f"{origin.url}/m")
    assert paths(folder) == {config, path}
    assert_identical(streamer.load((folder / path).parent), tensors)


def test_patterns_reach_into_subfolders(minio, tmp_path):
    put(tmp_path / "p", {"model_index.json": b"{}", "checkpoint-5/config.json": b"{}"})
    for name in ("transformer", "vocoder", "encoder"):
        write({name: torch.ones(5 << 20)}, tmp_path / "p" / name / "a b.safetensors")
    remote = minio.upload(tmp_path / "p", "patterns")
    folder = streamer.model_folder(remote)
    assert (folder / "vocoder/a b.safetensors").stat().st_size < 200
    assert not (folder / "checkpoint-5").exists()
    for source in (tmp_path / "p", remote, folder):
        for pattern in ("[tv]*er/*.safetensors", "[tv]*er/"):
            with streamer.open(source, files=["x*/*", pattern]) as checkpoint:
                assert list(checkpoint.info.tensors) == ["transformer", "vocoder"]


def test_a_named_file_gets_a_folder_of_its_own(model, url):
    whole, one = (
        streamer.model_folder(url),
        streamer.model_folder(f"{url}/consolidated.safetensors"),
    )
    assert whole != one and [it.name for it in one.glob("*.safetensors*")] == [
        "consolidated.safetensors"
    ]
    assert_identical(streamer.load(one), MISTRAL)
    assert streamer.model_folder(f"{url}/model.safetensors.index.json") == whole
    assert streamer.model_folder(f"{url}/config.json") == whole


def test_a_list_from_several_folders(url, origin, tensors, tmp_path):
    write(DENSE, tmp_path / "more/head.safetensors")
    sources = [url, f"{origin.url}/more/head.safetensors"]
    folder = streamer.model_folder(sources)
    assert folder != streamer.model_folder(url) and (folder / "config.json").exists()
    assert [it.name for it in folder.glob("*.safetensors*")] == ["model.safetensors"]
    assert_identical(streamer.load(folder), tensors | DENSE)
    assert_identical(streamer.load(folder / "2_Dense"), DENSE)
    with streamer.open(sources) as checkpoint:
        assert streamer.model_folder(checkpoint) == folder
    write({"linear.weight": -DENSE["linear.weight"]}, tmp_path / "more/head.safetensors")
    with pytest.raises(streamer.IntegrityError, match="no longer the version"):
        streamer.load(folder)


def test_a_changed_origin_is_an_error(model, url):
    folder = streamer.model_folder(url)
    with streamer.open(folder) as on_folder, streamer.open(url) as on_origin:
        write_sharded(newer := small_model(seed=1), model)
        with pytest.raises(streamer.IntegrityError, match="no longer the version"):
            streamer.load(folder)
        with pytest.raises(streamer.IntegrityError, match="changed after it was opened"):
            streamer.model_folder(on_origin)
        assert_identical(streamer.load(streamer.model_folder(url)), newer)
        with pytest.raises(streamer.IntegrityError, match="moved on"):
            streamer.model_folder(on_folder)


def test_what_is_saved_into_it_is_read_as_it_is(url):
    folder = streamer.model_folder(url)
    write(newer := {"tok_embeddings.weight": torch.zeros(9)}, folder / "consolidated.safetensors")
    assert_identical(streamer.load(folder / "consolidated.safetensors"), newer)
    write(newer, folder / "model.safetensors")
    with pytest.warns(streamer.StreamerWarning, match="holds both"):
        assert_identical(streamer.load(folder), newer)


def test_an_open_checkpoint_is_not_fetched_again(origin, tmp_path):
    tensors = {f"a.long.name.{n}": torch.ones(100) for n in range(2000)}
    put(write(tensors, tmp_path / "m/model.safetensors").parent, {"config.json": b"{}"})
    with streamer.open(f"{origin.url}/m") as checkpoint:
        origin.answers.clear()
        folder = streamer.model_folder(checkpoint)
        assert origin.served < 10
        inode = folder.stat().st_ino
        assert streamer.model_folder(checkpoint).stat().st_ino == inode
    assert len(header_of(folder / "model.safetensors")) > 1 << 17


def test_a_signature_is_kept_from_other_users(url, origin, tensors):
    origin.meddle = lambda it: None if "sig=s3cret" in it.request.path else it.refuse(403)
    folder = streamer.model_folder(f"{url}?sig=s3cret")
    telling = [it for it in folder.rglob("*") if it.is_file() and b"s3cret" in it.read_bytes()]
    assert [(it.name, stat.S_IMODE(it.stat().st_mode)) for it in telling] == [(SECRETS, 0o600)]
    assert b"s3cret" not in fetch(f"{url}?sig=s3cret").encode()
    assert_identical(streamer.load(folder), tensors)
    (folder / SECRETS).unlink()
    with pytest.raises(streamer.errors.DeniedError):
        streamer.load(folder)


def test_a_marker_from_elsewhere_leads_nowhere(url, origin, tmp_path):
    shutil.copytree(streamer.model_folder(url), copy := tmp_path / "copy")
    assert (copy / MARKER).exists()
    origin.answers.clear()
    with pytest.raises(streamer.FormatError, match=f"stood for .*{url}.* `streamer download`"):
        streamer.load(copy)
    for source in (f"{origin.url}/copy", streamer.model_folder(f"{origin.url}/copy")):
        with pytest.raises(streamer.FormatError, match="truncated"):
            streamer.load(source)
    assert all(it.path.startswith("/copy") for it in origin.answers)


def test_it_works_where_another_container_mounts_it(url, tensors, tmp_path):
    folder = streamer.model_folder(url, root=tmp_path / "volume")
    (there := tmp_path / "there").mkdir()
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        missing("mount namespaces")
    script = 'mount --bind "$0" "$1" && mount -t tmpfs none "$0/.." && "$2" -m streamer_app '
    words = [script + 'inspect --json "$1"', folder, there, sys.executable]
    found = json.loads(subprocess.check_output(["unshare", "-rm", "sh", "-c", *words]))
    assert set(found["tensors"]) == set(tensors) and found["files"][-1].startswith(url)


def test_a_marker_of_a_later_format(url):
    marker = streamer.model_folder(url) / MARKER
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format": 2}))
    with pytest.raises(streamer.FormatError, match="its format is 2"):
        streamer.load(marker.parent)


def test_the_record_survives_its_encoding(url):
    files = fetch(url)
    data = files.encode()
    assert FolderFiles.decode(data).encode() == data == fetch(url).encode()
    assert FolderFiles.decode(data).files == files.files and files.has_side_files
    for damaged in (b"", data[:-1], data + b"x", b"[]\n", data.replace(b"params", b"../ams")):
        with pytest.raises(streamer.FormatError, match="cannot be read"):
            FolderFiles.decode(damaged)


@pytest.mark.parametrize("layers", [0, 4])
def test_the_holder_comes_before_the_origin(layers, origin, client, daemon, tmp_path):
    tensors = small_model(layers=layers) | {"w": torch.ones(3)}
    put(write_sharded(tensors, tmp_path / "m").parent, {"config.json": b"{}"})
    held = client.load(url := f"{origin.url}/m", device="cpu")
    write_folder(folder := tmp_path / "in", fetch(url), Holder({held.id: []}, daemon.url))
    origin.answers.clear()
    assert streamer.inspect(folder).format == "resident"
    assert_identical(streamer.load(folder), tensors)
    assert_identical(streamer.load(folder / SHARD), streamer.load(tmp_path / "m" / SHARD))
    with streamer.open(folder, files=["*.safetensors"]) as checkpoint:
        assert (checkpoint.info.identity, set(checkpoint.info.tensors)) == (held.id, set(tensors))
    assert not origin.answers
    client.unload(held.id, force=True)
    assert streamer.inspect(folder).format == "safetensors"
    assert_identical(streamer.load(folder), tensors)


def test_the_daemons_allow_list_applies_to_a_marker(url, origin, start, folder_root, tensors):
    folder = streamer.model_folder(url)
    _, client = start("--allow", str(folder_root), "--allow", f"{url}/consolidated.safetensors")
    origin.answers.clear()
    with pytest.raises(streamer.errors.NotAllowedError, match="--allow"):
        client.load(folder)
    assert not origin.answers
    assert_identical(streamer.load(folder / "consolidated.safetensors", via=client), MISTRAL)


def test_a_branch_that_moves_leaves_the_folder_on_its_commit(hub, tensors):  # noqa: F811
    put(write_sharded(tensors, hub.commit()).parent, {"config.json": b"{}"})
    folder = streamer.model_folder(REPO)
    with streamer.open(REPO) as checkpoint:
        put(
            write_sharded(newer := small_model(seed=1), hub.commit()).parent, {"config.json": b"[]"}
        )
        assert_identical(streamer.load(folder), tensors)
        assert streamer.model_folder(checkpoint) == folder
        assert (folder / "config.json").read_text() == "{}"
    assert streamer.model_folder(REPO) == folder
    assert_identical(streamer.load(folder), newer)


def test_an_origin_without_versions_gets_a_warning(url, origin, tensors):
    origin.meddle = lambda answer: answer.headers.pop("ETag", None)
    folder = streamer.model_folder(url)
    with pytest.warns(streamer.StreamerWarning, match="has no version"):
        assert_identical(streamer.load(folder), tensors)


def test_a_holder_that_verifies_has_the_origin_verified_too(tensors, tmp_path):
    put(tmp_path / "m", {"config.json": b"{}"})
    streamer.save(tensors, file := tmp_path / "m/model.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    files = fetch(str(file), with_index=False)
    write_folder(tmp_path / "in", files, Holder({}, socket=str(tmp_path / "gone"), verify=True))
    with pytest.raises(streamer.IntegrityError, match="check"):
        streamer.load(tmp_path / "in")


def test_a_token_goes_only_to_its_own_daemon(url, origin, tensors, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("mine")
    monkeypatch.setenv("STREAMER_TOKEN_FILE", str(tmp_path / "token"))
    for token in (None, "theirs"):
        write_folder(tmp_path / "in", fetch(url), Holder({"id": []}, origin.url, token=token))
        assert b"theirs" not in (tmp_path / "in" / MARKER).read_bytes()
        assert_identical(streamer.load(tmp_path / "in"), tensors)
    sent = [it.request.headers["Authorization"] for it in origin.answers if it.path == "/healthz"]
    assert sent == [None, "Bearer theirs"]
