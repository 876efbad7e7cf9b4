"""How a kernel and its arguments are declared."""

from collections.abc import Callable
from typing import Any

import numba
from numba import types

# Kernels allocate nothing, so they need no reference counting.
helper = numba.njit(
    _nrt=False,
    error_model="numpy",
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
    forceinline=True,
)


def reads(dtype: Any, ndim: int, layout: str = "C") -> Any:
    return types.Array(dtype, ndim, layout, readonly=True, aligned=False)


def writes(dtype: Any, ndim: int, layout: str = "C") -> Any:
    return types.Array(dtype, ndim, layout)


def record(fields: Any) -> Any:
    """The type of a named tuple, from one that holds the types of its fields."""
    return types.BaseTuple.from_types(tuple(fields), type(fields))


def kernel(*signature: Any) -> Callable[[Callable[[str], Any]], Callable[[str], Any]]:
    """Decorate a function that takes the name of a variant and returns the loop for it."""
    return lambda make: lambda variant: (make(variant), signature)
