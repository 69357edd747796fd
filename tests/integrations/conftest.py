import pytest


@pytest.fixture(autouse=True)
def folder_root(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMER_FOLDER_ROOT", str(tmp_path / "folders"))
    return tmp_path / "folders"
