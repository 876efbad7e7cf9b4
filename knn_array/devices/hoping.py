"""Reading a flag from a GPU waits for all its work. So a batch first runs in the hope that its
checks pass, and reads them together. If one has failed, the batch runs again without hope."""

import contextlib
from collections.abc import Callable, Iterator

from .places import Array, place_of
from .threads import CALL

# Copying this many flags to the host is quicker than counting them on a GPU, and compiles nothing.
MOST_DOWNLOADED_FLAGS = 1 << 18


class MistakenError(Exception):
    """Something that was assumed is false."""


def holds(flags: Array) -> bool:
    """Whether all are true, now."""
    if isinstance(flags, bool):
        return flags
    place = place_of(flags)
    if place.is_cuda and flags.size <= MOST_DOWNLOADED_FLAGS:
        return bool(place.download(flags).all())
    return bool(place.xp.count_nonzero(flags) == flags.size)


def assumed(flags: Array) -> bool:
    """The same, but while hoping it is taken on trust."""
    if CALL.assumptions is None or isinstance(flags, bool):
        return holds(flags)
    CALL.assumptions.append(flags)
    return True


def confirmed(flags: Array) -> bool:
    """Like `holds`, and with the same wait it tests what has been assumed so far."""
    if not CALL.assumptions:
        return holds(flags)
    *earlier, last = place_of(flags).download_all([*CALL.assumptions, flags])
    CALL.assumptions.clear()
    if not all(assumption.all() for assumption in earlier):
        raise MistakenError
    return bool(last.all())


@contextlib.contextmanager
def hoping() -> Iterator[None]:
    before, CALL.assumptions = CALL.assumptions, []
    try:
        try:
            yield
        except ValueError as error:  # it may only follow from a false assumption
            raise MistakenError from error
        if CALL.assumptions and not confirmed(CALL.assumptions[-1]):
            raise MistakenError
    finally:
        CALL.assumptions = before


type Test = Callable[[Array], bool]  # `holds` or `assumed`
