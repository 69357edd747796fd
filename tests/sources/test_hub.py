"""`hf://`, against a Hub and a CDN on loopback, and once against the real one."""

import hashlib
import itertools
import json

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

import streamer
from streamer import Config
from streamer.errors import DeniedError, IntegrityError, NotFoundError, OptionError, StreamerWarning
from streamer.runtime.job import Job
from streamer.sources import locate
from streamer.sources.base import OutageError
from tests.rigs.tensors import assert_identical, small_model, write, write_sharded

REPO = "hf://org/repo"
RANGES = Config(chunk_bytes=128 << 10, readers=4)


@pytest.fixture
def model(hub, tensors):
    return write(tensors, hub.commit() / "model.safetensors")


def download(hub, tmp_path, *names):
    """Fill the cache with the Hub's own client."""
    for name in names:
        huggingface_hub.hf_hub_download(
            "org/repo", name, endpoint=hub.api.url, cache_dir=tmp_path / "hf" / "hub", token=False
        )
    hub.api.answers.clear()
    hub.cdn.answers.clear()


def describe(source):
    job = Job(Config())
    opened = locate(job, source).open()
    job.close()
    return opened.remote, (opened.name, opened.version, opened.size, opened.sha256)


def test_it_streams_with_one_resolve_and_writes_nothing(hub, model, tensors, tmp_path):
    assert_identical(streamer.load(REPO, config=RANGES), tensors)
    assert len(hub.resolves()) == 1 and len(hub.cdn.answers) > 10
    assert not (tmp_path / "hf").exists()


def test_a_branch_that_moves_in_mid_load_mixes_nothing(hub, tensors):
    write_sharded(tensors, hub.commit())
    first = hub.refs["main"]
    write_sharded(small_model(seed=1), hub.commit("next"))
    hub.api.meddle = lambda answer: hub.refs.update(main=hub.refs["next"])
    assert_identical(streamer.load(REPO), tensors)
    assert_identical(streamer.load(REPO), small_model(seed=1))
    assert_identical(streamer.load(f"{REPO}@{first}"), tensors)


@pytest.mark.parametrize(
    "ref, written", [("v1", "v1"), ("refs/pr/7", "refs/pr/7"), ("a/b", "a%2Fb")]
)
def test_revisions(hub, model, ref, written):
    write(small_model(seed=1), hub.commit(ref) / "unet" / "model.safetensors")
    assert_identical(streamer.load(f"{REPO}@{written}/unet"), small_model(seed=1))


def test_the_token_goes_to_the_hub_and_not_to_its_cdn(hub, tensors, monkeypatch, tmp_path):
    write_sharded(tensors, hub.commit())
    hub.token = "hf_secret"
    with pytest.raises(DeniedError, match=r"is gated.*set HF_TOKEN"):
        streamer.load(REPO)
    monkeypatch.setenv("HF_TOKEN", "hf_secret\n")
    assert_identical(streamer.load(REPO), tensors)
    monkeypatch.setenv("HF_TOKEN", "hf_se\ncret")
    with pytest.raises(streamer.SourceError, match="characters that HTTP cannot carry"):
        streamer.load(REPO)
    monkeypatch.delenv("HF_TOKEN")
    (tmp_path / "token").write_text("hf_secret")
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    assert_identical(streamer.load(REPO), tensors)
    assert {answer.request.headers["Authorization"] for answer in hub.cdn.answers} == {None}


def test_an_expired_signature_is_renewed_once_for_all_ranges(hub, model, tensors):
    count = itertools.count()

    def meddle(answer):
        answer.headers["ETag"] = f'"{(number := next(count))}"'  # As mirrors differ.
        if number == 4:
            hub.signatures.clear()

    hub.cdn.meddle = meddle
    assert_identical(streamer.load(REPO, config=RANGES), tensors)
    assert len(hub.resolves()) == 2


def test_a_cdn_that_refuses_a_fresh_signature_too_is_a_denial(hub, model):
    hub.cdn.meddle = lambda answer: answer.start and answer.refuse(403)
    with pytest.raises(DeniedError, match=r"hf://org/repo/model\.safetensors") as raised:
        streamer.load(REPO, config=RANGES)
    assert len(hub.resolves()) == 2 and "Signature" not in str(raised.value)


def test_a_cached_file_is_the_same_source(hub, model, tensors, tmp_path):
    remote, facts = describe(f"{REPO}/model.safetensors")
    assert remote and facts[3] == hashlib.sha256(model.read_bytes()).digest()
    download(hub, tmp_path, "model.safetensors")
    assert describe(f"{REPO}/model.safetensors") == (False, facts)
    assert_identical(streamer.load(REPO, mmap=True), tensors)
    assert not hub.resolves() and not hub.cdn.answers


