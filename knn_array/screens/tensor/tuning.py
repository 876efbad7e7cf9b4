"""Time a short list of shapes on the user's own GPU, and keep the winner on disk."""

import contextlib
import json
import math
import re
import time
from pathlib import Path

import cupy
import platformdirs

from ...core.rows import scattered
from ...core.selection import ABSENT
from ...devices.threads import CALL
from ...engines.trust import KernelError
from ..offers import Material
from ..protocol import Request
from .screen import DeviceScreen, Shape
from .tables import HALVES, Encoder

# Each fits the 99 KB of shared memory that a block may have on the smallest of these GPUs.
SHAPES = (
    Shape(),
    Shape(stages=3),
    Shape(128, 128, 8, 2),
    Shape(64, 128, 4, 2),
    Shape(128, 64, 4, 3, in_bytes=True),
    Shape(128, 128, 8, 3, in_bytes=True),
)
# With fewer features, products are not what takes the time, and bytes round too coarsely.
NARROWEST_IN_BYTES = 64
TRIAL_ROWS, TRIAL_QUERIES, PILOT_QUERIES, REPEATS = 1 << 20, 1 << 13, 64, 3
ROOM = 256


def _path(material: Material) -> Path:
    place = material.space.place
    name = cupy.cuda.runtime.getDeviceProperties(place.device.id)["name"].decode()
    stem = re.sub(r"\W+", "_", f"{name} {Encoder(material.space, HALVES).width}")
    return platformdirs.user_cache_path("knn_array") / "shapes" / f"{stem}.json"


def _stored(path: Path) -> list[Shape]:
    try:
        return [
            shape
            for shape in (Shape(*it) for it in json.loads(path.read_text()))
            if shape in SHAPES
        ]
    except OSError, ValueError, TypeError:
        return []


def _seconds(material: Material, shape: Shape, request: Request) -> float:
    space, rows, members = material[:3]
    count = len(rows) if members is None else len(members)
    chosen = scattered(rows.place, min(count, TRIAL_ROWS), count)
    queries, times = rows.sample(TRIAL_QUERIES, members), []
    try:
        screen = DeviceScreen(space, rows, chosen if members is None else members[chosen], shape)
        for _ in range(REPEATS):
            rows.place.wait()
            started = time.perf_counter()
            screen.candidates(queries, request)
            rows.place.wait()
            times.append(time.perf_counter() - started)
    except KernelError:  # this GPU cannot run that shape; if it cannot run any, that shows next
        return math.inf
    return min(times)


def _suits(screen: DeviceScreen, material: Material, request: Request) -> bool:
    """Whether bytes are fine enough for these rows, which the timing of others cannot tell."""
    ids = screen.candidates(material.rows.sample(PILOT_QUERIES, material.members), request).ids
    return bool((ids != ABSENT).mean() < 0.5)


def best_screen(material: Material, k: int, worth_timing: bool) -> DeviceScreen:
    space, ranked = material.space, list[Shape]()
    request = Request(k, None, ROOM + 4 * k, CALL.memory // 2)
    if space.norm == 2:
        ranked = _stored(path := _path(material))
        if worth_timing and not ranked:
            shapes = (it for it in SHAPES if space.width >= NARROWEST_IN_BYTES or not it.in_bytes)
            times = {shape: _seconds(material, shape, request) for shape in shapes}
            ranked = sorted((it for it in times if times[it] < math.inf), key=times.__getitem__)
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(ranked))
    if ranked and ranked[0].in_bytes:
        if _suits(screen := DeviceScreen(*material[:3], ranked[0]), material, request):
            return screen
        del screen
    return DeviceScreen(*material[:3], next((it for it in ranked if not it.in_bytes), None))
