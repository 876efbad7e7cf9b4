"""What an estimator keeps of y and sample_weight."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.growing import appended
from ..core.labels import Classes, as_labels, concatenated, encode
from ..devices.boundary import Boundary
from ..devices.places import HOST, Array, Place, place_of


@dataclass(frozen=True)
class Chunk:
    """The targets of one call to fit or partial_fit: codes into `classes`, or numbers."""

    columns: Array  # (outputs, rows)
    classes: list[Array] | None
    weights: Array | None
    placed: dict[Place, Chunk] = field(default_factory=dict, compare=False)

    @property
    def count(self) -> int:
        return int(self.columns.shape[1])

    def on(self, place: Place) -> Chunk:
        if place not in self.placed:
            weights = None if self.weights is None else place.put(self.weights)
            moved = Chunk(place.put(self.columns), self.classes, weights)
            place.wait()  # another thread may use it at once, on another stream
            self.placed.setdefault(place, moved)
        return self.placed[place]

    @functools.cached_property
    def is_weightless(self) -> Array | None:
        """For each row, in NumPy, or None where no row has a weight of 0."""
        zeros = None if self.weights is None else HOST.put(self.weights) == 0
        return zeros if zeros is not None and zeros.any() else None


def _union(first: Array, second: Array) -> tuple[Array, Array]:
    """The classes of both, and the positions among them of the first's and then the second's."""
    classes, positions = encode(concatenated(first, second), HOST)
    return classes.values, positions


def _joined(first: Chunk, second: Chunk) -> Chunk:
    place = place_of(second.columns)
    xp, both = place.xp, (place.put(first.columns), second.columns)
    weights = None
    if first.weights is not None or second.weights is not None:
        weights = xp.concat(
            [
                place.full(c.count, 1.0) if c.weights is None else place.put(c.weights)
                for c in (first, second)
            ]
        )
    if first.classes is None or second.classes is None:
        return Chunk(xp.concat(both, axis=1), None, weights)
    classes, rows = [], []
    for output, (old, new) in enumerate(zip(first.classes, second.classes, strict=True)):
        values, positions = _union(old, new)
        codes = xp.concat([both[0][output, :], both[1][output, :] + len(old)])
        classes.append(values)
        rows.append(place.gather(place.put(positions), codes))
    return Chunk(xp.stack(rows), classes, weights)


class Targets:
    """`flat` says that y was 1-D. `class_weight` scales the votes of each class."""

    def __init__(
        self,
        chunks: Sequence[Chunk],
        flat: bool,
        class_weight: Any = None,
        classes: list[Array] | None = None,
    ) -> None:
        self.chunks, self.flat, self.class_weight = list(chunks), flat, class_weight
        self.classes = classes or chunks[0].classes
        self.outputs = chunks[0].columns.shape[0]
        self._placed: dict[Place, Placed] = {}
        self._tallies: dict[bool, list[Array]] = {}
        self.removed = np.empty(0, np.int64)  # positions that no longer count in a tally

    @property
    def are_weighted(self) -> bool:
        return self.class_weight is not None or any(c.weights is not None for c in self.chunks)

    def extended(self, more: Targets) -> Targets:
        if (more.outputs, more.flat) != (self.outputs, self.flat):
            raise ValueError(
                "y has another shape than before; pass the same outputs in every call."
            )
        classes = None
        if self.classes is not None and more.classes is not None:
            classes = [_union(*pair)[0] for pair in zip(self.classes, more.classes, strict=True)]
        chunks = appended(self.chunks, more.chunks[0], _joined)
        grown = Targets(chunks, self.flat, more.class_weight, classes)
        grown.removed = self.removed
        for weighted, before in list(self._tallies.items()):
            totals = [np.zeros(len(values)) for values in classes or []]
            for output, total in enumerate(totals):
                total[grown.positions(self.classes, output)] = before[output]
            grown._tallies[weighted] = grown._tallied(totals, more.chunks, weighted)
        return grown

    def positions(self, some: list[Array] | None, output: int) -> Array:
        """Where some of an output's classes stand among all of them."""
        assert some is not None
        assert self.classes is not None
        if len(some[output]) == len(self.classes[output]):
            return np.arange(len(some[output]))
        return _union(self.classes[output], some[output])[1][len(self.classes[output]) :]

    def tallies(self, weighted: bool) -> list[Array]:
        """For each output, its classes' rows or weights, added in the order of the rows."""
        if self.classes is None:
            return []
        if weighted not in self._tallies:
            zeros = [np.zeros(len(values)) for values in self.classes]
            self._tallies[weighted] = self._tallied(zeros, self._counted_chunks(), weighted)
        return self._tallies[weighted]

    def _counted_chunks(self) -> list[Chunk]:
        if not len(self.removed):
            return self.chunks
        present = np.ones(sum(chunk.count for chunk in self.chunks), bool)
        present[self.removed] = False
        return self.kept(present).chunks

    def without(self, removed: Array) -> Targets:
        """These positions no longer count. A class goes with the last of its rows."""
        fewer = Targets(self.chunks, self.flat, self.class_weight, self.classes)
        fewer.removed = removed
        pairs = list(zip(self.tallies(False), fewer.tallies(False), strict=True))
        stays = [(after > 0) | (before == 0) for before, after in pairs]
        if all(mask.all() for mask in stays):
            return fewer
        whole, classes = self.whole().on(HOST), []
        columns = whole.columns.copy()
        for codes, values, mask, (_, after) in zip(
            columns, whole.classes or [], stays, pairs, strict=True
        ):
            codes[removed] = after.argmax()
            codes[:] = np.maximum(np.cumsum(mask) - 1, 0)[codes]
            classes.append(values[mask])
        fewer = Targets([Chunk(columns, classes, whole.weights)], self.flat, self.class_weight)
        fewer.removed = removed
        return fewer

    def kept(self, mask: Array) -> Targets:
        """Of the marked rows, on the host, with the same classes."""
        whole = self.whole().on(HOST)
        weights = None if whole.weights is None else whole.weights[mask]
        return Targets(
            [Chunk(whole.columns[:, mask], whole.classes, weights)], self.flat, self.class_weight
        )

    def _tallied(self, totals: list[Array], chunks: list[Chunk], weighted: bool) -> list[Array]:
        for chunk in chunks:
            weights = HOST.put(chunk.weights) if weighted and chunk.weights is not None else 1.0
            for output, codes in enumerate(HOST.put(chunk.columns)):
                np.add.at(totals[output], self.positions(chunk.classes, output)[codes], weights)
        return totals

    @functools.cached_property
    def class_weights(self) -> list[Array] | None:
        """For each output, a weight for each class."""
        if self.class_weight is None:
            return None
        if isinstance(self.class_weight, str):
            tallies = self.tallies(weighted=True)
            return [t.sum() / max(1, np.count_nonzero(t)) / np.where(t > 0, t, 1) for t in tallies]
        pairs = zip(self.class_weight, self.classes or [], strict=True)
        return [np.array([rule.get(c, 1.0) for c in known], np.float64) for rule, known in pairs]

    @functools.cached_property
    def voters(self) -> Array | None:
        """A mask of the rows with a weight above 0 in some output, or None if all have one."""
        tables = self.class_weights
        silenced = tables is not None and not any(table.all() for table in tables)
        if not silenced and all(chunk.is_weightless is None for chunk in self.chunks):
            return None
        masks = []
        for chunk in self.chunks:
            mask = np.full(chunk.count, not silenced)
            for output, table in enumerate(tables if tables and silenced else []):
                codes = HOST.put(chunk.columns)[output]
                mask |= (table[self.positions(chunk.classes, output)] > 0)[codes]
            masks.append(mask if chunk.is_weightless is None else mask & ~chunk.is_weightless)
        return np.concatenate(masks)

    def declaring(self, classes: Sequence[Any]) -> Targets:
        """With these labels among each output's classes, whether or not a row has them."""
        chunk, labels = self.whole(), [as_labels(given, "classes") for given in classes]
        if len(labels) != self.outputs or any(given.ndim != 1 for given in labels):
            raise ValueError("classes must be a list of labels, or one such list for each output.")
        return Targets([_joined(Chunk(chunk.columns[:, :0], labels, None), chunk)], self.flat)

    def whole(self) -> Chunk:
        with Boundary(place_of(self.chunks[-1].columns)):
            return functools.reduce(lambda later, first: _joined(first, later), self.chunks[::-1])

    def on(self, place: Place) -> Placed:
        if place not in self._placed:
            placed = Placed(self, place)
            place.wait()  # another thread may use it at once, on another stream
            self._placed.setdefault(place, placed)
        return self._placed[place]

    def stored(self) -> dict[str, Any]:
        """Host arrays only, with codes as narrow as they can be."""
        chunk = self.whole()
        columns = HOST.put(chunk.columns)
        if chunk.classes is not None:
            columns = columns.astype(np.min_scalar_type(max(map(len, chunk.classes))))
        return {
            "columns": columns,
            "classes": chunk.classes,
            "weights": None if chunk.weights is None else HOST.put(chunk.weights),
            "flat": self.flat,
            "class_weight": self.class_weight,
        }

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> Targets:
        columns = (
            state["columns"] if state["classes"] is None else state["columns"].astype(np.int64)
        )
        chunk = Chunk(columns, state["classes"], state["weights"])
        targets = cls([chunk], state["flat"], state["class_weight"])
        return targets.without(state["removed"]) if "removed" in state else targets

    def __reduce__(self) -> tuple[Any, ...]:
        return self.restored, (self.stored() | {"removed": self.removed},)


