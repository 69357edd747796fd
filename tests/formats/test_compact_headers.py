"""The short cut through safetensors headers gives what the JSON parser gives, or gives way."""

import json
import random
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save

import streamer
from streamer.errors import FormatError
from streamer.formats.safetensors import reader as safetensors
from tests.formats.mutation import mutate
from tests.rigs.tensors import raw_file

TENSORS = {"w": torch.ones(3, 4), "é": torch.ones(3, 4), "n": torch.tensor(3), "": torch.ones(1)}
ONE = '{"dtype":"U8","shape":[1],"data_offsets":[0,1]}'
TWO = '{"dtype":"U8","shape":[1],"data_offsets":[1,2]}'


def split(file):
    length = int.from_bytes(file[:8], "little")
    return file[8 : 8 + length], len(file) - 8 - length


def write_two_bytes(text, path):
    header = text.replace("ONE", ONE).replace("TWO", TWO).encode()
    path.write_bytes(raw_file(header, b"\1\2"))
    return header


def takes_short_cut(header, data_bytes):
    source = SimpleNamespace(name="m", size=8 + len(header) + data_bytes)
    contents = safetensors._compact(source, header)
    if contents is not None:
        assert (contents[0], list(contents[1])) == safetensors._any_json(source, header)
    return contents is not None


@pytest.mark.parametrize("metadata", [None, {}, {"format": "pt", "odd": f'","x":{ONE},'}])
def test_both_writers_headers_take_it(metadata, tmp_path):
    assert takes_short_cut(*split(save(TENSORS, metadata)))
    streamer.save(TENSORS, tmp_path / "m.safetensors", metadata=metadata)
    assert takes_short_cut(*split((tmp_path / "m.safetensors").read_bytes()))


def test_mutants_agree():
    header, data_bytes = split(save(TENSORS, {"format": "pt"}))
    chance = random.Random(0)
    taken = sum(takes_short_cut(mutate(header, chance), data_bytes) for _ in range(20_000))
    assert 200 < taken < 10_000


@pytest.mark.parametrize(
    "text",
    [
        '{"a\\"b":ONE,"c":TWO}',
        '{"a":ONE,"b\\"c":TWO}',
        '{"a":ONE,"\\u0062":TWO}',
        '{"b":TWO,"a":ONE}',
        '{"a":ONE,"b":TWO,"__metadata__":{"k":"v"}}',
        '{"a": ONE,"b":TWO}',
        '{"a":ONE,"z":{"dtype":"U8","shape":[0],"data_offsets":[1,1]},"b":TWO}',
    ],
)
def test_other_spellings_load_by_their_json(text, path):
    header = write_two_bytes(text, path)
    rows = {name: row for name, row in json.loads(header).items() if name != "__metadata__"}
    assert {name: tensor.tolist() for name, tensor in streamer.load(path).items()} == {
        name: [1, 2][slice(*row["data_offsets"])] for name, row in rows.items()
    }


@pytest.mark.parametrize(
    "text",
    [
        '{"a":ONE,"a":TWO}',
        '{,"a":ONE,"b":TWO}',
        '{"a":ONE,"b":TWO,}',
        '{"a":ONE"b":TWO}',
        '{"a":ONE,"b":ONE}',
        '{"a":ONE,"__metadata__":TWO}',
        '{"__metadata__":{"k":"v","a":ONE,"b":TWO}',
        '{"__metadata__":{},"__metadata__":{},"a":ONE,"b":TWO}',
        '{"x":1,"a":ONE,"b":TWO}',
        '{"a":ONE,"b":TWO}}',
        '{"a":ONE,"b":{"dtype":"U8","shape":[01],"data_offsets":[1,2]}}',
        '{"a":ONE,"b":{"dtype":"U8","shape":[1],"data_offsets":[01,2]}}',
        '{"a":ONE}',
    ],
)
def test_what_only_looks_compact_is_refused(text, path):
    write_two_bytes(text, path)
    with pytest.raises(FormatError):
        streamer.load(path)
