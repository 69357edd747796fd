"""The project as users get it: built, and installed far from the checkout."""

import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.conftest import require_program
from tests.rigs.processes import ROOT, run_python, start_daemon

OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy, since building litters its folder."""
    folder = tmp_path_factory.mktemp("project")
    for package in ("app", "streamer"):
        shutil.copytree(
            ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    # By way of an sdist, as a release is made.
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, project]
    subprocess.run(command, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def git_url(project):
    git = [require_program("git"), "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "app", "streamer", "*.toml", "*.md"], ["commit", "-m", "all"]):
        subprocess.run([*git, *step], cwd=project, check=True, capture_output=True)
    return f"git+{project.as_uri()}"


def test_wheel_holds_every_source_file_and_nothing_else(wheel):
    expected = {
        f"{installed}/{path.relative_to(ROOT / folder)}"
        for folder, installed in (("app", "streamer_app"), ("streamer", "streamer"))
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert "streamer/sources/base.py" in expected
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("kind", ["wheel", "git_url"])
def test_installed_copy_does_the_job_beside_a_users_app(kind, request, smollm, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python = home / "bin/python"
    # It borrows this environment's dependencies, but not its editable install of the checkout.
    borrowed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    packages = sysconfig.get_path("purelib", "venv", {"base": home})
    with open(f"{packages}/borrowed.pth", "w") as file:
        file.write("\n".join([*site.getsitepackages(), *borrowed]))
    install = [python, "-m", "pip", "install", "--ignore-installed", *OFFLINE]
    subprocess.run([*install, request.getfixturevalue(kind)], check=True, cwd=tmp_path)
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__init__.py").write_text("owner = 'user'")

    program, theirs = [home / "bin/streamer"], {"PYTHONPATH": str(tmp_path)}
    with start_daemon(tmp_path, program=program, cwd=tmp_path, env=theirs) as daemon:
        script = """
            import sys, app, streamer, streamer_app, torch
            from safetensors.torch import load_file
            assert app.owner == "user"
            assert all(m.__file__.startswith(sys.prefix) for m in (streamer, streamer_app))
            url, folder = sys.argv[1:]
            client = streamer.Client(url)
            client.load(folder, name="smol", device="cpu")
            expected = load_file(folder + "/model.safetensors")
            for got in (client.attach("smol"), streamer.load(folder)):
                print(sum(torch.equal(got[name], expected[name]) for name in expected))
        """
        assert run_python(script, daemon.url, smollm, python=python, cwd=tmp_path) == "272\n272\n"


def test_local_loads_need_few_packages_and_importing_changes_nothing(checkpoint):
    script = """
        import asyncio, sys, threading
        for name in ("fastapi pydantic botocore rich typer xxhash huggingface_hub safetensors "
                     "transformers nacl obstore cuda prometheus_client").split():
            sys.modules[name] = None
        import streamer
        streamer.Client()
        assert "torch" not in sys.modules
        for name in streamer.__all__:
            getattr(streamer, name)
        import torch
        assert "uvloop" not in type(asyncio.new_event_loop()).__module__
        assert threading.active_count() == 1
        print(len(streamer.load(sys.argv[1], dtype="float16")))
        assert not torch.cuda.is_initialized()
    """
    assert run_python(script, checkpoint) == "14\n"
