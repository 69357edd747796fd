"""Pure: finding the experts that a checkpoint lacks, from its names alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection

_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,5})\.(.+)")


def missing_expert_tensors(names: Collection[str], count: int) -> list[str]:
    """A layer's experts must all have the same tensors, and the main stack `count` or more.

    Layers may be quantised differently, but must have the same projections. The main stack is the
    one with most layers. Another, such as a draft model under `mtp.`, may have fewer experts.
    """
    parts: defaultdict[str, set[str]] = defaultdict(set)
    counts: defaultdict[str, int] = defaultdict(int)
    for match in filter(None, map(_EXPERT.fullmatch, names)):
        layer, number, part = match.groups()
        parts[layer].add(part)
        counts[layer] = max(counts[layer], int(number) + 1)
    depths = Counter(map(_stack, parts))
    if depths:
        most = {_stack(layer): counts[layer] for layer in sorted(counts, key=counts.__getitem__)}
        main = max(depths, key=lambda stack: (depths[stack], most[stack]))
        counts.update({it: max(counts[it], count) for it in parts if _stack(it) == main})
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
