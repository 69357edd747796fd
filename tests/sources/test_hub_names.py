"""The ways to name something on the Hub: `hf://` with its types, and URLs pasted from its site."""

import hashlib
import re

import huggingface_hub
import pytest

import streamer
from streamer.errors import DeniedError, NotAllowedError, NotFoundError, OptionError
from streamer.runtime.job import Job
from streamer.sources import locate
from streamer_app.loading.allow import AllowGuard
from tests.rigs.tensors import assert_identical, write, write_sharded


@pytest.fixture
def model(hub, tensors):
    return write(tensors, hub.commit() / "model.safetensors")


@pytest.mark.parametrize(
    "kind, repository, source",
    [
        ("models", "org/repo", "hf://models/org/repo"),
        ("datasets", "org/repo", "hf://datasets/org/repo@main/model.safetensors"),
        ("spaces", "org/repo", "HF://spaces/org/repo/"),
        ("models", "gpt2", "hf://gpt2"),
        ("models", "gpt2", "hf://models/gpt2@main/model.safetensors"),
        ("datasets", "squad", "hf://datasets/squad"),
    ],
)
def test_each_kind_of_repository_loads_from_the_hub_and_from_its_cache(
    hub, model, tensors, tmp_path, monkeypatch, kind, repository, source
):
    hub.type, hub.id = kind, repository
    assert_identical(streamer.load(source), tensors)
    assert_identical(streamer.load(streamer.inspect(source).files), tensors)
    where = {"endpoint": hub.api.url, "cache_dir": tmp_path / "hf" / "hub", "token": False}
    huggingface_hub.hf_hub_download(repository, model.name, repo_type=kind[:-1], **where)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_identical(streamer.load(source), tensors)


@pytest.mark.parametrize(
    "source, name",
    [
        ("hf://org/repo//model.safetensors", "hf://org/repo/model.safetensors"),
        ("hf://models/org/repo/model.safetensors", "hf://org/repo/model.safetensors"),
        ("hf://org/repo@m%61in/model.safetensors", "hf://org/repo@m%61in/model.safetensors"),
    ],
)
def test_the_name_and_the_version_that_ids_rest_on(model, job, source, name):
    data, opened = model.read_bytes(), locate(job, source).open()
    version = f"org/repo@{hashlib.sha256(data).hexdigest()}/model.safetensors:{len(data)}"
    assert (opened.name, opened.version) == (name, version)


def test_what_cannot_be_loaded_is_called_what_it_is(hub):
    for bucket in ("hf://buckets/org/bucket/m.safetensors", f"{hub.api.url}/buckets/o/b/tree/m"):
        with pytest.raises(OptionError, match=r"storage bucket.*hf buckets sync"):
            streamer.load(bucket)
    with pytest.raises(OptionError) as raised:
        streamer.load("hf://hf_secret@org/repo")
    assert "secret" not in str(raised.value) and not hub.api.answers
    with pytest.raises(NotFoundError, match=r"write hf://gpt2@main/model\.safetensors"):
        streamer.load("hf://gpt2/model.safetensors")


def test_a_child_job_keeps_to_its_parents_commit(hub, model, job):
    first = locate(job, "hf://org/repo/model.safetensors").open()
    (hub.commit() / model.name).write_bytes(model.read_bytes()[::-1])
    assert locate(job.child(job.config), first.name).open().head == first.head


@pytest.mark.parametrize(
    "url, name",
    [
        ("huggingface.co/org/repo", "hf://org/repo"),
        ("huggingface.co/org/repo/?library=transformers", "hf://org/repo"),
        ("hf.co/org/repo/tree/refs%2Fpr%2F7/unet", "hf://org/repo@refs/pr/7/unet"),
        ("www.huggingface.co/org/repo/blob/a%2Fb/my%20m.pt", "hf://org/repo@a%2Fb/my m.pt"),
        ("huggingface.co/datasets/org/repo/raw/v1/m.pt", "hf://datasets/org/repo@v1/m.pt"),
        ("huggingface.co/gpt2/blob/main/m.pt", "hf://gpt2@main/m.pt"),
        ("huggingface.co/org/repo/resolve/main/tree/m.pt", None),
        ("huggingface.co/org/tree/resolve/main/m.pt", None),
        ("huggingface.co/gpt2/resolve/main/m.pt", None),
        ("huggingface.co/org/repo/discussions/1", None),
        ("huggingface.co.example/org/repo/blob/main/m.pt", None),
    ],
)
def test_what_a_url_of_the_public_hub_stands_for(hub, job, url, name):
    """Making a location sends no request."""
    assert locate(job, f"https://{url}").name == (name or f"https://{url}")


@pytest.mark.parametrize("page", ["tree/main", "blob/main/model.safetensors?download=true"])
def test_a_pasted_page_of_a_gated_model_loads(hub, model, tensors, monkeypatch, page):
    hub.token = "hf_secret"
    with pytest.raises(DeniedError, match=r"hf://org/repo@main.* is gated.*set HF_TOKEN"):
        streamer.load(f"{hub.api.url}/org/repo/{page}")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert_identical(streamer.load(f"{hub.api.url}/org/repo/{page}"), tensors)


@pytest.mark.parametrize(
    "page, form",
    [
        ("/resolve/main/model.safetensors?download=true", "@main/model.safetensors"),
        ("/resolve/main/", "@main"),
        ("", ""),
    ],
)
def test_a_plain_url_of_a_gated_model_is_refused_with_its_form(
    hub, model, tensors, monkeypatch, page, form
):
    hub.token = "hf_secret"
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with pytest.raises(DeniedError, match=re.escape(f"write 'hf://org/repo{form}'")):
        streamer.load(f"{hub.api.url}/org/repo{page}")
    assert {answer.request.headers["Authorization"] for answer in hub.api.answers} == {None}
    assert_identical(streamer.load(f"hf://org/repo{form}"), tensors)


def test_what_a_mirror_serves_as_plain_files_stays_plain(origin, tensors, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", origin.url)
    write(tensors, tmp_path / "org/repo/resolve/main/model.safetensors")
    write_sharded(tensors, tmp_path / "plain/folder")
    for path in ("org/repo/resolve/main/model.safetensors", "plain/folder", "plain/folder/"):
        assert_identical(streamer.load(f"{origin.url}/{path}"), tensors)
    assert not [answer for answer in origin.answers if "/api/" in answer.path]
    origin.meddle = lambda answer: answer.refuse(200, b"<!doctype html>")
    for path in ("org/repo", "org/repo/"):
        with pytest.raises(NotFoundError, match="web page; write 'hf://org/repo'"):
            streamer.load(f"{origin.url}/{path}")


def test_no_spelling_gets_around_the_guard(hub, model, request):
    job = Job(streamer.Config(), AllowGuard(["hf://other"]))
    request.addfinalizer(job.close)
    page = f"{hub.api.url}/org/repo/blob/main/model.safetensors"
    for source in (page, "hf://models/org/repo", "hf://datasets/other/repo", "hf://gpt2"):
        with pytest.raises(NotAllowedError):
            locate(job, source).open()
    assert not hub.api.answers
