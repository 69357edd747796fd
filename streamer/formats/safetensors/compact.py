"""Pure: a short cut through headers that are spelt exactly as the safetensors library spells them.

Parsing 46,000 tensors as JSON takes longer than reading their bytes. This cuts the text into
columns instead. It refuses nothing: any other spelling is left to the JSON parser.
"""

import re
from typing import NamedTuple

_NUMBER = "(0|[1-9][0-9]{0,18})"
_TENSOR = re.compile(
    r'"([^"\\\x00-\x1f]*+)":(\{"dtype":"\w++","shape":\[[0-9,]{0,1280}+\]),'
    rf'"data_offsets":\[{_NUMBER},{_NUMBER}\]\}}'
)
_STRIDE = _TENSOR.groups + 1


class Columns(NamedTuple):
    before: str
    """The header without its tensors. If that is valid JSON, they were members of its top level."""
    names: list[str]
    kinds: list[str]
    """Each tensor's object up to its offsets, which experts repeat by the ten thousand."""
    starts: list[int]
    stops: list[int]


def columns_of(header: str, most: int) -> Columns | None:
    """`None` unless the header ends in one unbroken run of at most `most` tensors."""
    pieces = _TENSOR.split(header, most)
    between = pieces[::_STRIDE]
    if len(between) < 2 or between[-1].rstrip(" ") != "}" or set(between[1:-1]) - {","}:
        return None
    if between[0] == "{":
        before = "{}"
    elif between[0].startswith('{"') and between[0].endswith(","):
        before = between[0][:-1] + "}"
    else:
        return None
    names, kinds, starts, stops = (pieces[first::_STRIDE] for first in range(1, _STRIDE))
    return Columns(before, names, kinds, list(map(int, starts)), list(map(int, stops)))