def test_a_new_commit_reuses_cached_files_only_if_they_are_unchanged(hub, model, tensors, tmp_path):
    download(hub, tmp_path, "model.safetensors")
    write(tensors, hub.commit() / "model.safetensors")
    assert_identical(streamer.load(REPO), tensors)
    assert not hub.cdn.answers
    write(small_model(seed=1), hub.commit() / "model.safetensors")
    assert_identical(streamer.load(REPO), small_model(seed=1))


def test_the_version_follows_the_weights_and_not_the_commit(hub, model, tensors):
    first = describe(f"{REPO}/model.safetensors")[1][1]
    write(tensors, hub.commit() / "model.safetensors")
    assert describe(f"{REPO}/model.safetensors")[1][1] == first
    write(small_model(seed=1), hub.commit() / "model.safetensors")
    assert describe(f"{REPO}/model.safetensors")[1][1] != first


def test_a_partial_snapshot_is_completed_from_the_hub(hub, tensors, tmp_path, monkeypatch):
    index = write_sharded(tensors, hub.commit())
    download(hub, tmp_path, index.name, "model-00002-of-00003.safetensors")
    assert_identical(streamer.load(REPO), tensors)
    assert len(hub.resolves()) == 2
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(NotFoundError, match=r"00001-of-00003.*00003-of-00003"):
        streamer.load(REPO)


def test_offline_nothing_is_asked(hub, model, tensors, tmp_path, monkeypatch):
    download(hub, tmp_path, "model.safetensors")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_identical(streamer.load(REPO), tensors)
    for absent in (f"{REPO}@v2", f"{REPO}/unet", "hf://org/other"):
        with pytest.raises(NotFoundError, match="HF_HUB_OFFLINE is set"):
            streamer.load(absent)
    assert not hub.api.answers


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("refused", ["/", "/tree/"])
def test_20_a_hub_out_of_service_gives_way_to_the_cache(
    hub, model, tensors, tmp_path, status, refused
):
    download(hub, tmp_path, "model.safetensors")
    hub.api.meddle = lambda a: refused in a.path and a.refuse(status, RateLimit='"api";r=0;t=55')
    with pytest.warns(StreamerWarning, match=f"HTTP {status}.*{hub.refs['main']}"):
        assert_identical(streamer.load(REPO), tensors)
    assert [answer.status for answer in hub.api.answers].count(status) == {429: 1, 503: 3}[status]


@pytest.mark.filterwarnings("error::streamer.errors.StreamerWarning")
def test_one_failed_request_does_not_bring_back_an_old_commit(hub, model, tmp_path):
    download(hub, tmp_path, "model.safetensors")
    write(small_model(seed=1), hub.commit() / "model.safetensors")
    hub.api.meddle = lambda answer: hub.api.answers or answer.refuse(503)
    assert_identical(streamer.load(REPO), small_model(seed=1))


@pytest.mark.parametrize(
    "cached, absent",
    [
        ("mm_projector.bin", "model.safetensors"),
        ("text.safetensors", "vision.safetensors"),
        ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"),
    ],
)
def test_a_part_of_a_repository_does_not_pass_for_all(hub, tmp_path, monkeypatch, cached, absent):
    folder = hub.commit()
    for name in (cached, absent):
        write({name: torch.ones(2)}, folder / name)
    whole = streamer.load(REPO)
    download(hub, tmp_path, cached)
    failures = iter(range(4))
    hub.api.meddle = lambda a: "/tree/" in a.path and next(failures, 9) < 9 and a.refuse(503)
    assert absent in whole and streamer.load(REPO).keys() == whole.keys()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(streamer.FormatError, match=f"{cached}.*only a part"):
        streamer.load(REPO)
    assert list(streamer.load(f"{REPO}/{cached}")) == [cached]


