"""Feed batches to a device, copying the next one while the device works on this one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from ..core.devices import Array, Place, place_of


def upload(place: Place, block: Array) -> Array:
    """Like Place.put, but through pinned memory and on a stream of its own."""
    if not (place.is_cuda and place_of(block).is_host):
        return place.put(block)
    import cupy
    import cupyx

    with place.active(), cupy.cuda.Stream(non_blocking=True) as stream:
        pinned = cupyx.empty_pinned(block.shape, place.storable(block.dtype))
        pinned[...] = block
        with cupy.cuda.Stream.null:  # CuPy pools memory by stream, and this stream is short-lived
            uploaded = cupy.empty(block.shape, pinned.dtype)
            allocated = cupy.cuda.Stream.null.record()
        stream.wait_event(allocated)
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
