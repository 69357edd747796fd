import warnings

import pytest

from streamer.errors import StreamerWarning
from tests.formats.writers import WRITERS


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", StreamerWarning)
        yield


@pytest.fixture(params=WRITERS)
def kind(request):
    return request.param


@pytest.fixture
def path(tmp_path):
    """Its suffix tells nothing."""
    return tmp_path / "weights.bin"
