"""What makes each kind of device fast: overrides of the primitives, and compiled kernels."""

from __future__ import annotations

from ..devices.places import HOST, Place
from .engine import Engine
from .host import arrays, selection, votes  # noqa: F401
from .host.engine import HostEngine

ENGINES: dict[Place, Engine] = {HOST: HostEngine(HOST)}


def engine_of(place: Place) -> Engine:
    if place not in ENGINES:
        from .cuda.engine import CudaEngine

        ENGINES.setdefault(place, CudaEngine(place) if place.is_cuda else Engine(place))
    return ENGINES[place]
