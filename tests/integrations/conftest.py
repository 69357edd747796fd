import shutil

import pytest
import torch

import streamer
from tests.sources.conftest import hub  # noqa: F401 (a fixture)


@pytest.fixture(autouse=True)
def folder_root(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMER_FOLDER_ROOT", str(tmp_path / "folders"))
    return tmp_path / "folders"


@pytest.fixture(autouse=True)
def one_thread():
    """torch's threads spin between small operations, which is very slow on busy cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=["disk", "minio", "hub", "stand-in", "name"])
def served(request, tmp_path):
    """Puts a folder into each kind of source, and gives the arguments that load it from there."""

    def served(folder):
        if request.param == "disk":
            return {"source": folder}
        if request.param == "hub":
            server = request.getfixturevalue("hub")
            shutil.copytree(folder, server.commit("main"), dirs_exist_ok=True)
            return {"source": "hf://org/repo"}
        if request.param == "name":
            client = request.getfixturevalue("client")
            client.load(shutil.copytree(folder, tmp_path / "origin"), name="prod", device="cpu")
            shutil.rmtree(tmp_path / "origin")
            return {"source": "streamer://prod", "via": client}
        url = request.getfixturevalue("minio").upload(folder, f"{tmp_path.name}/{folder.name}")
        return {"source": url if request.param == "minio" else streamer.model_folder(url)}

    return served
