"""Pure: finding the experts that a checkpoint lacks, from its names alone."""

import re
from collections import defaultdict
from collections.abc import Collection

_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,5})\.(.+)")


def missing_expert_tensors(names: Collection[str], count: int) -> list[str]:
    """Each layer must have `count` experts or more, and they must all have the same tensors.

    Layers may be quantised differently, but must have the same projections.
    """
    parts: defaultdict[str, set[str]] = defaultdict(set)
    counts: defaultdict[str, int] = defaultdict(lambda: count)
    for match in filter(None, map(_EXPERT.fullmatch, names)):
        layer, number, part = match.groups()
        parts[layer].add(part)
        counts[layer] = max(counts[layer], int(number) + 1)
    stacks: defaultdict[str, set[str]] = defaultdict(set)
    for layer, own in parts.items():
        stacks[_stack(layer)] |= own
    for layer, own in parts.items():
        projections = set(map(_projection, own))
        own.update(part for part in stacks[_stack(layer)] if _projection(part) not in projections)
    expected = (
        f"{layer}.{number}.{part}"
        for layer in parts
        for number in range(counts[layer])
        for part in sorted(parts[layer])
    )
    present = set(names)
    return [name for name in expected if name not in present]


def _stack(layer: str) -> str:
    return re.sub(r"\d+", "", layer)


def _projection(part: str) -> str:
    return part.partition(".")[0]
