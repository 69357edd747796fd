"""Pure: matching tensors' names against many glob patterns."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache


def selector(include: Sequence[str] | None, exclude: Sequence[str]) -> Callable[[str], bool]:
    """Whether a load with these patterns takes a name."""
    included, excluded = glob_matcher(include or ()), glob_matcher(exclude)
    return lambda name: (include is None or included(name)) and not excluded(name)


def glob_matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    first_match = first_matcher(patterns)
    return lambda name: first_match(name) is not None


def first_matcher(patterns: Sequence[str]) -> Callable[[str], int | None]:
    """A function from a name to the number of the first pattern that it matches.

    A list may have a pattern for each tensor. So each pattern is filed under the longest plain text
    at one of its ends, and a name is tried only against those that it starts or ends with.
    """
    exact: dict[str, int] = {}
    filed: defaultdict[tuple[int, int | None], dict[str, list[int]]] = defaultdict(dict)
    for number, pattern in enumerate(patterns):
        head, *rest = re.split(r"[*?\[\]]", pattern)
        if not rest:
            exact.setdefault(pattern, number)
        elif len(head) >= len(rest[-1]):
            filed[0, len(head)].setdefault(head, []).append(number)
        else:
            filed[-len(rest[-1]), None].setdefault(rest[-1], []).append(number)

    @cache
    def compiled(number: int) -> re.Pattern[str]:
        return re.compile(fnmatch.translate(patterns[number]))

    def first_match(name: str) -> int | None:
        first = exact.get(name)
        for (start, stop), by_text in filed.items():
            for number in by_text.get(name[start:stop], ()):
                if (first is None or number < first) and compiled(number).match(name):
                    first = number
        return first

    return first_match
