"""Search by measuring every pair, a tile at a time. It needs no screen, and cannot fail."""

import functools
import sys
from collections.abc import Callable

from ..core.filters import Filter, Listing
from ..core.measure import Measure
from ..core.rows import Rows
from ..core.selection import (
    ABSENT,
    MOST_SELECTED,
    Neighbors,
    kept,
    marked,
    merged,
    ordered,
    renumbered,
    smallest,
    split_and_merge,
    stacked,
)
from ..devices.places import Array, Place
from ..devices.threads import checkpoint, parallel_map, spans
from .request import ENTRY_BYTES, VOTED_ENTRY_BYTES, Want

# Distances in a tile on the host: selection reads them again, so they should stay in the cache.
CACHED_TILE = 1 << 18
# Queries in a tile, where there are that many: they share each read of the references.
TILE_QUERIES = 64
LARGEST = sys.float_info.max
# Working bytes for each distance, where a GPU's kernel selects the nearest.
SELECTED_BYTES = 20


def select(place: Place, distances: Array, want: Want) -> Neighbors:
    """The wanted neighbours, from whole rows of distances."""
    if want.k is not None:
        return smallest(place, distances, min(want.k, distances.shape[1]))
    return ordered(place, *_within(place, distances, want), distances.shape[1])


def _within(place: Place, distances: Array, want: Want) -> Neighbors:
    """Where most are, padding the rest in place is cheaper than moving those to the front."""
    xp, near = place.xp, distances <= want.radius
    found, columns = int(xp.count_nonzero(near)), place.arange(0, distances.shape[1])
    if 2 * found <= near.size:
        return marked(place, distances, near)
    return Neighbors(xp.where(near, distances, xp.inf), xp.where(near, columns, ABSENT))


def hidden(place: Place, distances: Array, filter: Filter, keys: Array) -> Array:
    """Rows that do not pass go last. Only they are then infinitely far."""
    xp = place.xp
    return xp.where(filter.passes(keys[None, :]), xp.minimum(distances, LARGEST), xp.inf)


def shown(place: Place, found: Neighbors) -> Neighbors:
    """Undo `hidden`, with padding for the rows that do not pass."""
    xp, (distances, ids) = place.xp, found
    return Neighbors(
        xp.where(distances == LARGEST, xp.inf, distances),
        xp.where(distances == xp.inf, ABSENT, ids),
    )


def search_listed(
    measure: Measure, queries: Rows, references: Rows, want: Want, memory: int, listing: Listing,
    runs: tuple[Array, Array],
) -> Neighbors:  # fmt: skip
    """Measure just the few rows that pass for each query."""
    place, (starts, counts), answers = measure.place, runs, []
    for rows in spans(
        len(queries),
        min(memory // VOTED_ENTRY_BYTES, place.block_elements())
        // max(1, int(place.xp.max(counts))),
    ):
        ids, own = listing.ids(starts[rows], counts[rows]), want.of(place, rows)
        distances = measure.pairs(queries[rows], references, ids)
        if want.k is None:
            distances, ids = kept(
                place, distances, ids, (distances <= own.radius) & (ids != ABSENT)
            )
            want.check_width(len(queries), ids.shape[1], memory)
        answers.append(ordered(place, distances, ids, want.k or ids.shape[1]))
    return stacked(place, answers)


def search_directly(
    measure: Measure,
    queries: Rows,
    references: Rows,
    want: Want,
    memory: int,
    slices: int = 1,
    tuned: bool = False,
) -> Neighbors:
    place, count, total = measure.place, len(queries), len(references)
    tile = max(1, min(memory // VOTED_ENTRY_BYTES // slices, place.block_elements(CACHED_TILE)))
    if tuned and place.is_cuda and 0 < (want.k or 0) <= MOST_SELECTED and want.filter is None:
        tile = max(1, memory // SELECTED_BYTES)
    if count * total <= tile and slices == 1 and want.filter is None:
        return select(place, measure.dense(queries, references), want)
    least = min(total, 4 * (want.k or 1))
    height = max(1, min(count, max(TILE_QUERIES, tile // total), memory // ENTRY_BYTES // least))
    length = max(tile // height, least)

    def answer(rows: slice) -> Neighbors:
        def sweep(own: slice) -> Neighbors:
            tiles = [
                slice(i, min(i + length, own.stop)) for i in range(own.start, own.stop, length)
            ]
            return _sweep(place, distances_in, tiles, want.of(place, rows), count, memory)

        def distances_in(columns: slice) -> Array:
            distances, filter = measure.dense(queries[rows], references[columns]), want.filter
            return (
                distances
                if filter is None
                else hidden(place, distances, filter.of(place, rows), filter.keys[columns])
            )

        merge = functools.partial(merged, place, k=want.k)
        return split_and_merge(sweep, spans(total, -(-total // slices)), merge, parallel_map)

    found = stacked(place, [answer(rows) for rows in spans(count, height)])
    return found if want.filter is None else shown(place, found)


def _sweep(
    place: Place, distances_in: Callable[[slice], Array], tiles: list[slice], want: Want,
    batch: int, memory: int,
) -> Neighbors:  # fmt: skip
    k, parts, held = want.k, list[Neighbors](), 0
    for columns in tiles:
        checkpoint()
        distances = distances_in(columns)
        if k is None:
            found = _within(place, distances, want)
        elif place.is_host and parts and parts[0].indices.shape[1] == k:
            better = distances < parts[0].distances[:, -1:]  # a later row loses a tie
            few = int(place.xp.count_nonzero(better)) <= 4 * k * distances.shape[0]
            found = marked(place, distances, better) if few else select(place, distances, want)
        else:
            found = select(place, distances, want)
        parts.append(Neighbors(found.distances, renumbered(place, found.indices, columns.start)))
        held += found.indices.shape[1]
        if k is None:
            want.check_width(batch, held, memory)
        elif held >= 3 * k:
            parts, held = [merged(place, parts, k)], k
    if k is None and len(parts) == 1:
        return ordered(place, *parts[0], held)
    return merged(place, parts, k)
