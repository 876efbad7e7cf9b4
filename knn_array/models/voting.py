"""Turn a batch of neighbours into labels, probabilities or means."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..core import votes
from ..core.labels import Classes
from ..core.selection import ABSENT, Neighbors
from ..devices.device import HOST, Array, Device, device_of
from ..search.params import SearchParams
from .model import Model
from .multilabel import indicators_at, sparse_vote
from .row_ids import RowIds
from .targets import DeviceTargets, Targets

NONE_ALLOWED = (
    "No row may vote for {query}: each has a weight of zero, is excluded by `where`, or is beyond "
    'max_distance. Let more rows vote, or set outlier_label to a label or "most_frequent".'
)
NONE_WITHIN = (
    "No neighbors found within the radius of {query}; raise radius, or set outlier_label to a "
    'class or "most_frequent".'
)


class Voters(NamedTuple):
    """Each query's voters, nearest first. Each array has shape (queries, k).

    With several outputs, `labels` has one more axis, and so has `shares` under a `class_weight`.
    """

    indices: Array  # These are the rows' numbers.
    distances: Array
    labels: Array  # A regressor has the rows' targets here.
    shares: Array  # A query's shares add up to 1, or are all 0 if it has no voter.


class _Ballot(NamedTuple):
    """The votes for one output. `codes` and `weights` have shape (queries, neighbours)."""

    codes: Array
    weights: Array | None  # None stands for equal weights.
    has_no_voter: Array | None  # This marks the queries with no voter, if there are any.


class Voting(NamedTuple):
    """The rules of a vote. Its public methods are reducers, and Dask sends it with each task."""

    weights: Any
    temperature: float
    may_be_padded: bool  # A query may have fewer neighbours than its row has columns.
    no_voter_message: str  # This is a classifier's error for a query with no voter.
    may_be_infinite: bool  # A real row, and not just padding, may be infinitely far.
    tie_break: str = "smallest"
    outlier_labels: list[Any] | None = None  # Each output gives this to a query with no voter.

    def labels(self, targets: Targets, found: Neighbors) -> tuple[Array]:
        """Return the winning labels, with shape (queries,) or (queries, outputs)."""
        device = device_of(found.indices)
        on_device = targets.on(device)
        outputs = []
        for output, (codes, weights, has_no_voter) in enumerate(self._ballots(on_device, found)):
            count = max(1, len(on_device.classes[output]))
            winners = votes.winners(device, codes, weights, count, self.tie_break)
            outputs.append(self._decoded(on_device, output, winners, has_no_voter))
        return (outputs[0] if targets.is_flat else device_of(outputs[0]).xp.stack(outputs, axis=1),)

    def probabilities(self, targets: Targets, found: Neighbors) -> tuple[Array, ...]:
        """Return for each output the shares of the vote, with shape (queries, classes)."""
        device = device_of(found.indices)
        on_device = targets.on(device)
        outputs = []
        for output, (codes, weights, has_no_voter) in enumerate(self._ballots(on_device, found)):
            classes = on_device.classes[output]
            shares = votes.shares(device, codes, weights, max(1, len(classes)))[:, : len(classes)]
            if has_no_voter is not None and self.outlier_labels is not None:
                fixed = (classes.values == self.outlier_labels[output]).astype(np.float64)
                shares = device.xp.where(has_no_voter[:, None], device.put(fixed), shares)
            outputs.append(shares)
        return tuple(outputs)

    def averages(self, targets: Targets, found: Neighbors) -> tuple[Array]:
        """Return the weighted means of the targets, with shape (queries,) or (queries, outputs).

        A query with no voter gets NaN.
        """
        device = device_of(found.indices)
        count, k = found.indices.shape
        on_device = targets.on(device)
        ids, row_weights = self._rows_and_weights(on_device, found.indices)
        weights, has_no_voter = self._weigh(device, found, row_weights)
        # Both branches add the same terms in the same order. Each has the shorter Python loop.
        if 8 * targets.outputs > max(k, 8):
            means = device.empty((count, targets.outputs))

            def fill(rows: slice) -> None:
                own = None if weights is None else weights[rows, :]
                means[rows, :] = votes.average_rows(
                    device, lambda j: on_device.all_outputs(ids[rows, j]), k, own
                )

            device.map_blocks(fill, count, 4 * targets.outputs)
        else:
            columns = (on_device.one_output(output, ids) for output in range(targets.outputs))
            means = device.xp.stack([votes.average(device, it, weights) for it in columns], axis=1)
        if has_no_voter is not None:
            means = device.xp.where(has_no_voter[:, None], device.xp.nan, means)
        return (means[:, 0] if targets.is_flat else means,)

    def voters(self, row_ids: RowIds, targets: Targets, found: Neighbors) -> tuple[Array, ...]:
        """Return the fields of Voters. Sparse labels have a row for each query, side by side."""
        device = device_of(found.indices)
        xp = device.xp
        on_device = targets.on(device)
        ids, row_weights = self._rows_and_weights(on_device, found.indices)
        is_padding = found.indices == ABSENT

        def shares_of(weights: Array | None, has_no_voter: Array | None) -> Array:
            weights = device.full(ids.shape, 1.0) if weights is None else weights
            shares = weights / votes.total_weight(device, weights)
            return shares if has_no_voter is None else xp.where(has_no_voter[:, None], 0.0, shares)

        def by_output(arrays: list[Array]) -> Array:
            return arrays[0] if targets.is_flat else device_of(arrays[0]).xp.stack(arrays, axis=2)

        if targets.sparse_labels:
            labels = indicators_at(targets, HOST.put(found.indices).ravel())
            labels = labels.reshape(ids.shape[0], ids.shape[1] * targets.sparse_labels).tocsr()
        elif targets.classes is None:
            labels = xp.where(is_padding[:, :, None], xp.nan, on_device.all_outputs(ids))
            labels = labels[:, :, 0] if targets.is_flat else labels
        else:
            outputs = [on_device.one_output(it, ids) for it in range(targets.outputs)]
            labels = by_output(
                [self._decoded(on_device, *it, is_padding) for it in enumerate(outputs)]
            )
        if on_device.class_weights:
            ballots = self._ballots(on_device, found, may_abstain=True)
            shares = by_output([shares_of(it.weights, it.has_no_voter) for it in ballots])
        else:
            shares = shares_of(*self._weigh(device, found, row_weights))
        return row_ids.numbers_at(found.indices), found.distances, labels, shares

    def sparse_labels(self, as_shares: bool, targets: Targets, found: Neighbors) -> tuple[Any]:
        """Return the winning labels of a sparse multilabel y, or their shares, as a CSR matrix."""
        device = device_of(found.indices)
        row_weights = self._rows_and_weights(targets.on(device), found.indices)[1]
        weights, has_no_voter = self._weigh(device, found, row_weights)
        weights = None if weights is None else HOST.put(weights)
        ids = HOST.put(found.indices)
        if has_no_voter is not None:
            if self.outlier_labels is None:
                votes.require_all(device, ~has_no_voter, self.no_voter_message)
            ids = np.where(HOST.put(has_no_voter)[:, None], ABSENT, ids)
        return (sparse_vote(targets, ids, weights, None if as_shares else self.tie_break),)

    def _decoded(
        self, targets: DeviceTargets, output: int, codes: Array, is_unheard: Array | None
    ) -> Array:
        """Return one output's labels. The marked codes get any `outlier_label`."""
        classes = targets.classes[output]
        if self.outlier_labels is not None:
            if is_unheard is not None:
                codes = targets.device.xp.where(is_unheard, len(classes), codes)
            values = _with_label(classes.values, self.outlier_labels[output])
            classes = Classes.of(values, targets.device)
        return (classes if len(classes) else Classes.of(np.zeros(1), targets.device)).decode(codes)

    def _ballots(
        self, targets: DeviceTargets, found: Neighbors, may_abstain: bool = False
    ) -> Iterator[_Ballot]:
        """Yield one output's votes at a time, so that memory does not grow with their number."""
        device = targets.device
        ids, row_weights = self._rows_and_weights(targets, found.indices)
        if not targets.class_weights:
            weights, has_no_voter = self._weigh(device, found, row_weights)
        for output in range(len(targets.classes)):
            codes = targets.one_output(output, ids)
            if targets.class_weights:
                factors = device.gather(targets.class_weights[output], codes)
                factors = factors if row_weights is None else factors * row_weights
                weights, has_no_voter = self._weigh(device, found, factors)
            if has_no_voter is not None and self.outlier_labels is None and not may_abstain:
                votes.require_all(device, ~has_no_voter, self.no_voter_message)
            yield _Ballot(codes, weights, has_no_voter)

    def _rows_and_weights(self, targets: DeviceTargets, ids: Array) -> tuple[Array, Array | None]:
        """Return the ids with padding as row 0, and the rows' weights with padding as 0."""
        if not self.may_be_padded:
            return ids, targets.row_weights(ids)
        xp = targets.device.xp
        present = ids != ABSENT
        ids = xp.where(present, ids, 0)
        weights = targets.row_weights(ids)
        return ids, xp.astype(present, xp.float64) * (1.0 if weights is None else weights)

    def _weigh(
        self, device: Device, found: Neighbors, factors: Array | None
    ) -> tuple[Array | None, Array | None]:
        """Return each neighbour's weight times its factor, and marks for queries with no voter."""
        xp = device.xp
        if self.may_be_infinite:
            factors = votes.without_infinitely_far(device, found.distances, factors)
        present = found.indices != ABSENT if self.may_be_padded else None
        weights: Array = votes.neighbour_weights(
            device, found.distances, self.weights, self.temperature, factors, present
        )
        if factors is None:
            return weights, None
        if self.may_be_padded and xp.any(has_no_voter := ~xp.any(factors > 0.0, axis=1)):
            weights = xp.where(has_no_voter[:, None], 1.0, weights)  # Their result is overruled.
            return votes.require_weight(device, weights), has_no_voter
        return votes.require_weight(device, weights), None


