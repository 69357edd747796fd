import pytest


@pytest.fixture(autouse=True)
def folder_root(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("STREAMER_FOLDER_ROOT", str(tmp_path_factory.mktemp("folders")))
