"""A damaged file loads or is refused, and nothing else happens."""

import random

from tests.formats.mutation import load_or_refuse, mutate, seed_file, seed_pickle
from tests.formats.writers import SUMMED, rezip
from tests.rigs.tensors import assert_identical

MUTANTS = 200


def held_bytes(tensors):
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors.values())


def test_mutated_files(kind, path):
    valid, generator = seed_file(kind, path), random.Random(kind)
    path.write_bytes(valid)
    expected, _ = load_or_refuse(kind, path, verify=True)
    assert expected
    refused = 0
    for number in range(MUTANTS):
        path.write_bytes(mutate(valid, generator))
        verify = kind in SUMMED and number % 2 == 0
        got, warned = load_or_refuse(kind, path, verify)
        refused += got is None
        assert held_bytes(got or {}) < 100_000
        if verify and got is not None and not warned:
            assert_identical(got, expected)
    assert refused > MUTANTS // 4


def test_mutated_pickles_with_a_right_crc(path):
    valid, generator = seed_pickle(path), random.Random(0)
    loaded = 0
    for _ in range(MUTANTS):
        rezip(path, edit={"data.pkl": mutate(valid, generator)})
        got, _ = load_or_refuse("zip", path, verify=False)
        loaded += got is not None
        assert held_bytes(got or {}) < 100_000
    assert 0 < loaded < MUTANTS
