"""The CPU kernels by the names that the planner knows them by."""

from __future__ import annotations

from .compiling import Kernel
from .exact import exact_kernel
from .integer_screen import best_tile, integer_kernels
from .tree_screen import tree_kernels


def kernels_for(need: str) -> list[Kernel] | None:
    """The kernels for "exact:<fold>" or "<screen>:<variant>", if this CPU has them."""
    kind, variant = need.split(":")
    if kind == "exact":
        return [exact_kernel(variant)]
    if kind == "tree":
        return tree_kernels(variant)
    tile = best_tile(kind, float(variant))
    return None if tile is None else integer_kernels(tile)
