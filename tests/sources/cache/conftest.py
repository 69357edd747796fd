import warnings

import pytest

import streamer
from streamer.errors import StreamerWarning


@pytest.fixture(autouse=True)
def warnings_fail():
    """A cache in good order says nothing."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", StreamerWarning)
        yield


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def load(cache):
    def load(source, *, config=None, **options):
        settings = {"cache_dir": cache, "retries": 1} | (config or {})
        return streamer.load(source, config=streamer.Config(**settings), **options)

    return load