def _with_label(classes: Array, label: Any) -> Array:
    """Return the classes and then one more label, in the classes' dtype unless it is text."""
    extra = np.array([label])
    if not len(classes):
        return extra
    return np.concatenate(
        [classes, extra if extra.dtype.kind == "U" else extra.astype(classes.dtype)]
    )


class Prediction(NamedTuple):
    """What to search for, and how to reduce the neighbours to a prediction."""

    params: SearchParams
    reduce: Callable[[Targets, Neighbors], tuple[Array, ...]]
    result_bytes: int  # One query's result takes this much.
    is_list: bool = False  # The user gets a list, with an array for each output.
    may_be_nan: bool = False  # A query with no voter gets NaN, of which the user is warned.

    @property
    def query_bytes(self) -> int:
        """The working memory of one query's vote."""
        return 4 * self.result_bytes + 80 * (self.params.k or 0) + 1024


def voting_for(
    model: Model, params: SearchParams, weights: Any, temperature: float, may_pad: bool
) -> tuple[SearchParams, Voting]:
    """Return the search that finds a model's voters, and the rules of their vote.

    A row with a weight of 0 takes none of the k places, so it is masked out of the search. With
    `may_pad`, the call has a filter or a largest distance of its own.
    """
    assert model.targets is not None
    may_be_infinite = model.index.metric.may_be_infinite
    if params.k is None:
        return params, Voting(weights, temperature, True, NONE_WITHIN, may_be_infinite)
    voters = model.targets.voters
    may_be_padded = may_pad or params.has_radius or model.row_ids.count <= params.k
    if voters is not None:
        silent = len(voters) - int(np.count_nonzero(voters))
        may_be_padded |= model.row_ids.count - silent <= params.k
    voting = Voting(weights, temperature, may_be_padded, NONE_ALLOWED, may_be_infinite)
    return params.masked(voters), voting