class Placed:
    """Targets ready for voting on one device. Chunks are not joined, so new rows cost little."""

    def __init__(self, targets: Targets, place: Place) -> None:
        self.place, self.chunks = place, [chunk.on(place) for chunk in targets.chunks]
        self.classes = [Classes.of(values, place) for values in targets.classes or []]
        self.class_weights = [place.put(table) for table in targets.class_weights or []]
        # Tables from a chunk's own codes to the model's, where it lacks some of the classes.
        self.recoding = {
            (i, output): place.put(targets.positions(chunk.classes, output))
            for i, chunk in enumerate(self.chunks)
            for output, own in enumerate(chunk.classes or [])
            if len(own) < len(self.classes[output])
        }

    def _read(self, ids: Array, read: Callable[[int, Array], Array]) -> Array:
        """read(chunk, ids within it), from the chunk that holds each row."""
        if len(self.chunks) == 1:
            return read(0, ids)
        xp, start, result = self.place.xp, 0, None
        for i, chunk in enumerate(self.chunks):
            inside = (ids >= start) & (ids < start + chunk.count)
            part = read(i, xp.where(inside, ids - start, 0))
            inside = inside if part.ndim == ids.ndim else inside[..., None]
            result, start = (
                part if result is None else xp.where(inside, part, result),
                start + chunk.count,
            )
        return result

    def values(self, output: int, ids: Array) -> Array:
        """Those rows' codes or numbers."""

        def read(i: int, own: Array) -> Array:
            values = self.place.gather(self.chunks[i].columns[output, :], own)
            table = self.recoding.get((i, output))
            return values if table is None else self.place.gather(table, values)

        return self._read(ids, read)

    def rows(self, ids: Array) -> Array:
        """Those rows' numbers for every output."""
        return self._read(ids, lambda i, own: self.place.gather(self.chunks[i].columns.T, own))

    def row_weights(self, ids: Array) -> Array | None:
        def read(i: int, own: Array) -> Array:
            weights = self.chunks[i].weights
            return (
                self.place.full(own.shape, 1.0)
                if weights is None
                else self.place.gather(weights, own)
            )

        return None if all(c.weights is None for c in self.chunks) else self._read(ids, read)
