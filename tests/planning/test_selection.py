import fnmatch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer import globs
from streamer.errors import FormatError
from streamer.formats.index import Index, TensorEntry
from streamer.planning import selection
from streamer.spec import LoadSpec


@given(st.lists(st.text("ab.*?[]!-", max_size=5), max_size=6), st.text("ab.[]-", max_size=4))
def test_a_name_finds_the_first_pattern_that_fnmatch_would(patterns, name):
    expected = next((n for n, it in enumerate(patterns) if fnmatch.fnmatchcase(name, it)), None)
    assert globs.first_matcher(patterns)(name) == expected


@pytest.mark.parametrize("pattern", ["{}.weight", "{}.*", "*{}.weight"])
def test_a_pattern_for_each_tensor_costs_one_trial_for_each(pattern, monkeypatch):
    trials = []
    monkeypatch.setattr(globs, "cache", lambda make: lambda n: trials.append(n) or make(n))
    layers = [f"layers.{n}" for n in range(300)]
    first_match = globs.first_matcher([pattern.format(layer) for layer in layers])
    assert [first_match(f"{layer}.weight") for layer in layers] == list(range(300))
    assert len(trials) <= len(layers)


def test_an_unreadable_tensor_matters_only_if_it_is_asked_for():
    entry = TensorEntry("dense", None, (), None, 0, 0)
    index = Index([entry], [], "test", unreadable={"sparse": "it is sparse; make it dense"})
    assert selection.select(index, LoadSpec(exclude=("sp*",))) == [entry]
    assert selection.select(index, LoadSpec(include=("dense",))) == [entry]
    for spec in (LoadSpec(), LoadSpec(include=("sparse",))):
        with pytest.raises(FormatError, match="make it dense, or load without 'sparse'"):
            selection.select(index, spec)
