"""Keyword arguments that several functions share, declared once as a `TypedDict`.

Editors read the `TypedDict` through `Unpack`. `help()` reads the signature that is set here.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from streamer.errors import quote

Function = TypeVar("Function", bound=Callable[..., Any])


def shows_keywords(keywords: type, **defaults: object) -> Callable[[Function], Function]:
    """List the keywords in place of a function's `**` parameter. Defaults are `None` or `False`."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        for name, kind in keywords.__annotations__.items():
            default = defaults.get(name, False if kind is bool else None)
            own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
        function.__signature__ = signature.replace(parameters=own)
        return function

    return decorate


def require_known(keywords: type, given: Mapping[str, object]) -> None:
    if unknown := sorted(given.keys() - keywords.__annotations__.keys()):
        known = ", ".join(keywords.__annotations__)
        raise TypeError(f"unexpected keyword argument {quote(unknown[0])}; choose from {known}")
