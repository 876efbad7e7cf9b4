"""Take in a user's whole matrix: check it, and copy it or borrow it."""

import os
import time
from collections.abc import Callable

import numpy as np

from ..devices.device import HOST, Array, Device, device_of, is_sparse

# On the usual file systems, a file's time moves in steps of up to this many seconds.
CLOCK_STEP = 0.02

# This function raises if a block of rows holds values that cannot be searched.
type RowCheck = Callable[[Array], None]


def ingest(device: Device, values: Array, check: RowCheck, *, copy: bool) -> Array:
    """Check a matrix block by block, and return it, or with `copy` a private copy of it.

    NumPy and sparse arrays stay on the host, and others move to `device`. A read-only memory map
    is never copied.
    """
    if is_sparse(values):
        check(values)
        return values.copy() if copy else values
    if not isinstance(values, np.ndarray):
        if copy:
            device.reclaim(getattr(values, "nbytes", 0))
        moved = device.put(values)
        shares_memory = moved is values or not (device.is_cuda or device_of(values).is_cuda)
        device.map_blocks(lambda block: check(moved[block, :]), *values.shape)
        return device.xp.asarray(moved, copy=True) if copy and shares_memory else moved
    copy = copy and not is_read_only_map(values)
    kept = np.empty(values.shape, values.dtype.newbyteorder("=")) if copy else values

    def take(block: slice) -> None:
        if copy:
            kept[block] = values[block]
        check(kept[block])

    HOST.map_blocks(take, len(values), values.shape[1] if copy else 1 + values.shape[1] // 4)
    return kept


def _map_under(array: Array) -> Array | None:
    """Return the read-only memory map that the array is, or is a view of, if there is one."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.mode == "r":
            return array
        array = array.base
    return None


def is_read_only_map(array: Array) -> bool:
    """Return whether the array is a read-only memory map, or a view of one."""
    return _map_under(array) is not None


class MappedFile:
    """Notices when the file under a borrowed map is written to. Any other array always passes."""

    def __init__(self, array: Array) -> None:
        self.path = getattr(_map_under(array), "filename", None)
        self.first = self._status()
        if self.first is not None and 0 <= (age := time.time() - self.first.st_mtime) < CLOCK_STEP:
            time.sleep(CLOCK_STEP - age)  # The next write then gets another time.

    def _status(self) -> os.stat_result | None:
        try:
            return None if self.path is None else os.stat(self.path)
        except OSError:
            return None

    def check(self) -> None:
        """Raise if the file was rewritten. A deleted or replaced one stays mapped, and passes."""
        first = self.first
        now = self._status()
        if first is None or now is None or not os.path.samestat(first, now):
            return
        if (first.st_size, first.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
            raise ValueError(
                f"{self.path} has changed since this model was fitted on a memory map of it; "
                "load it and fit again. To update it safely, write a new file and rename that."
            )
