"""What an estimator keeps of y and sample_weight."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
lazy import scipy.sparse

from ..core.labels import Classes, as_labels, concatenated, encode
from ..devices.context import call_context
from ..devices.device import HOST, Array, Device, device_of
from ..search.segments import append_and_join


@dataclass(frozen=True)
class TargetChunk:
    """The targets of successive rows, as codes into `classes` or as numbers."""

    columns: Array  # The shape is (outputs, rows).
    classes: list[Array] | None
    weights: Array | None
    # A sparse multilabel y is this CSR matrix on the host, and then `columns` has no outputs.
    indicators: Any = None
    on_devices: dict[Device, TargetChunk] = field(default_factory=dict, compare=False)

    @property
    def count(self) -> int:
        return int(self.columns.shape[1])

    def on(self, device: Device) -> TargetChunk:
        if device not in self.on_devices:
            weights = None if self.weights is None else device.put(self.weights)
            moved = TargetChunk(device.put(self.columns), self.classes, weights, self.indicators)
            device.wait()  # Another thread may use it at once, on another stream.
            self.on_devices.setdefault(device, moved)
        return self.on_devices[device]

    @functools.cached_property
    def is_weightless(self) -> Array | None:
        """The NumPy marks of the rows with a weight of 0, or None if there are none."""
        zeros = None if self.weights is None else HOST.put(self.weights) == 0
        return zeros if zeros is not None and zeros.any() else None


def _union(first: Array, second: Array) -> tuple[Array, Array]:
    """Return the classes of both, and where the first's and then the second's stand among them."""
    classes, positions = encode(concatenated(first, second), HOST)
    return classes.values, positions


def _joined(first: TargetChunk, second: TargetChunk) -> TargetChunk:
    """Return one chunk with the rows of both, on the second's device."""
    device = device_of(second.columns)
    xp = device.xp
    both = (device.put(first.columns), second.columns)
    weights = None
    if first.weights is not None or second.weights is not None:
        weights = xp.concat(
            [
                device.full(c.count, 1.0) if c.weights is None else device.put(c.weights)
                for c in (first, second)
            ]
        )
    if first.classes is None or second.classes is None:
        indicators = first.indicators
        if indicators is not None:
            indicators = type(indicators)(scipy.sparse.vstack([indicators, second.indicators]))
        return TargetChunk(xp.concat(both, axis=1), None, weights, indicators)
    classes, rows = [], []
    for output, (old, new) in enumerate(zip(first.classes, second.classes, strict=True)):
        values, positions = _union(old, new)
        codes = xp.concat([both[0][output, :], both[1][output, :] + len(old)])
        classes.append(values)
        rows.append(device.gather(device.put(positions), codes))
    return TargetChunk(xp.stack(rows), classes, weights)


