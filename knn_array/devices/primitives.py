"""A primitive has one standard definition, which an engine may replace with a faster form.

An override must give the same bits as the definition. tests/test_overrides.py holds each to that.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

# For each array library, from a primitive to its faster form there.
OVERRIDES: dict[str, dict[Callable[..., Any], Callable[..., Any]]] = defaultdict(dict)


def primitive(definition: F) -> F:
    """Mark a function whose first argument is a Place, and whose others are positional."""

    @functools.wraps(definition)
    def dispatch(place: Any, *arguments: Any) -> Any:
        return place.overrides.get(dispatch, definition)(place, *arguments)

    return cast(F, dispatch)


def standard(function: F) -> F:
    """The definition itself, for the cases that an override leaves to it."""
    return cast(F, vars(function)["__wrapped__"])


def override(library: str, function: Callable[..., Any]) -> Callable[[F], F]:
    def register(faster: F) -> F:
        OVERRIDES[library][function] = faster
        return faster

    return register
