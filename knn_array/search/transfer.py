"""Feed batches to a device, copying the next one while the device works on this one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..core.devices import Array, Place, place_of


@functools.cache
def _copy_stream(place: Place) -> Any:
    """One for each device, since CuPy pools memory by stream."""
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


def upload(place: Place, block: Array) -> Array:
    """Like Place.put, but through pinned memory and on a stream of its own.

    The caller must wait for its work on the result before dropping it, as a download does.
    """
    if not (place.is_cuda and place_of(block).is_host):
        return place.put(block)
    import cupy
    import cupyx

    with place.active(), _copy_stream(place) as stream:
        pinned = cupyx.empty_pinned(block.shape, place.storable(block.dtype))
        pinned[...] = block
        uploaded = cupy.empty(block.shape, pinned.dtype)
        uploaded.set(pinned, stream=stream)
        stream.synchronize()
    return uploaded


def ahead(
    load: Callable[[slice], Array], batches: Sequence[slice]
) -> Iterator[tuple[slice, Array]]:
    """(batch, load(batch)) in order, with the next one loading on another thread."""
    with ThreadPoolExecutor(1) as loader:
        coming = loader.submit(load, batches[0])
        for position, batch in enumerate(batches):
            block = coming.result()
            if position + 1 < len(batches):
                coming = loader.submit(load, batches[position + 1])
            yield batch, block
