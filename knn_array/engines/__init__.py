"""What makes each kind of device fast: overrides of the primitives, and compiled kernels."""

from ..devices.places import HOST, Place
from .engine import Engine
from .host.engine import HostEngine
lazy from .cuda.engine import CudaEngine

ENGINES: dict[Place, Engine] = {HOST: HostEngine(HOST)}


def engine_of(place: Place) -> Engine:
    if place not in ENGINES:
        ENGINES.setdefault(place, CudaEngine(place) if place.is_cuda else Engine(place))
    return ENGINES[place]