class Targets:
    """A model's y and weights. `is_flat` says that y was 1-D, and `class_weight` scales votes."""

    def __init__(
        self,
        chunks: Sequence[TargetChunk],
        is_flat: bool,
        class_weight: Any = None,
        classes: list[Array] | None = None,
    ) -> None:
        self.chunks = list(chunks)
        self.is_flat = is_flat
        self.class_weight = class_weight
        self.classes = classes or chunks[0].classes
        self.outputs = chunks[0].columns.shape[0]
        indicators = chunks[0].indicators
        # A sparse multilabel y has this many labels, and any other has 0.
        self.sparse_labels = 0 if indicators is None else int(indicators.shape[1])
        self._on_devices: dict[Device, DeviceTargets] = {}
        self._tallies: dict[bool, list[Array]] = {}
        self.removed = np.empty(0, np.int64)  # The rows at these positions count in no tally.

    def extended(self, more: Targets) -> Targets:
        """Return these targets and then those of more rows, with the classes of both."""
        if len({(it.outputs, it.is_flat, it.sparse_labels) for it in (self, more)}) > 1:
            raise ValueError(
                "y has another shape than before, or only one is sparse; pass the same outputs, "
                "in the same form, in every call."
            )
        if not any(chunk.count for chunk in self.chunks) and not any(map(len, self.classes or [])):
            return more  # An empty y says nothing of the labels' type.
        classes = None
        if self.classes is not None and more.classes is not None:
            classes = [_union(*pair)[0] for pair in zip(self.classes, more.classes, strict=True)]
        chunks = append_and_join(self.chunks, more.chunks[0], _joined)
        grown = Targets(chunks, self.is_flat, more.class_weight, classes)
        grown.removed = self.removed
        for weighted, before in list(self._tallies.items()):
            totals = [np.zeros(len(values)) for values in classes or []]
            for output, total in enumerate(totals):
                total[grown.positions(self.classes, output)] = before[output]
            grown._tallies[weighted] = grown._tallied(totals, more.chunks, weighted)
        return grown

    def positions(self, some: list[Array] | None, output: int) -> Array:
        """Return the position in `self.classes[output]` of each class in `some[output]`."""
        assert some is not None
        assert self.classes is not None
        if len(some[output]) == len(self.classes[output]):
            return np.arange(len(some[output]))
        return _union(self.classes[output], some[output])[1][len(self.classes[output]) :]

    def tallies(self, weighted: bool) -> list[Array]:
        """Return for each output its classes' total rows or weights, added in the order of the
        rows.
        """
        if self.classes is None:
            return []
        if weighted not in self._tallies:
            zeros = [np.zeros(len(values)) for values in self.classes]
            self._tallies[weighted] = self._tallied(zeros, self._counted_chunks(), weighted)
        return self._tallies[weighted]

    def _counted_chunks(self) -> list[TargetChunk]:
        if not len(self.removed):
            return self.chunks
        present = np.ones(sum(chunk.count for chunk in self.chunks), bool)
        present[self.removed] = False
        return self.kept(present).chunks

    def without(self, removed: Array) -> Targets:
        """Return targets whose tallies leave out `removed`, which lists every removed position.

        A class that loses its last row is dropped.
        """
        fewer = Targets(self.chunks, self.is_flat, self.class_weight, self.classes)
        fewer.removed = removed
        pairs = list(zip(self.tallies(False), fewer.tallies(False), strict=True))
        stays = [(after > 0) | (before == 0) for before, after in pairs]
        if all(mask.all() for mask in stays):
            return fewer
        whole = self.whole().on(HOST)
        classes = []
        columns = whole.columns.copy()
        for codes, values, mask, (_, after) in zip(
            columns, whole.classes or [], stays, pairs, strict=True
        ):
            codes[removed] = after.argmax()
            codes[:] = np.maximum(np.cumsum(mask) - 1, 0)[codes]
            classes.append(values[mask])
        fewer = Targets(
            [TargetChunk(columns, classes, whole.weights)], self.is_flat, self.class_weight
        )
        fewer.removed = removed
        return fewer

    def kept(self, mask: Array) -> Targets:
        """Return the targets of the marked rows, on the host, with the same classes."""
        whole = self.whole().on(HOST)
        weights = None if whole.weights is None else whole.weights[mask]
        indicators = None if whole.indicators is None else whole.indicators[mask]
        return Targets(
            [TargetChunk(whole.columns[:, mask], whole.classes, weights, indicators)],
            self.is_flat,
            self.class_weight,
        )

    def _tallied(
        self, totals: list[Array], chunks: list[TargetChunk], weighted: bool
    ) -> list[Array]:
        for chunk in chunks:
            weights = HOST.put(chunk.weights) if weighted and chunk.weights is not None else 1.0
            for output, codes in enumerate(HOST.put(chunk.columns)):
                np.add.at(totals[output], self.positions(chunk.classes, output)[codes], weights)
        return totals

    @functools.cached_property
    def class_weights(self) -> list[Array] | None:
        """A weight for each class of each output, or None."""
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

    def with_classes(self, classes: Sequence[Any]) -> Targets:
        """Return the targets with these labels among each output's classes, even if no row has
        them.
        """
        chunk = self.whole()
        labels = [as_labels(given, "classes") for given in classes]
        if len(labels) != self.outputs or any(given.ndim != 1 for given in labels):
            raise ValueError("classes must be a list of labels, or one such list for each output.")
        if not chunk.count:  # An empty y says nothing of the labels' type.
            chunk = TargetChunk(chunk.columns, [given[:0] for given in labels], None)
        return Targets(
            [_joined(TargetChunk(chunk.columns[:, :0], labels, None), chunk)], self.is_flat
        )

    def whole(self) -> TargetChunk:
        """Return all the chunks joined into one."""
        with call_context(device_of(self.chunks[-1].columns)):
            return functools.reduce(lambda later, first: _joined(first, later), self.chunks[::-1])

    def on(self, device: Device) -> DeviceTargets:
        """Return the targets ready for voting on `device`."""
        if device not in self._on_devices:
            targets = DeviceTargets(self, device)
            device.wait()  # Another thread may use it at once, on another stream.
            self._on_devices.setdefault(device, targets)
        return self._on_devices[device]

    def state(self) -> dict[str, Any]:
        """Return the targets as host arrays to be stored, with codes as narrow as they can be."""
        chunk = self.whole()
        columns = HOST.put(chunk.columns)
        if chunk.classes is not None:
            columns = columns.astype(np.min_scalar_type(max(map(len, chunk.classes))))
        return {
            "columns": columns,
            "classes": chunk.classes,
            "weights": None if chunk.weights is None else HOST.put(chunk.weights),
            "indicators": chunk.indicators,
            "flat": self.is_flat,
            "class_weight": self.class_weight,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Targets:
        """Make targets from the result of `state`."""
        columns = (
            state["columns"] if state["classes"] is None else state["columns"].astype(np.int64)
        )
        chunk = TargetChunk(columns, state["classes"], state["weights"], state.get("indicators"))
        targets = cls([chunk], state["flat"], state["class_weight"])
        return targets.without(state["removed"]) if "removed" in state else targets

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_state, (self.state() | {"removed": self.removed},)


class DeviceTargets:
    """Targets that are ready for voting on one device.

    Chunks stay apart, so new rows cost little.
    """

    def __init__(self, targets: Targets, device: Device) -> None:
        self.device = device
        self.chunks = [chunk.on(device) for chunk in targets.chunks]
        self.classes = [Classes.of(values, device) for values in targets.classes or []]
        self.class_weights = [device.put(table) for table in targets.class_weights or []]
        self.has_weights = any(chunk.weights is not None for chunk in self.chunks)
        if not any(chunk.count for chunk in self.chunks):
            # Padding reads the first row before it is overruled, so there must be one.
            columns = self.chunks[0].columns
            self.chunks = [
                TargetChunk(device.full((targets.outputs, 1), 0, columns.dtype), None, None)
            ]
            self.class_weights = []
        # A chunk that lacks some classes has a table from its own codes to the model's.
        self.recoding = {
            (i, output): device.put(targets.positions(chunk.classes, output))
            for i, chunk in enumerate(self.chunks)
            for output, own in enumerate(chunk.classes or [])
            if len(own) < len(self.classes[output])
        }

    def _read(self, positions: Array, read: Callable[[int, Array], Array]) -> Array:
        """Return read(chunk, positions in it) for each position, from the chunk of its row."""
        if len(self.chunks) == 1:
            return read(0, positions)
        xp = self.device.xp
        start = 0
        result = None
        for i, chunk in enumerate(self.chunks):
            inside = (positions >= start) & (positions < start + chunk.count)
            part = read(i, xp.where(inside, positions - start, 0))
            inside = inside if part.ndim == positions.ndim else inside[..., None]
            result = part if result is None else xp.where(inside, part, result)
            start = start + chunk.count
        return result

    def one_output(self, output: int, positions: Array) -> Array:
        """Return one output's codes or numbers for the rows at `positions`."""

        def read(i: int, own: Array) -> Array:
            values = self.device.gather(self.chunks[i].columns[output, :], own)
            table = self.recoding.get((i, output))
            return values if table is None else self.device.gather(table, values)

        return self._read(positions, read)

    def all_outputs(self, positions: Array) -> Array:
        """Return every output's numbers for the rows at `positions`, on a new last axis."""
        return self._read(
            positions, lambda i, own: self.device.gather(self.chunks[i].columns.T, own)
        )

    def row_weights(self, positions: Array) -> Array | None:
        """Return the sample weights of the rows at these positions, or None if there are none."""
        if not self.has_weights:
            return None

        def read(i: int, own: Array) -> Array:
            weights = self.chunks[i].weights
            return (
                self.device.full(own.shape, 1.0)
                if weights is None
                else self.device.gather(weights, own)
            )

        return self._read(positions, read)
