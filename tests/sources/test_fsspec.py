"""Stores that fsspec reads. The contract suite runs on FTP too."""

import os
import threading
import time
import zipfile
from contextlib import closing
from ipaddress import ip_network
from unittest.mock import Mock

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import known_implementations

import streamer
from streamer.errors import (
    DeadlineError,
    DeniedError,
    IntegrityError,
    NotAllowedError,
    OptionError,
    SourceError,
    StreamerWarning,
)
from streamer.runtime.job import Job
from streamer.sources import locate
from streamer.urls import join
from streamer_app.loading import allow
from streamer_app.loading.allow import AllowGuard
from tests.rigs.file_servers import PASSWORD, USER, start_sftp
from tests.rigs.processes import wait_until
from tests.rigs.registries import files_in
from tests.rigs.tensors import assert_identical, write_sharded


@pytest.fixture
def model(tensors, tmp_path):
    write_sharded(tensors, folder := tmp_path / "llama")
    (folder / "config.json").write_text("{}")
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    return folder


@pytest.fixture
def fake(checkpoint):
    """`fake://bucket/m`, whose store says `facts` of the file, and calls `before_read`."""

    class Fake(MemoryFileSystem):
        protocol, facts, before_read = "fake", {}, staticmethod(lambda start, end: None)

        def info(self, path):
            return {"name": path, "type": "file", "size": checkpoint.stat().st_size, **self.facts}

        def cat_file(self, path, start, end):
            return self.before_read(start, end) or checkpoint.read_bytes()[start:end]

    fsspec.register_implementation("fake", Fake, clobber=True)
    return Fake


def test_sftp(model, tensors, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "sftp", {"look_for_keys": False, "allow_agent": False})
    (tmp_path / "latest").symlink_to(model.name)
    with start_sftp(tmp_path) as server:
        assert_identical(streamer.load(server.url(tmp_path / "latest")), tensors)
        wait_until(lambda: not any("paramiko" in repr(it) for it in threading.enumerate()))
        with pytest.raises(DeniedError) as raised:
            streamer.load(server.url(model, f"{USER}:wrong-secret@"))
    assert "secret" not in str(raised.value)


def test_a_password_reaches_the_store_but_no_open_file(ftp, model, tensors, tmp_path):
    folder = streamer.model_folder(url := ftp.url(model))
    assert_identical(streamer.load(folder), tensors)
    named = streamer.model_folder(f"{url}/model.safetensors.index.json")
    assert_identical(streamer.load(named), tensors)
    copy = streamer.download(url, tmp_path / "copy")
    assert files_in(copy).items() >= files_in(model).items()
    for path in (*folder.iterdir(), *named.iterdir(), *copy.iterdir()):
        if path.is_file() and PASSWORD.encode() in path.read_bytes():
            assert path.name == ".streamer-secrets.json"
    assert PASSWORD not in f"{folder}{named}"


def test_a_login_in_fsspecs_settings(ftp, model, tensors, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "ftp", {"username": USER, "password": PASSWORD})
    assert_identical(streamer.load(ftp.url(model, "")), tensors)


def test_a_chain(ftp, model, tensors, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "models.zip", "w") as archive:
        for name, data in files_in(model, "llama/").items():
            archive.writestr(name, data)
    os.utime(path, (1, 1))
    remote, local = (f"zip://llama::{it}" for it in (ftp.url(path), path))
    for source in (remote, join(local, "model.safetensors.index.json")):
        assert_identical(streamer.load(source), tensors)
    assert_identical(streamer.load(streamer.model_folder(remote)), tensors)
    with streamer.open(local) as checkpoint, pytest.raises(IntegrityError, match="its archive"):
        os.utime(path, (2, 2))
        checkpoint.read(["layers.0.weight"])


def test_a_missing_package_is_named(monkeypatch):
    known = {"class": "absent_package.FileSystem", "err": "Install absent-package to use it"}
    monkeypatch.setitem(known_implementations, "absent", known)
    with pytest.raises(SourceError, match=r"package absent_package.*Install absent-package"):
        streamer.load("absent://bucket/m")


@pytest.mark.parametrize(
    ("facts", "has_version", "is_weak"),
    [
        ({"VersionId": "7"}, True, False),
        ({"checksum": "abc"}, True, False),
        ({"ETag": f'"{"a" * 32}"'}, True, False),
        ({"ETag": '"5f-10"', "VersionId": "null"}, True, True),
        ({"modificationTime": 1.5}, True, True),
        ({"atime": 1}, False, False),
    ],
)
def test_the_version_is_what_the_store_gives(fake, job, facts, has_version, is_weak):
    fake.facts = facts
    source = locate(job, "fake://bucket/m").open()
    assert (source.version is not None, source.weak_version) == (has_version, is_weak)
    fake.before_read = staticmethod(lambda *_: facts.update(dict.fromkeys(facts, "other")))
    if has_version:
        with pytest.raises(IntegrityError, match="replaced during the load"):
            source.read(100_000, 1)
    else:
        assert source.read(100_000, 1)


