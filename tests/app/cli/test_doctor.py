import json
import resource
import tempfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from streamer.devices import cuda, memory
from streamer.sources.http import openssl
from streamer_app.cli import cli
from streamer_app.cli import doctor as checks


def doctor(*flags):
    result = CliRunner().invoke(cli, ["doctor", "--json", *map(str, flags)])
    found = {finding["check"]: finding for finding in json.loads(result.stdout)}
    assert all(f["fix"] for f in found.values() if f["status"] in ("warn", "fail"))
    assert result.exit_code == any(f["status"] == "fail" for f in found.values())
    return found


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_beside_a_daemon(daemon, tmp_path):
    found = doctor("--url", daemon.url, "--cache-dir", tmp_path / "new/cache")
    assert {"gpu", "pinning", "huge pages", "shared pages", "memory", "open files"} < set(found)
    assert [found[check]["status"] for check in ("daemon", "socket", "cache")] == ["ok"] * 3
    assert not list(tmp_path.iterdir())


def test_a_static_openssl_is_named(monkeypatch):
    assert checks.https().status == "ok"
    monkeypatch.setattr(openssl, "_library", lambda: None)
    assert checks.https().status == "warn" and "shared OpenSSL" in checks.https().fix


def test_a_socket_that_is_not_shared(daemon, tmp_path):
    found = doctor("--url", daemon.url, "--socket", tmp_path / "absent.sock")
    assert found["socket"]["status"] == "fail" and "absent.sock" in found["socket"]["detail"]


def test_no_daemon_and_another_server(origin):
    assert doctor("--url", origin.url)["daemon"]["status"] == "fail"
    origin.meddle = lambda answer: 1 / 0  # It hangs up without a word.
    assert doctor("--url", origin.url)["daemon"]["status"] == "note"


def test_a_url_without_its_scheme(daemon):
    assert "http://" in doctor("--url", daemon.url.removeprefix("http://"))["daemon"]["fix"]


def test_another_protocol(origin):
    health = json.dumps({"version": "9\x1b[2J", "protocol": 99, "socket": "/absent"}).encode()
    origin.meddle = lambda answer: answer.refuse(200, health)
    result = CliRunner().invoke(cli, ["doctor", "--url", origin.url])
    assert result.exit_code == 1 and "\x1b" not in result.stdout
    assert "protocol 99" in result.stdout and "fix: install the same version" in result.stdout


def test_folders(tmp_path):
    (tmp_path / "file").touch()
    assert checks.folder("cache", tmp_path / "file/cache").status == "fail"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shared:
        assert checks.state_folder(Path(shared, "state")).status == "ok"


@pytest.mark.parametrize(
    ("setting", "process", "status"),
    [
        ("always [madvise] never", "THP_enabled:\t1", "ok"),
        ("always madvise [never]", "THP_enabled:\t1", "warn"),
        ("[always] madvise never", "THP_enabled:\t0", "warn"),
        ("", "", "warn"),
    ],
)
def test_huge_pages(tmp_path, setting, process, status):
    files = {"sys/kernel/mm/transparent_hugepage/enabled": setting, "proc/self/status": process}
    assert checks.huge_pages(machine(tmp_path, files)).status == status


def test_a_kernel_that_cannot_collapse(monkeypatch):
    monkeypatch.setattr(memory, "make_huge", lambda address: False)
    assert "Linux 6.1" in checks.shared_huge_pages().fix


def test_a_tight_container(tmp_path, monkeypatch):
    group = {"memory.max": str(512 << 20), "memory.current": "0", "pids.max": "64"}
    files = {f"sys/fs/cgroup/{name}": text for name, text in group.items()}
    root = machine(tmp_path, files | {"proc/self/cgroup": "0::/"})
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, 256))
    found = [checks.host_memory(root), checks.threads(root), checks.open_files()]
    for finding, figure in zip(found, ["limit of 512.0 MiB", "most 64", "most 256"], strict=True):
        assert finding.status == "warn" and figure in finding.detail


@pytest.mark.skipif(cuda.gpu_count() > 0, reason="the GPU works")
def test_a_gpu_that_does_not_work_is_a_finding(monkeypatch):
    monkeypatch.setattr(cuda, "gpu_count", lambda: 1)
    assert [finding.status for finding in checks.gpus()] == ["fail"] * 3
