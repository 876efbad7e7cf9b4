"""Search by measuring every pair, a tile at a time. It needs no screen, and cannot fail."""

from __future__ import annotations

from collections.abc import Callable

from ..core.measure import Measure
from ..core.rows import Rows
from ..core.selection import Neighbors, marked, merged, ordered, renumbered, smallest, stacked
from ..devices.places import Array, Place
from ..devices.threads import checkpoint, parallel_map, spans
from .request import ENTRY_BYTES, Want

# Distances in a tile on the host: selection reads them again, so they should stay in the cache.
HOST_TILE = 1 << 18
# Queries in a tile, where there are that many: they share each read of the references.
TILE_QUERIES = 64


def select(place: Place, distances: Array, want: Want) -> Neighbors:
    """The wanted neighbours, from whole rows of distances."""
    if want.k is not None:
        return smallest(place, distances, min(want.k, distances.shape[1]))
    return ordered(place, *marked(place, distances, distances <= want.radius), distances.shape[1])


def search_directly(
    measure: Measure, queries: Rows, references: Rows, want: Want, memory: int, shares: int = 1
) -> Neighbors:
    place, count, total = measure.place, len(queries), len(references)
    tile = max(1, memory // ENTRY_BYTES // shares)
    tile = min(tile, HOST_TILE) if place.is_host else tile
    if count * total <= tile and shares == 1:
        return select(place, measure.dense(queries, references), want)
    least = min(total, 4 * (want.k or 1))
    height = max(1, min(count, max(TILE_QUERIES, tile // total), memory // ENTRY_BYTES // least))
    length = max(tile // height, least)

    def answer(rows: slice) -> Neighbors:
        def sweep(share: slice) -> Neighbors:
            tiles = [
                slice(share.start + t.start, share.start + t.stop)
                for t in spans(share.stop - share.start, length)
            ]
            return _sweep(
                place,
                lambda t: measure.dense(queries[rows], references[t]),
                tiles,
                want,
                count,
                memory,
            )

        return merged(place, parallel_map(sweep, spans(total, -(-total // shares))), want.k)

    return stacked(place, [answer(rows) for rows in spans(count, height)])


def _sweep(
    place: Place, distances_in: Callable[[slice], Array], tiles: list[slice], want: Want,
    batch: int, memory: int,
) -> Neighbors:  # fmt: skip
    k, parts, held = want.k, list[Neighbors](), 0
    for columns in tiles:
        checkpoint()
        distances = distances_in(columns)
        if k is None:
            found = marked(place, distances, distances <= want.radius)
        elif parts and parts[0].indices.shape[1] == k:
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