def test_the_caches_own_listing_vouches_for_any_name(hub, tensors, tmp_path, monkeypatch):
    write(tensors, hub.commit() / "custom.safetensors")
    download(hub, tmp_path, "custom.safetensors")
    tree = tmp_path / f"hf/hub/models--org--repo/trees/{hub.refs['main']}.json"
    tree.parent.mkdir(exist_ok=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    files = {"custom.safetensors": {}, "README.md": {}, "vae/other.safetensors": {}}
    tree.write_text(json.dumps({"format_version": 1, "files": files}))
    assert_identical(streamer.load(REPO), tensors)
    tree.write_text(json.dumps({"format_version": 1, "files": files | {"more.safetensors": {}}}))
    with pytest.raises(streamer.FormatError, match="only a part"):
        streamer.load(REPO)


def test_20_a_cached_subfolder_needs_no_hub(hub, tensors, tmp_path):
    write(tensors, hub.commit() / "unet" / "model.safetensors")
    download(hub, tmp_path, "unet/model.safetensors")
    hub.api.meddle = lambda answer: answer.refuse(429, RateLimit='"api";r=0;t=55')
    with pytest.warns(StreamerWarning, match="from the local cache"):
        assert_identical(streamer.load(f"{REPO}/unet", config=Config(retries=0)), tensors)


def test_20_cached_blobs_need_no_resolving_after_a_new_commit(hub, model, tensors, tmp_path):
    (model.parent / "config.json").write_text("{}")
    download(hub, tmp_path, "model.safetensors", "config.json")
    write(tensors, hub.commit() / "model.safetensors").with_name("config.json").write_text("{}")
    assert_identical(streamer.load(REPO, verify=True), tensors)
    assert not hub.resolves()


def test_without_cached_weights_the_rate_limit_is_waited_out(hub, model, tmp_path, monkeypatch):
    (model.parent / "config.json").write_text("{}")
    download(hub, tmp_path, "config.json")
    waits = []
    monkeypatch.setattr(Job, "sleep", lambda _, seconds: waits.append(int(seconds)))
    hub.api.meddle = lambda answer: answer.refuse(429, RateLimit='"api";r=0;t=55')
    with pytest.raises(OutageError, match="429"):
        streamer.load(REPO, config=Config(retries=2))
    assert waits == [55, 55]


def test_a_refused_token_does_not_give_way_to_the_cache(hub, model, tmp_path, monkeypatch):
    download(hub, tmp_path, "model.safetensors")
    hub.token = "new"
    monkeypatch.setenv("HF_TOKEN", "revoked")
    with pytest.raises(DeniedError):
        streamer.load(REPO)


@pytest.mark.parametrize("refusal", ["RepoNotFound", "GatedRepo", None])
@pytest.mark.parametrize("pinned", [False, True])
def test_a_cached_private_model_needs_no_token(hub, model, tensors, tmp_path, refusal, pinned):
    source = f"{REPO}@{hub.refs['main']}" if pinned else REPO
    hub.token, hub.refusal = "hf_secret", refusal
    with pytest.raises((DeniedError, NotFoundError), match="HF_TOKEN"):
        streamer.load(source)
    hub.token = None
    download(hub, tmp_path, "model.safetensors")
    hub.token = "hf_secret"
    with pytest.warns(StreamerWarning, match=f"without HF_TOKEN.*{hub.refs['main']}"):
        assert_identical(streamer.load(source), tensors)


def test_the_token_file_is_found_at_each_load(hub, model, tensors, tmp_path):
    hub.token = "hf_secret"
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf" / "token").write_text("hf_secret\n")
    assert_identical(streamer.load(REPO), tensors)


@pytest.mark.parametrize(
    "status, code, kind",
    [
        (400, None, streamer.SourceError),
        (401, "RepoNotFound", NotFoundError),
        (402, "EgressLimitReached", streamer.SourceError),
        (403, "GatedRepo", DeniedError),
        (403, None, DeniedError),
        (429, None, OutageError),
        (500, None, OutageError),
    ],
)
@pytest.mark.parametrize("route", ["/revision/", "/resolve/"])
def test_the_hubs_own_reason_is_shown(hub, model, monkeypatch, route, status, code, kind):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    headers = {"X_Error_Code": code, "X_Error_Message": "Over quota\x1b for hf_secret"}
    hub.api.meddle = lambda answer: route in answer.path and answer.refuse(status, **headers)
    with pytest.raises(kind, match=rf"HTTP {status} 'Over quota\\x1b for \*\*\*'"):
        streamer.load(f"{REPO}/model.safetensors", config=Config(retries=0))


@pytest.mark.parametrize("path", ["", "/model.safetensors"])
@pytest.mark.parametrize("to_storage", [False, True])
def test_a_mirror_that_redirects_keeps_the_digest(
    hub, model, origin, monkeypatch, path, to_storage
):
    direct = describe(f"{REPO}/model.safetensors")
    hub.signatures.add(("mirror", None))

    def redirect(answer):
        target = hub.api.url + answer.request.path
        if to_storage and "/resolve/" in target:
            target = f"{hub.cdn.url}/{target.partition('/resolve/')[2]}?Signature=mirror"
        answer.refuse(308, Location=target)

    origin.meddle = redirect
    monkeypatch.setenv("HF_ENDPOINT", origin.url)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    hub.api.answers.clear()
    assert describe(f"{REPO}/model.safetensors") == direct
    hub.cdn.meddle = lambda a: len(a.body) > 1 << 16 and setattr(a, "body", a.body[:-1] + b"!")
    with pytest.raises(IntegrityError, match="fails its SHA"):
        streamer.load(REPO + path, verify=True)
    assert {a.request.headers["Authorization"] for a in hub.api.answers + hub.cdn.answers} == {None}


def test_refresh_passes_over_a_damaged_copy(hub, model, tensors, tmp_path):
    download(hub, tmp_path, "model.safetensors")
    (blob,) = (tmp_path / "hf").glob("hub/*/snapshots/*/model.safetensors")
    blob.resolve().chmod(0o644)
    blob.write_bytes(blob.read_bytes()[:-1] + b"!")
    assert_identical(streamer.load(REPO, config=Config(refresh=True)), tensors)


def test_a_file_of_another_size_than_the_hub_says_is_refused(hub, model):
    hub.api.meddle = lambda answer: answer.headers.update({"X-Linked-Size": 5})
    with pytest.raises(IntegrityError, match="5 bytes by the Hub's account"):
        streamer.load(REPO)


@pytest.mark.parametrize(
    "source, cause",
    [("hf://org/other", "repository does not"), (f"{REPO}@v9", "revision"), (f"{REPO}/x", "file")],
)
def test_what_is_missing_is_named(hub, model, source, cause):
    with pytest.raises(NotFoundError, match=cause):
        streamer.load(source)


@pytest.mark.parametrize(
    "rest", ["", "datasets", "model/a/b", "a/b@", "a/b/../c", "a/b@..%2F..", "a--b/c", "a/b/\0"]
)
def test_a_malformed_name_is_refused(hub, rest):
    with pytest.raises(OptionError, match="hf://org/repo"):
        streamer.load(f"hf://{rest}")


def test_the_real_hub(smollm, tmp_path, monkeypatch):
    source = f"hf://HuggingFaceTB/SmolLM2-135M-Instruct@{smollm.name}"
    cached = describe(f"{source}/model.safetensors")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    assert describe(f"{source}/model.safetensors") == (True, cached[1]) != cached
    expected = {n: t for n, t in load_file(smollm / "model.safetensors").items() if ".7." in n}
    assert_identical(streamer.load(source, include=["*.7.*"]), expected)


@pytest.mark.parametrize("cached", [False, True])
def test_verify_checks_the_hubs_digest(hub, model, tensors, tmp_path, cached):
    if cached:
        download(hub, tmp_path, "model.safetensors")
    assert_identical(streamer.load(REPO, verify=True), tensors)
    if cached:
        (blob,) = (tmp_path / "hf").glob("hub/*/snapshots/*/model.safetensors")
        blob.resolve().chmod(0o644)
        blob.write_bytes(blob.read_bytes()[:-1] + b"!")
    hub.cdn.meddle = lambda a: len(a.body) > 1 << 16 and setattr(a, "body", a.body[:-1] + b"!")
    with pytest.raises(
        IntegrityError, match=f"{'this machine,' if cached else 'file'} fails its SHA"
    ):
        streamer.load(REPO, verify=True)


@pytest.mark.parametrize("path", ["", "/model.safetensors"])
def test_verify_checks_a_cache_of_copies_too(hub, model, tmp_path, path):
    download(hub, tmp_path, "model.safetensors")
    (link,) = (tmp_path / "hf").glob("hub/*/snapshots/*/model.safetensors")
    link.unlink()
    link.write_bytes(model.read_bytes()[:-1] + b"!")
    with pytest.raises(IntegrityError, match="fails its SHA"):
        streamer.load(REPO + path, verify=True)


@pytest.mark.parametrize("name", [b"layer.0000.w", b"layer.1999.w"])
def test_verify_covers_the_reading_that_the_header_came_from(hub, name):
    tensors = {f"layer.{n:04}.w": torch.ones(3) for n in range(2000)}  # Beyond the first probe.
    write(tensors, hub.commit() / "model.safetensors")
    assert_identical(streamer.load(REPO, verify=True), tensors)
    once = iter([True])

    def meddle(answer):
        if name in answer.body and next(once, False):
            answer.body = answer.body.replace(name, name.upper())

    hub.cdn.meddle = meddle
    with pytest.raises(IntegrityError, match="its header was read twice"):
        streamer.load(REPO, verify=True)
