"""Casts on the host give torch's bits."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
import pytest
import torch

import streamer
from streamer.devices.casts import cast_with_numpy, on_one_core
from streamer.dtypes import from_torch
from tests.rigs.tensors import FLOATS, assert_cast_like_torch, hard_floats, write


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("stored", "final"), list(itertools.permutations(FLOATS, 2)), ids=str)
def test_every_cast(stored, final):
    values = hard_floats(stored)
    source = values.view(torch.uint8).numpy().view(f"i{stored.itemsize}")
    result = np.empty(len(values), f"i{final.itemsize}")
    cast_with_numpy(result, source, (from_torch(stored), from_torch(final)))
    assert_cast_like_torch(torch.from_numpy(result).view(final), values)


@pytest.mark.parametrize(("stored", "final"), list(itertools.permutations(FLOATS[:2])), ids=str)
def test_a_long_cast_keeps_every_bit_of_torchs_own(stored, final, tmp_path):
    assert stored.itemsize == final.itemsize == 2
    values = torch.arange(5 << 17, dtype=torch.int32).to(torch.int16)[3:].view(stored)
    loaded = streamer.load(write({"w": values}, tmp_path / "m.safetensors"), dtype=final)
    assert torch.equal(loaded["w"].view(torch.int16), values.to(final).view(torch.int16))


def test_one_core_is_for_that_thread_alone():
    def within():
        with on_one_core(), ThreadPoolExecutor(1) as other:
            counts = torch.get_num_threads(), other.submit(torch.get_num_threads).result()
        return *counts, torch.get_num_threads()

    import_module("streamer.devices.tensors")
    torch.set_num_threads(3)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(within).result() == (1, 3, 3)
    finally:
        torch.set_num_threads(1)
