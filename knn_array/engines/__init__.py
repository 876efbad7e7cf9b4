"""What makes each kind of device fast: overrides of the primitives, and compiled kernels."""

from ..devices.device import HOST, Device
from ..devices.threads import Lock
from .engine import Engine
from .host.engine import HostEngine
lazy from .cuda.engine import CudaEngine

ENGINES: dict[Device, Engine] = {HOST: HostEngine(HOST)}
_LOCK = Lock()


def engine_of(device: Device) -> Engine:
    """Return the device's engine, which is made on first use."""
    if device not in ENGINES:
        with _LOCK:  # A new engine gives the device its overrides, so only one may be made.
            if device not in ENGINES:
                ENGINES[device] = CudaEngine(device) if device.is_cuda else Engine(device)
    return ENGINES[device]
