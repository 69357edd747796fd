"""Any series of models comes back exactly, and no change to a channel's files gives other bytes."""

import os
import random

import pytest
import torch
import zstandard

import streamer
from streamer import Publisher
from streamer.formats.channel.head import HEAD
from tests.formats.mutation import mutate
from tests.rigs.tensors import assert_identical, random_tensor, write

from .mutation import read_or_refuse, sealed, seed_pieces
from .rig import publish_steps, stepped, update

ROUNDS = int(os.environ.get("STREAMER_TESTS_ROUNDS", "1"))
DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex64]


def evolved(model, chance):
    """With values changed, and tensors added, removed, reshaped, tied, untied and reordered."""
    model = stepped(model, chance.randrange(999), chance.choice([0, 0.01, 0.3, 1]))
    for _ in range(chance.choice([0, 1, 3]) if model else 6):
        name, size = f"t{chance.randrange(9)}", chance.choice([0, 1, 33, 700, 4096, 9000])
        match chance.randrange(4) if model else 3:
            case 0 if len(model) > 1:
                model.pop(name, None)
            case 1:
                model[name] = chance.choice(list(model.values()))
            case _:
                model[name] = random_tensor((size,), chance.choice(DTYPES), chance.randrange(999))
    pairs = list(model.items())
    return dict(chance.sample(pairs, len(pairs)) if chance.random() < 0.3 else pairs)


@pytest.mark.parametrize("seed", range(5 * ROUNDS))
def test_any_series_of_models(channel, tmp_path, small_blocks, seed):
    chance, model, versions = random.Random(seed), {}, {}
    with Publisher(channel, full_every=chance.choice([3, 50])) as publisher:
        for _ in range(8):
            model = evolved(model, chance)
            given = model if chance.random() < 0.7 else iter(model.items())
            versions[publisher.publish(given)] = model
    for version, expected in versions.items():
        assert_identical(streamer.load(channel, version=version), expected)
        held = chance.randint(1, version)
        file = write({k: v.clone() for k, v in versions[held].items()}, tmp_path / "h.safetensors")
        assert_identical(update(channel, held, file, version), expected)


def test_mutated_files_load_exactly_or_are_refused(channel, small_blocks):
    versions = publish_steps(channel, 3, {"a": torch.arange(3e3), "b": torch.arange(9)}, 0.1)
    files = sorted(it for it in channel.rglob("[smd]*") if "index" not in it.name)
    chance, refused = random.Random(0), 0
    for _ in range(count := 60 * ROUNDS):
        whole = (path := chance.choice(files)).read_bytes()
        path.write_bytes(mutate(whole, chance))
        try:
            assert_identical(streamer.load(channel, version=3), versions[3])
        except (streamer.FormatError, streamer.IntegrityError):
            refused += 1
        except streamer.NotFoundError:
            assert path.name == HEAD
        path.write_bytes(whole)
    assert refused > count / 2


def test_mutants_with_valid_checksums_are_read_or_refused():
    pieces, chance = seed_pieces(), random.Random(0)
    assert read_or_refuse(sealed(pieces)) is None
    refused = 0
    for _ in range(count := 1500 * ROUNDS):
        mutant, number = list(pieces), chance.randrange(len(pieces))
        mutant[number] = mutate(pieces[number], chance)
        refused += read_or_refuse(sealed(mutant)) is not None
    assert refused > count / 2


@pytest.mark.parametrize(
    ("piece", "old", "new"),
    [
        (0, b'"blocks": 4', b'"blocks": 999999999999'),
        (0, b'"block_bytes": 1024', b'"block_bytes": 1099511627776'),
        (0, b'"version": 2', b'"version": 5000'),
        (0, b'"files": {}', b'"files": {"../a": [0, ""]}'),
        (0, b'"files": {}', b'"files": {"a": [1099511627776, ""]}'),
        (0, b'"files": {}', b'"files": ' + b"[" * 100_000),
        (3, b"[200]", b"[1099511627776]"),
        (3, b"[200]", b"[300]"),
    ],
    ids=lambda it: repr(it)[:30],
)
def test_limits_are_refused(piece, old, new):
    pieces = seed_pieces()
    assert old in pieces[piece]
    pieces[piece] = pieces[piece].replace(old, new)
    assert "is damaged" in str(read_or_refuse(sealed(pieces)))


def test_a_bomb_is_refused_unread():
    pieces = seed_pieces()
    small = zstandard.ZstdCompressor().compressobj(size=1 << 40).compress(bytes(1 << 18))
    assert "1099511627776" in str(read_or_refuse(sealed(pieces, tensors_frame=small)))
