"""The portable screen's scores, by a kernel that converts each row as it reads it."""

from collections.abc import Callable

import numpy as np

from ...core.rows import Rows
from ...devices.places import BLOCK_ELEMENTS, Array
from ...devices.threads import checkpoint, spans
from ...engines.host.arithmetic import CALL_ELEMENTS
from ...engines.host.buffers import is_native
from ...engines.host.kernels.layout import ROWS
from ...engines.host.products import Products
from ..bounds import LONGEST_SUM
from ..portable.screen import PortableScreen
from ..spaces import Space


class StreamScreen(PortableScreen):
    """It checks `unchecked` references on the way. Its space lifts nothing."""

    def __init__(self, space: Space, references: Rows, members: Array | None) -> None:
        super().__init__(space, references, members, stored=False)
        self.limit, self.converted = space.metric.limit(space.width), 0

    def _scorer(self, points: Array) -> Callable[[slice], Array]:
        products = Products(self.space.frame, -2.0 * points, LONGEST_SUM)
        in_place = self.members is None and is_native(self.references)
        values = CALL_ELEMENTS // max(len(points), 8) if in_place else BLOCK_ELEMENTS
        step = max(1, values // self.space.width // ROWS) * ROWS

        def scores(rows: slice) -> Array:
            length = rows.stop - rows.start
            out = products.zeros(length)
            for part in spans(min(length, self.count - rows.start), step):
                checkpoint()
                block = self.references.among(
                    self.members, slice(rows.start + part.start, rows.start + part.stop)
                )
                squares = np.zeros(len(block) + ROWS, np.float32)
                if products.add(block, out[:, part.start :], squares, 1.0, self.limit):
                    self.references.check(block)
            return out[:, :length]

        return scores
