"""`--allow`. Link-local addresses go only to the guard's check: nothing here connects to one."""

import json
import os

import pytest

import streamer
from streamer.errors import FormatError, NotAllowedError, OptionError
from streamer.resolve.resolver import resolve
from streamer.runtime.bridge import run_blocking
from streamer.runtime.job import open_job
from streamer.spec import LoadSpec
from streamer_app.loading.allow import AllowGuard
from tests.rigs.origin import start_origin
from tests.rigs.tensors import write, write_sharded


def names_in(source, *prefixes):
    async def open_index():
        async with open_job(streamer.Config(), AllowGuard([str(p) for p in prefixes])) as job:
            return {e.name for e in (await resolve(job, [str(source)], LoadSpec())).entries}

    return run_blocking(open_index())


def allows(prefix, url):
    try:
        AllowGuard([prefix]).check_url(url, url)
    except NotAllowedError:
        return False
    return True


@pytest.mark.parametrize(
    ("prefix", "url"),
    [
        ("https://a.test", "https://A.test:443/x"),
        ("https://a.test/m/", "https://a.test/m"),
        ("https://a.test/m", "https://me:pw@a.test/m/x?to=/../../y"),
        ("https://a.test/m", "https://a.test/m/sub/../x..y"),
        ("https://a.test/my m", "https://a.test/my%20m/x"),
        ("s3://b", "s3://b/k"),
        ("s3://b/m/", "s3://b/m/k"),
        ("hf://org", "hf://org/repo@v1/x"),
        ("hf://org/repo", "hf://org/repo@v1/x"),
        ("hf://org/repo@v1", "hf://org/repo@v1"),
        ("hf://models/org", "hf://org/repo"),
        ("hf://org", "hf://models/org/repo"),
        ("hf://datasets/org/repo", "hf://datasets/org/repo@v1/x"),
        ("hf://gpt2", "hf://gpt2@main/x"),
        ("hf://gpt2@v1", "hf://gpt2@v1/x"),
    ],
)
def test_inside(prefix, url):
    assert allows(prefix, url)


@pytest.mark.parametrize(
    ("prefix", "url"),
    [
        ("https://a.test", "https://a.test.b.test/x"),
        ("https://a.test", "https://a.test@b.test/x"),
        ("https://a.test", "https://a.test:444/x"),
        ("https://a.test", "http://a.test/x"),
        ("https://a.test/m", "https://a.test/m2/x"),
        ("https://a.test/m", "https://a.test/m%2fx"),
        ("https://a.test/m", "https://a.test/x/../m/y"),
        ("s3://b", "s3://b2/k"),
        ("s3://b", "gs://b/k"),
        ("s3://b/m", "s3://b/m2"),
        ("s3://b/m", "s3://b/m?/k"),
        ("s3://b/m", "s3://b/m/../k"),
        ("hf://org/repo", "hf://org/repo2"),
        ("hf://org/repo", "hf://org/repo/../other"),
        ("hf://org/repo", "hf://org/repo@..%2f..%2fother"),
        ("hf://org/repo@v1", "hf://org/repo"),
        ("hf://org/repo", "hf://org@main/repo"),
        ("hf://org", "hf://datasets/org/repo"),
        ("/", "https://a.test/x"),
    ],
)
def test_outside(prefix, url):
    assert not allows(prefix, url)


@pytest.mark.parametrize(
    "way_up",
    "../ %2e%2e/ .%2E/ ..%2f %252e%252e/ ..\\ ..%5c ..;/ /../ ./../ a%2fb/../../ %2e/../".split(),  # noqa: SIM905
)
def test_no_spelling_of_dot_dot_leaves(way_up):
    assert not allows("http://a.test/m", f"http://a.test/m/{way_up}secret")


@pytest.mark.parametrize(
    "prefix",
    ["", "models", "no://a.test", "https://", "s3://", "s3://b/*", "https://a.test/?sig=SECRET"],
)
def test_a_bad_prefix(prefix):
    with pytest.raises(OptionError) as caught:
        AllowGuard([prefix])
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    "address",
    [
        *(
            "169.254.7.7",
            "169.254.7.7.",
            "2851997447",
            "0xa9fe0707",
            "0251.0376.7.7",
            "169.254.1799",
        ),
        *("fe80::7", "FE80::7%eth0", "febf::7", "::ffff:169.254.7.7", "::ffff:a9fe:707"),
        *("::169.254.7.7", "64:ff9b::a9fe:707", "2002:a9fe:707::", "fd00:ec2::7"),
    ],
)
def test_link_local_addresses(address):
    url = f"http://[{address}]/m" if ":" in address else f"http://{address}/m"
    for guard in (AllowGuard([]), AllowGuard(["http://a.test"])):
        with pytest.raises(NotAllowedError, match="link-local"):
            guard.check_address(address, "a.test")
        with pytest.raises(NotAllowedError, match="link-local"):
            guard.check_url(url, "hf://org/repo")
    named = AllowGuard([url])
    named.check_url(url, url)
    named.check_address(address, address)
    with pytest.raises(NotAllowedError):
        named.check_address("169.254.7.8", "a.test")


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "10.0.0.1", "169.255.0.1", "fd00::1"])
def test_other_addresses(address):
    assert AllowGuard([]).check_address(address, "a.test") is None


