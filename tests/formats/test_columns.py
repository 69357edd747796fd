"""Columns behave as the list of their rows, and a load keeps no record for each tensor."""

import gc
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import streamer
from streamer.formats.columns import Columns, column, fields_of, take
from streamer.formats.index import TensorEntry


class Inner(NamedTuple):
    text: str
    number: int


class Outer(NamedTuple):
    inner: Inner
    flag: bool


ROWS = st.lists(st.builds(Outer, st.builds(Inner, st.text(max_size=2), st.integers())), max_size=8)


def nested(rows):
    return Columns(Outer, Columns.of(Inner, [it.inner for it in rows]), [it.flag for it in rows])


@pytest.mark.parametrize("kept_as", [list, lambda rows: Columns.of(Outer, rows), nested])
@given(ROWS, st.slices(8), st.randoms())
def test_every_way_of_keeping_rows_reads_the_same(kept_as, rows, part, chance):
    kept, numbers = kept_as(rows), [chance.randrange(len(rows)) for _ in rows]
    assert (len(kept), list(kept), list(kept[part])) == (len(rows), rows, rows[part])
    assert list(take(kept, numbers)) == [kept[n] for n in numbers] == [rows[n] for n in numbers]
    assert list(column(kept, "inner")) == [it.inner for it in rows]
    assert list(column(kept, "inner.text")) == [it.inner.text for it in rows]
    pairs = [(it.flag, it.inner.number) for it in rows]
    assert list(fields_of(kept, "flag", "inner.number")) == pairs
    assert list(Columns.joined(Outer, [kept, rows[part], []])) == rows + rows[part]


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"exclude": ["b1"]}])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_load_keeps_no_record_for_each_tensor(tmp_path, sharded, options):
    """So many would set off a full garbage collection."""
    names = {shard: [f"{shard}{n}" for n in range(1000)] for shard in "ab"[: 1 + sharded]}
    for shard, own in names.items():
        save_file({name: torch.ones(2) for name in own}, tmp_path / f"{shard}.safetensors")
    source = tmp_path / "a.safetensors"
    if sharded:
        listed = ",".join(
            f'"{name}":"{name[0]}.safetensors"' for it in names.values() for name in it
        )
        source = tmp_path / "model.safetensors.index.json"
        source.write_text(f'{{"weight_map":{{{listed}}}}}')

    def records():
        return sum(type(it) is TensorEntry for it in gc.get_objects())

    before, during = records(), []
    streamer.load(source, progress=lambda _: during.append(records()), **options)
    assert max(during) - before < 100
