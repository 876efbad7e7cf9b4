"""A kernel earns trust by reproducing the standard answer on a small hard problem."""

import warnings
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ..core.distances import PortableArithmetic
from ..core.folds import Fold
from ..core.measure import Backend
from ..core.rows import Rows
from ..core.selection import ABSENT
from ..devices.places import HOST, Array, Place

# A kernel measures all rows for many queries or for one, or chosen pairs.
LAYOUTS = "many queries", "one query", "pairs"


class KernelError(RuntimeError):
    """A kernel failed to compile, to launch, or to reproduce the standard answer.

    `kernel` is the one to withdraw, where None stands for all of the device's kernels.
    """

    def __init__(self, reason: str, kernel: Hashable = None) -> None:
        super().__init__(reason)
        self.kernel = kernel


class Trust:
    def __init__(self, place: Place) -> None:
        self.place = place
        self.verified: set[Hashable] = set()
        self.withdrawn: dict[Hashable, KernelError] = {}

    def verify(self, name: str, variant: Hashable, trial: Callable[[], bool]) -> None:
        if (name, variant) in self.verified:
            return
        try:
            matched = trial()
        except KernelError, MemoryError:
            raise
        except Exception as error:  # a fault on a GPU surfaces at the next synchronisation
            raise KernelError(f"{name} failed on a trial problem: {error}") from error
        if not matched:
            raise KernelError(f"{name} did not reproduce the portable answer")
        self.verified.add((name, variant))

    def withdraw(self, error: KernelError, warn: bool) -> None:
        """There is one warning for each reason."""
        known = any(str(error) == str(earlier) for earlier in list(self.withdrawn.values()))
        if self.withdrawn.setdefault(error.kernel, error) is error and warn and not known:
            if error.kernel is None:
                effect = f"Using the portable core on {self.place.name}"
            else:
                effect = "A CPU kernel is withdrawn, so searches that need it may be much slower"
            warnings.warn(f"{effect}: {error}", stacklevel=2)


def measures_right(
    backend: Backend,
    place: Place,
    fold: Fold,
    dtype: np.dtype[np.generic] | str,
    scaled: bool,
    width: int = 7,
    layouts: Sequence[str] = LAYOUTS,
) -> bool:
    """Test ragged edges, a subnormal, and sums whose last bits depend on order and on fusion."""
    rng = np.random.default_rng(0)
    values = rng.uniform(0, 120, (259, width))
    points = rng.uniform(0, 120, (33, width))
    values[0] = 1e-40
    points[0] = 0
    ids = rng.integers(-2, len(values), (len(points), 17))
    ids[ids < 0] = ABSENT
    scaling = rng.uniform(1, 3, (len(values), 2))
    weights = rng.random(width) if fold.weighted else None

    def measured(backend: Backend, place: Place, layout: str) -> Array:
        arithmetic = backend(place, fold, weights)
        stored = place.put(values.astype(dtype))
        references = Rows(place, stored, place.put(scaling) if scaled else None)
        queries = Rows(place, place.put(points[1:2] if layout == "one query" else points))
        if layout == "pairs":
            return HOST.put(arithmetic.pairs(queries, references, place.put(ids)))
        return HOST.put(arithmetic.dense(queries, references))

    # The host's answer compiles nothing, but its `pow` may round otherwise than the device's.
    standard_place = HOST if fold.compilable else place
    return all(
        np.array_equal(
            measured(backend, place, layout), measured(PortableArithmetic, standard_place, layout)
        )
        for layout in layouts
    )