def test_paths(tmp_path, tensors):
    inside = write(tensors, tmp_path / "m/x.safetensors")
    outside = write(tensors, tmp_path / "m2/x.safetensors")
    (tmp_path / "m/file").symlink_to(outside)
    (tmp_path / "m/folder").symlink_to(outside.parent)
    (tmp_path / "alias").symlink_to("m")
    assert names_in(outside) == set(tensors)
    for prefix in (tmp_path / "m", tmp_path / "alias", inside, f"file://{tmp_path}/m/"):
        assert names_in(inside, prefix) == set(tensors)
    for path in ("m2", "m2/absent", "m/../m2", "m/file", "m/folder", "m/folder/../m2", "m/\0"):
        with pytest.raises(NotAllowedError):
            names_in(f"{tmp_path}/{path}", tmp_path / "m")
    with pytest.raises(NotAllowedError):
        names_in(f"file://{tmp_path}/m/%2e%2e/m2", tmp_path / "m")


def test_a_link_that_moves_after_the_check(tmp_path, tensors, monkeypatch):
    inside = write(tensors, tmp_path / "m/x.safetensors")
    outside = write(tensors, tmp_path / "secret.safetensors")
    check = AllowGuard.check_path

    def check_then_swap(guard, path):
        check(guard, path)
        inside.unlink()
        inside.symlink_to(outside)

    monkeypatch.setattr(AllowGuard, "check_path", check_then_swap)
    with pytest.raises(NotAllowedError):
        names_in(inside, tmp_path / "m")


def test_index_entries(tmp_path, tensors):
    index = write_sharded(tensors, tmp_path / "m")
    shard = next((tmp_path / "m").glob("*.safetensors"))
    os.replace(shard, tmp_path / "secret")
    shard.symlink_to(tmp_path / "secret")
    with pytest.raises(NotAllowedError):
        names_in(index, tmp_path / "m")
    for entry in ("../secret", str(tmp_path / "secret")):
        index.write_text(json.dumps({"weight_map": {"steps": entry}}))
        with pytest.raises((NotAllowedError, FormatError)):
            names_in(index, tmp_path / "m")


@pytest.mark.parametrize("blobs", ["hub/models--o--r/blobs", "hub/blobs/ab", "hub/private"])
def test_a_hub_cache_s_links(tmp_path, tensors, blobs):
    snapshot = tmp_path / "hub/models--o--r/snapshots/c0ffee"
    snapshot.mkdir(parents=True)
    (snapshot / "model.safetensors").symlink_to(blob := write(tensors, tmp_path / blobs / "1"))
    with pytest.raises(NotAllowedError):
        names_in(blob, snapshot)
    if "private" in blobs:
        with pytest.raises(NotAllowedError):
            names_in(snapshot, snapshot)
    else:
        assert names_in(snapshot, snapshot) == set(tensors)


def test_a_real_hub_cache(smollm):
    assert len(names_in(smollm, smollm)) == 272


@pytest.fixture
def cdn(tmp_path, origin, checkpoint):
    """A second server, to which `origin` sends everything."""
    with start_origin(tmp_path) as cdn:
        target = f"{cdn.url}/{checkpoint.name}?sig=SECRET"
        origin.meddle = lambda answer: answer.refuse(302, Location=target)
        yield cdn


def test_each_redirect(origin, cdn, tensors):
    with pytest.raises(NotAllowedError, match="leads") as caught:
        names_in(f"{origin.url}/x.safetensors", origin.url)
    assert not cdn.answers and "SECRET" not in str(caught.value)
    assert names_in(f"{origin.url}/x.safetensors", origin.url, cdn.url) == set(tensors)


def test_a_store_s_redirect(origin, cdn, tensors, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", origin.url)
    with pytest.raises(NotAllowedError):
        names_in("s3://b/x.safetensors", "s3://b")
    assert not cdn.answers
    assert names_in("s3://b/x.safetensors", "s3://b", cdn.url) == set(tensors)


def test_the_hub_s_own_redirects(origin, cdn, tensors, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", origin.url)
    url = f"{origin.url}/org/repo/resolve/main/model.safetensors"
    assert names_in(url, f"{origin.url}/org") == set(tensors)
    with pytest.raises(NotAllowedError):
        names_in(url, f"{origin.url}/other")
    AllowGuard(["hf://org"]).check_redirect(f"{cdn.url}/x", "hf://org/repo/model.safetensors")


def test_versions_access_points_and_containers_are_told_apart():
    assert allows("s3://b/m.pt", "s3://b/m.pt?versionId=1")
    assert allows("s3://b/m.pt?versionId=1", "s3://b/m.pt?versionId=1")
    assert not allows("s3://b/m.pt?versionId=1", "s3://b/m.pt?versionId=2")
    assert not allows("s3://b/m.pt?versionId=1", "s3://b/m.pt")
    assert not allows("s3://b/m", "s3://b/m/..?versionId=1")
    point = "s3://arn:aws:s3:us-west-2:123456789012:accesspoint"
    assert allows(f"{point}/ours", f"{point}/ours/m.pt")
    assert not allows(f"{point}/ours", f"{point}/theirs/m.pt")
    ours = "abfss://models@ours.dfs.core.windows.net"
    assert allows(ours, f"{ours}/m.pt")
    assert not allows(ours, f"{ours.replace('models', 'secrets')}/m.pt")
    assert not allows(ours, f"{ours.replace('ours', 'theirs')}/m.pt")
    assert not allows("abfss://models", f"{ours}/m.pt")
