import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def card():
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
