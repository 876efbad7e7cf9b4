"""Choose the devices for a `device=` argument, for a user's array, or for a stored model."""

import contextlib
import sys
from typing import Any

lazy import torch

from .context import warn_once
from .device import (
    HOST,
    Device,
    cuda_device,
    device_count,
    is_from,
    standard_device,
    torch_device,
    why_no_cupy,
)
lazy from .pytorch import has_exact_float64

# NumPy works on the tensors of these kinds of device, without a copy.
VIEWED_BY_NUMPY = ("cpu",)
# These names are looked up again wherever a stored model is loaded.
NAMES_OF_ANY_GPU = ("auto", "cuda:all")


def device_for_tensors(handle: Any) -> Device:
    """Return the device that searches the tensors on a `torch.device`.

    That is NumPy's or CuPy's where either can view them, and else PyTorch's own if it has float64.
    """
    if handle.type in VIEWED_BY_NUMPY:
        return HOST
    if handle.type == "cuda" and torch.version.hip is None:
        if (reason := why_no_cupy()) is None:
            return cuda_device(handle.index)
        warn_once(f"Using the portable core on PyTorch, which is much slower: {reason}")
    handle = torch.empty(0, device=handle).device  # This gives a handle its index, or refuses it.
    return torch_device(handle) if has_exact_float64(handle) else HOST


def with_float64(device: Device) -> Device:
    """Return a standard Array API device if it has float64, and otherwise the host."""
    if type(device) is not Device:
        return device
    dtypes = device.xp.__array_namespace_info__().dtypes(device=device.handle)
    return device if "float64" in dtypes else HOST


def _is_served_by_torch(kind: str) -> bool:
    """Return whether the user has imported a PyTorch whose GPUs have that kind of name."""
    if "torch" not in sys.modules:
        return False
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type == kind


def named_device(name: Any) -> Device:
    """Return the one device with that name, or that a library's own device object stands for."""
    if is_from(name, "array_api_strict", "Device"):
        return with_float64(standard_device(sys.modules["array_api_strict"], name))
    if is_from(name, "cupy.cuda", "Device"):
        return cuda_device(name.id)
    if is_from(name, "torch", "device") and name.type == "cpu":
        return device_for_tensors(name)
    kind, colon, number = str(name).partition(":")
    if kind == "cpu" and not colon:
        return HOST
    if not colon or number.isdecimal():
        if (kind != "cuda" or why_no_cupy()) and _is_served_by_torch(kind):
            return device_for_tensors(torch.device(str(name)))
        if kind == "cuda":
            return cuda_device(int(number) if colon else None)
    raise ValueError(
        f'device={name!r} is unknown; use "cpu", "cuda", "cuda:1", "cuda:all" or "auto".'
    )


def working_devices(name: Any, references: Device) -> tuple[Device, ...]:
    """Return the devices that a user's `device=` asks for, given where the references are."""
    if name is None:
        return (references,)
    if isinstance(name, list | tuple):
        devices = tuple(dict.fromkeys(map(named_device, name)))
        if len({device.xp for device in devices}) != 1:
            raise ValueError(f'device={name!r} must list only GPUs, as in ["cuda:0", "cuda:1"].')
        return devices
    if str(name) == "auto":
        return (_any_gpu() if references.is_host else references,)
    if str(name) == "cuda:all":
        is_torch = why_no_cupy() and _is_served_by_torch("cuda")
        count = torch.cuda.device_count() if is_torch else device_count()
        return working_devices([f"cuda:{number}" for number in range(count)], references)
    return (named_device(name),)


def _any_gpu() -> Device:
    """Return the current GPU if CuPy or the user's PyTorch can use one, and otherwise the host."""
    for kind in ("cuda", "xpu"):
        with contextlib.suppress(RuntimeError, ValueError):
            return named_device(kind)
    return HOST


def stored_name(name: Any, devices: tuple[Device, ...]) -> str:
    """Return what a stored model records of `device=name`, which gave those devices."""
    return name if str(name) in NAMES_OF_ANY_GPU else ",".join(device.name for device in devices)


def nearest_devices(stored: str) -> tuple[Device, ...]:
    """Return those of a stored model's devices that are here, or else any GPU, or else the host."""
    found = list[Device]()
    for name in stored.split(","):
        with contextlib.suppress(RuntimeError, ValueError):
            found += working_devices(name, HOST)
    return tuple(found) or (_any_gpu(),)
