"""Read-only memory maps, which are borrowed, not copied."""

import os
import time

import numpy as np

from ..devices.places import Array

# A file's time moves in steps of up to this many seconds, on the usual file systems.
CLOCK_STEP = 0.02


def _map_of(array: Array) -> Array | None:
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.mode == "r":
            return array
        array = array.base
    return None


def is_read_only_map(array: Array) -> bool:
    return _map_of(array) is not None


class MappedFile:
    """Notices when the file under a map is written to. Any other array passes every check."""

    def __init__(self, array: Array) -> None:
        self.path = getattr(_map_of(array), "filename", None)
        self.first = self._status()
        if self.first is not None and 0 <= (age := time.time() - self.first.st_mtime) < CLOCK_STEP:
            time.sleep(CLOCK_STEP - age)  # so that the next write gets another time

    def _status(self) -> os.stat_result | None:
        try:
            return None if self.path is None else os.stat(self.path)
        except OSError:
            return None

    def check(self) -> None:
        """A deleted or replaced file is harmless: the map keeps the old one."""
        first, now = self.first, self._status()
        if first is None or now is None or not os.path.samestat(first, now):
            return
        if (first.st_size, first.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
            raise ValueError(
                f"{self.path} has changed since this model was fitted on a memory map of it; "
                "load it and fit again. To update it safely, write a new file and rename that."
            )
