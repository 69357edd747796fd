"""Casts without torch give torch's bits."""

import itertools

import numpy as np
import pytest
import torch

from streamer.devices.casts import cast_with_numpy
from streamer.dtypes import from_torch
from tests.rigs.tensors import FLOATS, assert_cast_like_torch, hard_floats


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("stored", "final"), list(itertools.permutations(FLOATS, 2)), ids=str)
def test_every_cast(stored, final):
    values = hard_floats(stored)
    source = values.view(torch.uint8).numpy().view(f"i{stored.itemsize}")
    result = np.empty(len(values), f"i{final.itemsize}")
    cast_with_numpy(result, source, (from_torch(stored), from_torch(final)))
    assert_cast_like_torch(torch.from_numpy(result).view(final), values)