def outlier_labels(given: Any, targets: Targets) -> list[Any] | None:
    """Check a user's `outlier_label`, and return each output's label for a query with no voter."""
    classes = targets.classes or []
    if given is None:
        return None
    if targets.sparse_labels:
        if np.ndim(given) or given != 0:
            raise ValueError("With a sparse y, outlier_label can only be 0, which gives no labels.")
        return []
    if isinstance(given, str) and given == "most_frequent":
        if not all(map(len, classes)):  # A model with no rows has no classes.
            return None
        return [c[t.argmax()] for c, t in zip(classes, targets.tallies(False), strict=True)]
    labels = list(given) if np.ndim(given) else [given] * len(classes)
    if len(labels) != len(classes):
        raise ValueError(f"outlier_label has {len(labels)} labels; pass one for each output.")
    for label, known in zip(labels, classes, strict=True):
        if np.ndim(label) or (len(known) and not _can_hold(known.dtype, label)):
            raise TypeError(
                f"outlier_label={label!r} does not suit labels of {known.dtype}; use that type."
            )
    return labels


def _can_hold(dtype: np.dtype[Any], label: Any) -> bool:
    """Return whether an array of labels of that dtype can hold `label` unchanged."""
    if dtype.kind == "O" or isinstance(label, str) or dtype.kind == "U":
        return dtype.kind == "O" or isinstance(label, str) == (dtype.kind == "U")
    return bool(np.array(label).astype(dtype) == label)


def predicting_labels(model: Model, params: SearchParams, voting: Voting) -> Prediction:
    """Return the Prediction of each query's label, for the result of `voting_for`."""
    assert model.targets is not None
    label_bytes = sum(8 + classes.itemsize for classes in model.targets.classes or [])
    return Prediction(params, voting.labels, label_bytes)
