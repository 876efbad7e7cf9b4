"""A primitive has one standard definition, which an engine may replace with a faster form.

An override must give the same bits as the definition. tests/test_overrides.py holds each to that.
"""

import functools
from collections.abc import Callable
from typing import Any, cast


def primitive[F: Callable[..., Any]](definition: F) -> F:
    """Mark a function whose first argument is a Place, and whose others are positional."""

    @functools.wraps(definition)
    def dispatch(place: Any, *arguments: Any) -> Any:
        return place.overrides.get(dispatch, definition)(place, *arguments)

    return cast(F, dispatch)


def standard[F: Callable[..., Any]](function: F) -> F:
    """The definition itself, for the cases that an override leaves to it."""
    return cast(F, vars(function)["__wrapped__"])


class Overrides(dict[Callable[..., Any], Callable[..., Any]]):
    """A table from each primitive to its faster form in one array library."""

    def of[F: Callable[..., Any]](self, function: Callable[..., Any]) -> Callable[[F], F]:
        """Return a decorator that enters its function as the faster form of `function`."""

        def enter(faster: F) -> F:
            self[function] = faster
            return faster

        return enter
