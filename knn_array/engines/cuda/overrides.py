"""CuPy's faster forms of the primitives: one launch each, and no wait.

An override returns None for what it leaves to the definition.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...core import distances, selection, validation, votes
from ...core.selection import ABSENT, MOST_SELECTED, Neighbors
from ...devices.context import all_true
from ...devices.device import HOST, Array, Device, Overrides, is_array, standard
from ..engine import Engine, KernelError
from . import programs
from .launches import Launch, bits_of
from .tracing import Term, Trace, jitted

# Each override here takes the device's engine before the primitive's own arguments.
_OVERRIDES = Overrides()
BLOCK: int = programs.BLOCK.value
# Ranking takes quadratic time, so it is used only up to this width.
MOST_RANKED = 4096
# Selection takes this many values at a time, in registers.
CHUNK = 2048
# A check of values writes at most this many flags.
MOST_FLAGS = 1024
_RNG = np.random.default_rng(0)
_VALUES = np.where(
    _RNG.random((3, 2 * CHUNK + 9)) < 0.1, np.inf, _RNG.integers(-2, 99, (3, 2 * CHUNK + 9)) / 7
)


def kernel_for(primitive: Callable[..., Any], self_test: Callable[..., tuple[Any, ...]]) -> Any:
    """Register the decorated function as the override of `primitive`.

    `self_test(*arguments)` gives a small hard problem for the variant that those arguments would
    take. A variant is known by its launch, and is tested before its first.
    """

    name = f"the one for `{primitive.__name__}`"

    def register(faster: Callable[..., Any]) -> None:
        def run(engine: Any, device: Device, *arguments: Any) -> Any:
            def launch(it: Launch) -> None:
                engine.verify(name, it.variant, lambda: agrees(*self_test(*arguments)))
                engine.launch(name, it)

            def agrees(*problem: Any) -> bool:
                on_device = (device.put(x) if is_array(x) else x for x in problem)
                on_host = (HOST.put(x) if is_array(x) else x for x in problem)
                ours = faster(device, functools.partial(engine.launch, name), *on_device)
                with np.errstate(all="ignore"):
                    theirs = standard(primitive)(HOST, *on_host)
                return _same(ours, theirs, primitive is validation.is_within)

            result = None
            if name not in engine.withdrawn:
                try:
                    result = faster(device, launch, *arguments)
                except KernelError as error:
                    engine.withdraw(error)
            return standard(primitive)(device, *arguments) if result is None else result

        _OVERRIDES[primitive] = run

    return register


def overrides_for(engine: Engine) -> Overrides:
    """Return the table of overrides whose kernels that engine launches."""
    return Overrides({it: functools.partial(run, engine) for it, run in _OVERRIDES.items()})


def _same(ours: Any, theirs: Any, are_flags: bool) -> bool:
    if are_flags:
        return all_true(ours) == all_true(theirs)
    pairs = zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]
    return all(np.array_equal(HOST.put(a), HOST.put(b), equal_nan=True) for a, b in pairs)


def _like(values: Array) -> Array:
    """Return test rows in the dtype of `values`, with ragged edges and a subnormal."""
    return np.where(np.eye(3, 7), 1e-40, np.abs(_VALUES[:, :7]).clip(0, 99)).astype(values.dtype)


@kernel_for(
    Device.read,
    lambda values, scaling: (_like(values), None if scaling is None else np.full((3, 2), 1.7)),
)
def _read(device: Device, launch: Any, values: Array, scaling: Array | None) -> Array:
    if scaling is None and values.dtype == np.float64:
        return values
    out = device.empty(values.shape)
    arguments = values, out if scaling is None else scaling, out, values.size, values.shape[-1]
    launch(
        Launch(programs.read, -(-values.size // BLOCK), arguments, {"SCALED": scaling is not None})
    )
    return out


@kernel_for(validation.is_within, lambda values, limit: (_like(values), 0.5))
def _is_within(device: Device, launch: Any, values: Array, limit: float) -> Array:
    each = -(-values.size // (BLOCK * MOST_FLAGS)) * BLOCK
    flags = device.empty(-(-values.size // each), device.xp.bool)
    launch(Launch(programs.within, flags.size, (values, flags, values.size, each, bits_of(limit))))
    return flags


@kernel_for(Device.elementwise, lambda function, *arrays: (function, *(a[:64] for a in arrays)))
def _elementwise(device: Device, launch: Any, function: Callable[..., Any], *arrays: Array) -> Any:
    first = arrays[0]
    numbers = list[float]()
    if any(array.dtype != np.float64 or not array.ndim for array in arrays):
        return None
    trace = Trace(numbers)
    strides = [a.strides[0] // 8 if a.ndim == 1 else 1 for a in arrays]
    offsets = ("cells" if a.shape[1:] == first.shape[1:] else "cells // width" for a in arrays)
    trace.lines += [
        f"cells = tl.program_id(0).to(tl.int64) * {BLOCK // 4} + tl.arange(0, {BLOCK // 4})"
    ]
    trace.lines += [
        f"x{i} = tl.load(in{i} + {cell} * stride{i}, cells < size)"
        for i, cell in enumerate(offsets)
    ]
    traced = function(trace, *(Term(trace, f"x{i}") for i in range(len(arrays))))
    terms = traced if isinstance(traced, tuple) else (traced,)
    outs = [device.empty(first.shape, device.xp.bool if term.is_flag else None) for term in terms]
    trace.lines += [
        f"tl.store(out{i} + cells, {t.name}, cells < size)" for i, t in enumerate(terms)
    ]
    groups = {"in": arrays, "stride": strides, "out": outs, "number": numbers}
    names = (
        *(f"{stem}{i}" for stem, group in groups.items() for i in range(len(group))),
        "size",
        "width",
    )
    # Only a column's first element is passed, so that it is not copied.
    starts = [array[:1] if array.ndim == 1 else array for array in arrays]
    arguments = *starts, *strides, *outs, *map(bits_of, numbers), first.size, first.shape[-1]
    launch(
        Launch(
            jitted("elementwise", names, tuple(trace.lines)),
            -(-first.size // (BLOCK // 4)),
            arguments,
        )
    )
    return tuple(outs) if isinstance(traced, tuple) else outs[0]


def _ranked(device: Device, launch: Any, values: Array, ids: Array, k: int) -> Neighbors:
    (count, width) = values.shape
    k = min(k, values.shape[1])
    found = Neighbors(device.empty((count, k)), device.empty((count, k), device.xp.int64))
    launch(Launch(programs.rank, count, (values, ids, *found, width, k), {"SIDE": 32}, warps=1))
    return found


@kernel_for(
    selection.sort_neighbors,
    lambda *_: (
        _VALUES[:, :70],
        np.where(np.isinf(_VALUES[:, :70]), ABSENT, 99 - np.arange(70)),
        66,
    ),
)
def _ordered(device: Device, launch: Any, values: Array, ids: Array, k: int) -> Neighbors | None:
    suits = values.dtype == np.float64 and values.shape[1] <= MOST_RANKED
    return _ranked(device, launch, values, ids, k) if suits else None


@kernel_for(selection.smallest, lambda *_: (_VALUES, 40))
def _smallest(device: Device, launch: Any, values: Array, k: int) -> Neighbors | None:
    if values.dtype != np.float64 or k > MOST_SELECTED:
        return None
    ids = None
    count = values.shape[0]
    while ids is None or values.shape[1] > k:
        chunks = -(-values.shape[1] // CHUNK)
        kept = device.empty((count, chunks * k)), device.empty((count, chunks * k), device.xp.int64)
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
    return _ranked(device, launch, values, ids, k)


@kernel_for(distances.left_to_right, lambda _: (_VALUES[:, :9].clip(-9, 99),))
def _left_to_right(device: Device, launch: Any, terms: Array) -> Array | None:
    if terms.dtype != np.float64:
        return None
    totals = device.empty(terms.shape[:-1])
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
    device: Device, launch: Any, codes: Array, weights: Array | None, count: int
) -> Array:
    totals = device.empty((codes.shape[0], count))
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
    device: Device, launch: Any, codes: Array, weights: Array | None, count: int, tie_break: str
) -> Array | None:
    if (k := codes.shape[1]) > MOST_SELECTED:
        return None
    out = device.empty(len(codes), device.xp.int64)
    arguments = codes, out if weights is None else weights, out, k, int(tie_break == "nearest")
    constants = {"WEIGHTED": weights is not None, "SLOTS": 32 if k <= 32 else MOST_SELECTED}
    launch(Launch(programs.winners, len(codes), arguments, constants, warps=1 if k <= 32 else 4))
    return out
