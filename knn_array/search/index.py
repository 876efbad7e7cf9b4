"""One block of references on one device, and whatever has been built from it so far."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from ..core.distances import PortableArithmetic
from ..core.measure import Backend, Measure
from ..core.metrics import Metric
from ..core.rows import Rows
from ..devices.places import Array, place_of
from ..devices.threads import Lock
from ..kernels.portable import PortableScreen
from ..kernels.projection import ProjectedSpace, sketch_of
from ..kernels.protocol import Screen
from ..kernels.spaces import Space, space_for
from .components import GUIDE_COMPONENTS, MOST_COMPONENTS, Components
from .duplicates import copy_numbers

T = TypeVar("T")
NAMES = {
    "portable": "portable",
    "bytes": "byte",
    "words": "word",
    "tree": "k-d tree",
    "tensor": "GPU",
}
# With this many features or more, a guide works on a sketch of them.
SKETCHED_WIDTH = 24


class Design(NamedTuple):
    """Which screen, in which space."""

    kind: str
    components: int | None = None  # rotated principal components, in place of the features
    guided: bool = False  # whether it skips far blocks

    def __str__(self) -> str:
        basis = f" on {self.components} rotated components" if self.components else ""
        return f"{NAMES[self.kind]} screen{basis}{', skipping far blocks' * self.guided}"


class Index:
    """Everything is built on first use, and kept. `allowance` caps a screen's bytes."""

    def __init__(self, values: Array, metric: Metric, allowance: float = math.inf) -> None:
        self.values, self.metric, self.allowance = values, metric, allowance
        self.place = place_of(values)
        self.count, self.width = values.shape
        self.built: dict[Hashable, Any] = {}
        self.lock = Lock()
        self.plans: dict[Hashable, Any] = {}
        self.served = 0  # queries so far, over which a screen's cost can be spread
        self.stubborn = 0  # queries that a screen could not settle
        self.retried = 0  # the room given to queries that needed a second attempt

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self.built:
            with self.lock:
                if key not in self.built:
                    made = build()
                    self.place.wait()  # another thread may use it at once, on another stream
                    self.built[key] = made
        result: T = self.built[key]
        return result

    def measure(self, tuned: bool) -> Measure:
        return self.once(
            ("measure", tuned), lambda: Measure(self.metric, self.place, self._backend(tuned))
        )

    def _backend(self, tuned: bool) -> Backend:
        if not tuned:
            return PortableArithmetic
        if not self.place.is_host:
            from ..kernels.cuda.arithmetic import device_arithmetic

            return device_arithmetic
        from ..kernels.cpu.exact import compiled_arithmetic

        return compiled_arithmetic

    def prepare(self, tuned: bool) -> Rows:
        """Either arithmetic gives the same rows, so the first to be asked for prepares them."""
        return self.once("rows", lambda: self.measure(tuned).prepare(self.values))

    @property
    def rows(self) -> Rows:
        return self.prepare(tuned=False)

    @property
    def blank_ids(self) -> Array | None:
        blank = self.rows.blank
        return (
            None if blank is None else self.once("blank", lambda: self.place.xp.nonzero(blank)[0])
        )

    def members(self, copies: int | None = None) -> Array | None:
        """The rows that screens hold: none that is blank, and at most `copies` of any one."""

        def choose() -> Array | None:
            keep = None if copies is None else self.built["copy numbers"] < copies
            if self.rows.blank is not None:
                keep = ~self.rows.blank if keep is None else keep & ~self.rows.blank
            return None if keep is None else self.place.xp.nonzero(keep)[0]

        return self.once(("members", copies), choose)

    def find_copies(self, tuned: bool) -> None:
        self.once("copy numbers", lambda: copy_numbers(self.rows, self._backend(tuned)))

    def copies_for(self, k: int | None) -> int | None:
        """How many copies of a row a search must keep, or None if that is no known gain."""
        if k is None or "copy numbers" not in self.built:
            return None
        step = 1 << max(0, k.bit_length() - 3)  # similar values of k share a screen
        copies = -(-k // step) * step
        xp, numbers = self.place.xp, self.built["copy numbers"]
        many = self.once(("many", copies), lambda: bool(xp.max(numbers) >= 2 * copies + 16))
        return copies if many else None

    @property
    def space(self) -> Space | None:
        def build() -> Space | None:
            members = self.members()
            if members is not None and not members.shape[0]:
                return None
            return space_for(self.metric, self.rows, members)

        return self.once("space", build)

    def components(self, most: int, queries: Callable[[], Rows]) -> Components:
        def build() -> Components:
            assert self.space is not None
            return Components(self.space, self.rows, self.members(), queries(), most)

        return self.once(("components", most), build)

    def sketch(self, queries: Callable[[], Rows]) -> Space | None:
        """A few coordinates for a guide, if a few say much about these rows."""

        def build() -> Space | None:
            space, few = self.space, self.components(GUIDE_COMPONENTS, queries)
            if space is None or not few.most:
                return None
            basis = few.pooled() if space.norm == 1 else few.basis
            return sketch_of(space, basis, self.rows, self.members())

        return self.once("sketch", build)

    def screen(self, design: Design, copies: int | None = None) -> Screen:
        return self.once((design, copies), lambda: self._build(design, self.members(copies)))

    def _build(self, design: Design, members: Array | None) -> Screen:
        base, rows = self.space, self.rows
        assert base is not None
        space = base
        if design.components is not None:
            basis = self.built["components", MOST_COMPONENTS].rotated(design.components)
            space = ProjectedSpace(base, basis, rows, members)
        if design.kind == "portable":
            stored = 4 * self.count * (space.width + 1) <= self.allowance
            return PortableScreen(space, rows, members, stored=stored)
        if design.kind == "tensor":
            from ..kernels.cuda.screens import DeviceScreen

            return DeviceScreen(space, rows, members)
        from ..kernels.cpu.guide import Guide
        from ..kernels.cpu.integer_screen import IntegerScreen, best_tile
        from ..kernels.cpu.tiles import TILES
        from ..kernels.cpu.tree_screen import TreeScreen

        if design.kind == "tree":
            return TreeScreen(space, rows, members)
        tile, guide = best_tile(design.kind, space.norm), None
        assert tile is not None
        if design.guided:
            sketch = self.built["sketch"] if self.width >= SKETCHED_WIDTH else base
            guide = Guide(sketch, rows, members, space.width * TILES[tile].bits // 8)
        return IntegerScreen(space, rows, members, tile, guide)
