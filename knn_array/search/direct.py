"""Search by measuring every pair, a tile at a time. It needs no screen, and is always right."""

import functools
import sys
from collections.abc import Callable

from ..core.measure import Measure
from ..core.rows import Rows
from ..core.selection import (
    ABSENT,
    MOST_SELECTED,
    Neighbors,
    merge_neighbors,
    renumber,
    select_marked,
    smallest,
    sort_neighbors,
    sort_within,
    stack_queries,
)
from ..devices.device import Array, Device, size_of
from ..devices.threads import parallel_map, split, stop_if_cancelled
from .params import ENTRY_BYTES, RADIUS_ENTRY_BYTES, SearchParams

# A tile on the host has this many distances. Selection reads them again, from the CPU's cache.
CACHED_TILE = 1 << 18
# A tile has this many queries, where there are that many, which share each read of the references.
TILE_QUERIES = 64
# Where a GPU's kernel selects the nearest, each distance takes this many bytes of working memory.
SELECTED_BYTES = 20
LARGEST_FINITE = sys.float_info.max


def select_neighbors(device: Device, distances: Array, params: SearchParams) -> Neighbors:
    """Select from (queries, rows) distances the k nearest, or those within the radius, in order."""
    if params.k is not None:
        return smallest(device, distances, min(params.k, distances.shape[1]))
    return sort_neighbors(device, *_within_radius(device, distances, params), distances.shape[1])


def _within_radius(device: Device, distances: Array, params: SearchParams) -> Neighbors:
    """Select from (queries, rows) distances those within the radius, in no order."""
    xp = device.xp
    near = distances <= params.edge
    if 2 * int(xp.count_nonzero(near)) <= size_of(near):
        return select_marked(device, distances, near)
    # Most are near, so padding the others where they stand is cheaper than moving those.
    columns = device.arange(0, distances.shape[1])
    return Neighbors(xp.where(near, distances, xp.inf), xp.where(near, columns, ABSENT))


def hide_refused(device: Device, distances: Array, passes: Array) -> Array:
    """Make the rows that do not pass infinitely far, and every other distance finite.

    `pad_hidden` finishes the selected result.
    """
    xp = device.xp
    return xp.where(passes, xp.minimum(distances, LARGEST_FINITE), xp.inf)


def pad_hidden(device: Device, found: Neighbors) -> Neighbors:
    """Turn the rows hidden by `hide_refused` into padding, and restore truly infinite distances."""
    xp = device.xp
    distances, ids = found
    return Neighbors(
        xp.where(distances == LARGEST_FINITE, xp.inf, distances),
        xp.where(distances == xp.inf, ABSENT, ids),
    )


def search_among(
    measure: Measure, queries: Rows, references: Rows, ids: Array, params: SearchParams
) -> Neighbors:
    """Search by measuring, for each query, only the rows in its own row of `ids`."""
    device = measure.device
    distances = measure.pairs(queries, references, ids)
    if params.k is None:
        return sort_within(device, distances, ids, params.edge)
    return sort_neighbors(device, distances, ids, params.k)


def search_directly(
    measure: Measure,
    queries: Rows,
    references: Rows,
    params: SearchParams,
    memory: int,
    slices: int = 1,
    with_kernels: bool = False,
) -> Neighbors:
    """Search by measuring every pair, within `memory` bytes.

    The references are cut into `slices`, which threads search side by side.
    """
    device = measure.device
    count, total = len(queries), len(references)
    k = params.k
    filter = params.filter
    tile = max(1, min(memory // RADIUS_ENTRY_BYTES // slices, device.block_elements(CACHED_TILE)))
    if with_kernels and device.is_cuda and 0 < (k or 0) <= MOST_SELECTED and filter is None:
        tile = max(1, memory // SELECTED_BYTES)
    if count * total <= tile and slices == 1 and filter is None:
        return select_neighbors(device, measure.dense(queries, references), params)
    fewest_rows = min(total, 4 * (k or 1))
    height = min(count, max(TILE_QUERIES, tile // total), memory // ENTRY_BYTES // fewest_rows)
    length = max(tile // max(1, height), fewest_rows)

    def search_slice(rows: slice, own: slice) -> Neighbors:
        own_params = params.for_queries(device, rows)

        def measure_tile(columns: slice) -> Array:
            distances = measure.dense(queries[rows], references[columns])
            if own_params.filter is None:
                return distances
            return hide_refused(device, distances, own_params.filter.passes(columns))

        starts = range(own.start, own.stop, length)
        tiles = [slice(start, min(start + length, own.stop)) for start in starts]
        return _select_over_tiles(device, measure_tile, tiles, own_params, count, memory)

    parts = split(total, -(-total // slices))
    answers = [
        merge_neighbors(device, parallel_map(functools.partial(search_slice, rows), parts), k)
        for rows in split(count, height)
    ]
    found = stack_queries(device, answers)
    return found if filter is None else pad_hidden(device, found)


def count_directly(
    measure: Measure, queries: Rows, references: Rows, params: SearchParams, memory: int
) -> Array:
    """Count the rows within the radius by measuring every pair, within `memory` bytes."""
    device = measure.device
    xp = device.xp
    tile = max(1, min(memory // ENTRY_BYTES, device.block_elements(CACHED_TILE)))
    counts = device.full(len(queries), 0, xp.int64)
    for rows in split(len(queries), max(TILE_QUERIES, tile // len(references))):
        own = params.for_queries(device, rows)
        for columns in split(len(references), tile // (rows.stop - rows.start)):
            stop_if_cancelled()
            is_within = measure.dense(queries[rows], references[columns]) <= own.edge
            if own.filter is not None:
                is_within = is_within & own.filter.passes(columns)
            counts[rows] += xp.astype(xp.count_nonzero(is_within, axis=1), xp.int64)
    return counts


def _select_over_tiles(
    device: Device,
    measure_tile: Callable[[slice], Array],
    tiles: list[slice],
    params: SearchParams,
    batch_size: int,
    memory: int,
) -> Neighbors:
    """Measure successive slices of the references, and keep only the wanted neighbours of each."""
    k = params.k
    parts: list[Neighbors] = []
    held = 0
    for columns in tiles:
        stop_if_cancelled()
        distances = measure_tile(columns)
        found = None
        if k is None:
            found = _within_radius(device, distances, params)
        elif device.is_host and parts and parts[0].indices.shape[1] == k:
            is_nearer = distances < parts[0].distances[:, -1:]  # A later row loses a tie.
            if int(device.xp.count_nonzero(is_nearer)) <= 4 * k * distances.shape[0]:
                found = select_marked(device, distances, is_nearer)
        if found is None:
            found = select_neighbors(device, distances, params)
        parts.append(Neighbors(found.distances, renumber(device, found.indices, columns.start)))
        held += found.indices.shape[1]
        if k is None:
            params.check_batch(batch_size, held, memory)
        elif held >= 3 * k:
            parts = [merge_neighbors(device, parts, k)]
            held = k
    if k is None and len(parts) == 1:
        return sort_neighbors(device, *parts[0], held)
    return merge_neighbors(device, parts, k)
