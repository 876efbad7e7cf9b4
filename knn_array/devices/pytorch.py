"""What PyTorch's own arithmetic needs in order to give the contract's bits."""

import functools
from collections.abc import Callable
from typing import Any

import array_api_compat.torch as xp
import numpy as np
import torch

# These functions and methods divide their first argument by their second.
_DIVISIONS = torch.Tensor.div, torch.Tensor.div_, torch.div, torch.divide


class ExactDivision(torch.overrides.TorchFunctionMode):
    """A context in which a division by a Python number, or of one, is correctly rounded.

    PyTorch would multiply by a reciprocal, and so round twice, unless both sides are tensors.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_reflected = function is torch.Tensor.__rtruediv__
        if (is_reflected or function in _DIVISIONS) and _is_float64_and_number(*args[:2]):
            tensor = args[0]
            number = torch.full((), args[1], dtype=tensor.dtype, device=tensor.device)
            if is_reflected:
                return torch.div(number, tensor)
            args = tensor, number
        return function(*args, **kwargs or {})


def _is_float64_and_number(first: Any, second: Any = None) -> bool:
    return getattr(first, "dtype", None) == torch.float64 and isinstance(second, int | float)


@functools.cache
def has_exact_float64(handle: Any) -> bool:
    """Return whether a device has float64, and rounds its division and square root correctly."""
    values = np.random.default_rng(0).uniform(1, 99, 1 << 12)
    try:
        tensor = torch.asarray(values, device=handle)
        found = xp.sqrt(tensor[1:] / tensor[:-1]).cpu().numpy()
    except torch.OutOfMemoryError:
        raise
    except TypeError, RuntimeError:  # Apple's devices raise the first, and Intel's the second.
        return False
    return np.array_equal(found, np.sqrt(values[1:] / values[:-1]))


def product(left: Any, right: Any) -> Any:
    """Return left @ right with operands no coarser than TF32, whatever the user's settings."""
    kind = left.device.type
    backend = torch.backends.cuda if kind == "cuda" else torch.backends.mkldnn
    with torch.autocast(kind, enabled=False):
        if backend.matmul.fp32_precision == "bf16":
            return (left.double() @ right.double()).to(left.dtype)
        return left @ right