def test_a_file_of_this_second_is_waited_for(fake, job, sleeps, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 100.25)
    fake.facts = {"mtime": 100}
    locate(job, "fake://bucket/m").open()
    assert sleeps == [0.75]


def test_short_and_failed_reads_are_retried(fake, tensors, sleeps):
    faults = [b"short", ConnectionResetError(), EOFError()]

    def before_read(start, end):
        if isinstance(fault := start and faults and faults.pop(), Exception):
            raise fault
        return fault

    fake.before_read = staticmethod(before_read)
    assert_identical(streamer.load("fake://bucket/m"), tensors)
    assert len(sleeps) == 3


def test_a_store_that_hangs(fake, tensors, sleeps):
    released = threading.Event()
    fake.before_read = staticmethod(lambda start, end: end - start > 1e6 and released.wait(60))
    try:
        with pytest.raises(DeadlineError):
            streamer.load("fake://bucket/m", config=streamer.Config(deadline=0.3))
        config = streamer.Config(timeout=0.3)  # It may only be slow, so less is asked for.
        assert_identical(streamer.load("fake://bucket/m", config=config), tensors)
    finally:
        released.set()


def test_the_cache_stands_in_for_a_store_that_is_down(fake, tensors, tmp_path, sleeps):
    fake.facts, config = {"generation": 1}, streamer.Config(cache_dir=tmp_path / "cache")
    streamer.load("fake://bucket/m", config=config)
    fake.info = Mock(side_effect=ConnectionRefusedError)
    with pytest.warns(StreamerWarning, match="the cached copy is used"):
        assert_identical(streamer.load("fake://bucket/m", config=config), tensors)


def opens(source, *prefixes):
    with closing(Job(streamer.Config(), AllowGuard(list(map(str, prefixes))))) as job:
        try:
            return bool(locate(job, source).open())
        except NotAllowedError:
            return False


def test_a_daemon_reads_only_what_allow_names(ftp, model):
    url, folder = ftp.url(model / "config.json"), ftp.url(model, "")
    assert opens(url, folder) and opens(url, f"ftp://{ftp.host}") and opens(url, "ftp://")
    for prefixes in ([], ["/"], ["sftp://"], [f"{folder}2"], ["ftp://127.0.0.1"]):
        assert not opens(url, *prefixes)
    assert not opens(f"{ftp.url(model)}/../llama/config.json", folder)
    assert not opens(f"ftp://{ftp.host}@127.0.0.1:1/m", f"ftp://{ftp.host}")


@pytest.mark.parametrize("end", ["?", "#", "::]@[::1]"])
def test_a_login_cannot_name_another_host(ftp, model, end):
    allowed = "ftp://127.0.0.1:1"
    with pytest.raises(OptionError, match="not a valid URL"):
        opens(f"ftp://{USER}:{PASSWORD}@{ftp.host}{end}@127.0.0.1:1/config.json", allowed)


def test_a_whole_scheme_does_not_allow_a_forbidden_address(ftp, model, monkeypatch):
    monkeypatch.setattr(allow, "_METADATA", [ip_network("127.0.0.1")])
    url = ftp.url(model / "config.json")
    assert not opens(url, "ftp://") and not opens(url.replace("127.0.0.1", "localhost"), "ftp://")
    assert opens(url, "ftp://", f"ftp://{ftp.host}")


def test_local_and_chained_urls_do_not_get_round_a_daemons_rules(ftp, checkpoint, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "m.zip", "w") as archive:
        archive.write(checkpoint, "m")
    os.utime(path, (1, 1))
    sources = [f"local://{checkpoint}", f"LOCAL://{checkpoint}", f"dir://m.zip::file://{tmp_path}"]
    sources += [f"zip://m::{it}" for it in (path, path.as_uri(), ftp.url(path))]
    sources += [f"zip://::{path}!/m", f"{ftp.url(path)}::{path}", f"simplecache://::{path}"]
    for prefixes in ([], [tmp_path], ["zip://", "dir://", "ftp://", "simplecache://", tmp_path]):
        assert not [source for source in sources if opens(source, *prefixes)]
    assert_identical(streamer.load(sources[0]), streamer.load(sources[3]))
    for prefix in (f"local://{tmp_path}", f"zip://::{path}"):
        with pytest.raises(OptionError, match="could lead to any file"):
            AllowGuard([prefix])
