"""A scheme that is added to the table works everywhere. `toy://` also runs the contract."""

import subprocess
import sys

import pytest

import streamer
from streamer.errors import OptionError, SourceError, StreamerWarning
from tests.rigs.tensors import assert_identical, write


def test_the_error_lists_the_known_schemes(request):
    known = "file, http, https, s3, gs, az, abfs, abfss, wasb, wasbs, hf, oci"
    with pytest.raises(OptionError, match=f"use a path, or {known} or a scheme that fsspec knows$"):
        streamer.load("toy://bucket/m")
    request.getfixturevalue("toy")
    with pytest.raises(OptionError, match="hf, oci, toy or a scheme"):
        streamer.load("other://bucket/m")


def test_the_cache_stands_in_for_it_but_not_for_another_server(toy, tensors, tmp_path, monkeypatch):
    config = streamer.Config(cache_dir=tmp_path / "cache")
    write(tensors, tmp_path / "bucket" / "m")
    streamer.load("toy://bucket/m", config=config)
    (tmp_path / "bucket").rename(tmp_path / "gone")
    with pytest.warns(StreamerWarning, match="the cached copy is used"):
        assert_identical(streamer.load("toy://bucket/m", config=config), tensors)
    monkeypatch.setenv("TOY_URL", str(tmp_path / "another"))
    with pytest.raises(SourceError, match="cannot be reached"):
        streamer.load("toy://bucket/m", config=config)


def test_no_store_is_imported_before_it_is_used():
    program = "import sys, streamer.sources.cache; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    stores = [f"streamer.sources.{name}" for name in ("http", "s3", "hub", "obstore", "oci")]
    assert "streamer.sources.cache" in modules and not {*stores, "botocore", "fsspec"} & set(
        modules
    )
