"""A progress bar that appears once a call has proved to be long."""

import sys
import threading
import time
from typing import Any

lazy from tqdm import tqdm

DELAY = 1.5  # seconds


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class Progress:
    def __init__(self, total: int, enabled: bool) -> None:
        self.total, self.enabled = total, enabled and _is_watched()
        self.done, self.started = 0, time.monotonic()
        self.lock = threading.Lock()
        self.bar: Any = None

    def advance(self, count: int) -> None:
        if not self.enabled:
            return
        with self.lock:
            self.done += count
            if self.bar is not None:
                self.bar.update(count)
            elif time.monotonic() - self.started >= DELAY and self.done < self.total:
                self.bar = tqdm(
                    total=self.total, initial=self.done, unit=" queries", unit_scale=True
                )

    def close(self) -> None:
        with self.lock:
            self.enabled = False
            if self.bar is not None:
                self.bar.close()
