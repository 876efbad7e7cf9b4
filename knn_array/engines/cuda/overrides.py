"""CuPy's faster forms of the primitives: one launch each, and no wait.

An override returns None for what it leaves to the definition.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...core import distances, selection, validation, votes
from ...core.selection import ABSENT, MOST_SELECTED, Neighbors
from ...devices.hoping import holds
from ...devices.places import HOST, Array, Place, is_array
from ...devices.primitives import Overrides, standard
from ...devices.threads import CALL
from .. import engine_of
from ..trust import KernelError
from . import programs
from .launches import Launch, bits_of
from .tracing import Term, Trace, jitted

OVERRIDES = Overrides()
BLOCK: int = programs.BLOCK.value
# Ranking takes quadratic time, and selecting takes a chunk of this many values in registers.
MOST_RANKED, CHUNK = 4096, 2048
MOST_FLAGS = 1024
_RNG = np.random.default_rng(0)
_VALUES = np.where(
    _RNG.random((3, 2 * CHUNK + 9)) < 0.1, np.inf, _RNG.integers(-2, 99, (3, 2 * CHUNK + 9)) / 7
)


def kernel_for(primitive: Callable[..., Any], trial: Callable[..., tuple[Any, ...]]) -> Any:
    """`trial(*arguments)` gives a small hard problem for the variant that those would take.

    A variant is known by its launch, and is tried before its first.
    """

    def register(faster: Callable[..., Any]) -> None:
        def run(place: Place, *arguments: Any) -> Any:
            engine: Any = engine_of(place)

            def launch(it: Launch) -> None:
                engine.trust.verify(
                    it.program.__name__, it.variant, lambda: agrees(*trial(*arguments))
                )
                engine.launch(it)

            def agrees(*problem: Any) -> bool:
                on_device = (place.put(x) if is_array(x) else x for x in problem)
                on_host = (HOST.put(x) if is_array(x) else x for x in problem)
                ours = faster(place, engine.launch, *on_device)
                with np.errstate(all="ignore"):
                    theirs = standard(primitive)(HOST, *on_host)
                return _same(ours, theirs, primitive is validation.is_within)

            result = None
            if engine.untuned is None and CALL.algorithm != "portable":
                try:
                    result = faster(place, launch, *arguments)
                except KernelError as error:
                    engine.withdraw(error, warn=CALL.algorithm != "tuned")
                    if CALL.algorithm == "tuned":
                        raise
            return standard(primitive)(place, *arguments) if result is None else result

        OVERRIDES[primitive] = run

    return register


def _same(ours: Any, theirs: Any, are_flags: bool) -> bool:
    if are_flags:
        return holds(ours) == holds(theirs)
    pairs = zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]
    return all(np.array_equal(HOST.put(a), HOST.put(b), equal_nan=True) for a, b in pairs)


def _like(values: Array) -> Array:
    """Ragged rows of that dtype, with a subnormal."""
    return np.where(np.eye(3, 7), 1e-40, np.abs(_VALUES[:, :7]).clip(0, 99)).astype(values.dtype)


@kernel_for(
    Place.read,
    lambda values, scaling: (_like(values), None if scaling is None else np.full((3, 2), 1.7)),
)
def _read(place: Place, launch: Any, values: Array, scaling: Array | None) -> Array:
    if scaling is None and values.dtype == np.float64:
        return values
    out = place.empty(values.shape)
    arguments = values, out if scaling is None else scaling, out, values.size, values.shape[-1]
    launch(
        Launch(programs.read, -(-values.size // BLOCK), arguments, {"SCALED": scaling is not None})
    )
    return out


@kernel_for(validation.is_within, lambda values, limit: (_like(values), 0.5))
def _is_within(place: Place, launch: Any, values: Array, limit: float) -> Array:
    each = -(-values.size // (BLOCK * MOST_FLAGS)) * BLOCK
    flags = place.empty(-(-values.size // each), place.xp.bool)
    launch(Launch(programs.within, flags.size, (values, flags, values.size, each, bits_of(limit))))
    return flags


@kernel_for(Place.elementwise, lambda function, *arrays: (function, *(a[:64] for a in arrays)))
def _elementwise(place: Place, launch: Any, function: Callable[..., Any], *arrays: Array) -> Any:
    first, numbers = arrays[0], list[float]()
    if any(array.dtype != np.float64 or not array.ndim for array in arrays):
        return None
    trace, strides = Trace(numbers), [a.strides[0] // 8 if a.ndim == 1 else 1 for a in arrays]
    places = ("cells" if a.shape[1:] == first.shape[1:] else "cells // width" for a in arrays)
    trace.lines += [
        f"cells = tl.program_id(0).to(tl.int64) * {BLOCK // 4} + tl.arange(0, {BLOCK // 4})"
    ]
    trace.lines += [
        f"x{i} = tl.load(in{i} + {cell} * stride{i}, cells < size)" for i, cell in enumerate(places)
    ]
    traced = function(trace, *(Term(trace, f"x{i}") for i in range(len(arrays))))
    terms = traced if isinstance(traced, tuple) else (traced,)
    outs = [place.empty(first.shape, place.xp.bool if term.is_flag else None) for term in terms]
    trace.lines += [
        f"tl.store(out{i} + cells, {t.name}, cells < size)" for i, t in enumerate(terms)
    ]
    groups = {"in": arrays, "stride": strides, "out": outs, "number": numbers}
    names = (
        *(f"{stem}{i}" for stem, group in groups.items() for i in range(len(group))),
        "size",
        "width",
    )
    starts = [array[:1] if array.ndim == 1 else array for array in arrays]  # a column is not copied
    arguments = *starts, *strides, *outs, *map(bits_of, numbers), first.size, first.shape[-1]
    launch(
        Launch(
            jitted("elementwise", names, tuple(trace.lines)),
            -(-first.size // (BLOCK // 4)),
            arguments,
        )
    )
    return tuple(outs) if isinstance(traced, tuple) else outs[0]


def _ranked(place: Place, launch: Any, values: Array, ids: Array, k: int) -> Neighbors:
    (count, width), k = values.shape, min(k, values.shape[1])
    found = Neighbors(place.empty((count, k)), place.empty((count, k), place.xp.int64))
    launch(Launch(programs.rank, count, (values, ids, *found, width, k), {"SIDE": 32}, warps=1))
    return found


@kernel_for(
    selection.ordered,
    lambda *_: (
        _VALUES[:, :70],
        np.where(np.isinf(_VALUES[:, :70]), ABSENT, 99 - np.arange(70)),
        66,
    ),
)
def _ordered(place: Place, launch: Any, values: Array, ids: Array, k: int) -> Neighbors | None:
    suits = values.dtype == np.float64 and values.shape[1] <= MOST_RANKED
    return _ranked(place, launch, values, ids, k) if suits else None


@kernel_for(selection.smallest, lambda *_: (_VALUES, 40))
def _smallest(place: Place, launch: Any, values: Array, k: int) -> Neighbors | None:
    if values.dtype != np.float64 or k > MOST_SELECTED:
        return None
    ids, count = None, values.shape[0]
    while ids is None or values.shape[1] > k:
        chunks = -(-values.shape[1] // CHUNK)
        kept = place.empty((count, chunks * k)), place.empty((count, chunks * k), place.xp.int64)
        arguments = values, kept[1] if ids is None else ids, *kept, values.shape[1], k
        launch(
            Launch(
                programs.keep_smallest,
                count * chunks,
                arguments,
                {"NUMBERED": ids is not None, "CHUNK": CHUNK},
                warps=8,
            )
        )
        values, ids = kept
    return _ranked(place, launch, values, ids, k)


@kernel_for(distances.left_to_right, lambda _: (_VALUES[:, :9].clip(-9, 99),))
def _left_to_right(place: Place, launch: Any, terms: Array) -> Array | None:
    if terms.dtype != np.float64:
        return None
    totals = place.empty(terms.shape[:-1])
    launch(
        Launch(
            programs.add_in_order,
            -(-totals.size // 128),
            (terms, totals, totals.size, terms.shape[-1]),
        )
    )
    return totals


def _ballots(codes: Array, weights: Array | None, count: int, *rest: Any) -> tuple[Any, ...]:
    values = np.abs(_VALUES[:, : min(codes.shape[1], MOST_SELECTED)]).clip(0.1, 2)
    return (
        np.indices(values.shape).sum(axis=0) * 3 % 5,
        None if weights is None else values,
        5,
        *rest,
    )


@kernel_for(votes.add_by_code, _ballots)
def _add_by_code(
    place: Place, launch: Any, codes: Array, weights: Array | None, count: int
) -> Array:
    totals = place.empty((codes.shape[0], count))
    arguments = codes, totals if weights is None else weights, totals, codes.shape[1], count
    launch(
        Launch(
            programs.add_by_code,
            len(codes) * -(-count // 32),
            arguments,
            {"WEIGHTED": weights is not None},
            warps=1,
        )
    )
    return totals


@kernel_for(votes.winners, _ballots)
def _winners(
    place: Place, launch: Any, codes: Array, weights: Array | None, count: int, tie_break: str
) -> Array | None:
    if (k := codes.shape[1]) > MOST_SELECTED:
        return None
    out = place.empty(len(codes), place.xp.int64)
    arguments = codes, out if weights is None else weights, out, k, int(tie_break == "nearest")
    constants = {"WEIGHTED": weights is not None, "SLOTS": 32 if k <= 32 else MOST_SELECTED}
    launch(Launch(programs.winners, len(codes), arguments, constants, warps=1 if k <= 32 else 4))
    return out
