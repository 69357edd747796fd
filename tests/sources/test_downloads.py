"""`download` from each kind of store. tests/api/test_download.py has its rules."""

import pytest

import streamer
from tests.api.test_download import contents, put, save
from tests.sources.conftest import make_store


@pytest.mark.filterwarnings("ignore:.*carry no checksums")
@pytest.mark.parametrize("kind", ["https", "s3", "hf", "gs", "az", "cached-gs"])
def test_every_file_is_copied(kind, request, tmp_path):
    store = make_store(request.getfixturevalue, kind)
    put(save(store.folder / "model", 1), {"vocab.txt": ""})
    streamer.download(store.publish("model"), tmp_path / "to", verify=True, config=store.config)
    expected = contents(store.folder / "model")
    if not store.lists:
        expected = {k: v for k, v in expected.items() if not k.endswith((".md", ".py", "butes"))}
    assert contents(tmp_path / "to") == expected


def test_a_branch_that_moves_midway_gives_one_commit(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("streamer.api.download._OPEN_FILES", 3)
    first = save(hub.commit(), 1)

    def move(answer):
        if "/resolve/" in answer.path:
            hub.api.meddle = lambda _: None
            save(hub.commit(), 2)

    hub.api.meddle = move
    streamer.download("hf://org/repo", tmp_path / "to")
    assert contents(tmp_path / "to") == contents(first) and hub.refs["main"] != first.name
