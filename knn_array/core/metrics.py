"""The metrics: for each name, its fold, how rows are prepared, and the geometry screens see."""

import functools
import math
import sys
from collections.abc import Callable, Mapping
from copy import replace
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ..devices.context import FlagCheck, all_true
from ..devices.device import HOST, Array, device_of, is_sparse
from .folds import Fold, fold_named
from .inputs import SKIP_NAN, as_numbers, as_weights
from .validation import NAN_IN_ROWS, check_number, check_option, check_values, has_kind

ALIASES = frozendict(
    {
        "l2": "euclidean",
        "l1": "manhattan",
        "cityblock": "manhattan",
        "infinity": "chebyshev",
        "p": "minkowski",
        "matching": "hamming",
        "sokalmichener": "rogerstanimoto",
    }
)
# These metrics count features.
BOOLEAN = "hamming", "jaccard", "dice", "rogerstanimoto", "russellrao", "sokalsneath", "yule"
# Rows of zeros and ones can be measured as bits under these metrics.
BIT_METRICS = *BOOLEAN, "tanimoto"


@dataclass(frozen=True, eq=False)
class Metric:
    """A distance, bound to its parameters.

    Screens may assume that it equals `unit * r ** exponent`, up to rounding, where r is the
    weighted `norm`-norm of the difference between two prepared rows. `lift` names a change of
    coordinates that comes first. With no `norm`, there is no screen.
    """

    name: str
    fold: Fold | None = None
    norm: float | None = None
    exponent: float = 1.0
    unit: float = 1.0
    weights: Array | None = None
    ranges: Array | None = None  # A Gower term is a gap over its feature's range, or else 0 or 1.
    lift: Literal["inner_product", "sphere", "binary"] | None = None
    normalise: Literal["length", "mean_and_length"] | None = None
    transform: Array | None = None  # Rows are multiplied by the transpose of this.
    root: float | None = None  # The fold's result is raised to the power 1 / root.
    function: Callable[[Array, Array], float] | None = None
    layout: Literal["dense", "sparse", "bits"] = "dense"  # The rows are stored like this.
    bits: int = 0  # A row in the layout "bits" has this many.
    packed: bool = False  # The user's rows are packed as bits too.
    word_bytes: int = 1  # Each column of the user's packed rows holds this many bytes.
    _limits: dict[int, float] = field(default_factory=dict, init=False)

    @property
    def allows_nan(self) -> bool:
        return self.name in SKIP_NAN or self.function is not None

    @property
    def parameters(self) -> Array | None:
        """The fold's numbers for each feature, with shape (parameters, features)."""
        given = [it for it in (self.weights, self.ranges) if it is not None]
        return np.stack(given) if given else None

    @property
    def counts_bits(self) -> bool:
        """Whether rows of zeros and ones can be measured as bits."""
        return self.name in BIT_METRICS and self.weights is None

    @property
    def may_be_infinite(self) -> bool:
        """Whether two rows can be infinitely far apart, as rows with nothing in common are."""
        return self.allows_nan

    @property
    def folds(self) -> list[Fold]:
        """The folds that prepare rows and that measure them."""
        folds = [] if self.fold is None or self.layout == "bits" else [self.fold]
        if self.normalise is not None and self.layout != "sparse":
            folds.append(fold_named("euclidean"))
        if self.normalise == "mean_and_length" or self.transform is not None:
            folds.append(fold_named("inner_product"))
        return folds

    @property
    def needs_dense_rows(self) -> bool:
        """Whether a feature that is 0 in both rows still takes work."""
        rewrites = self.transform is not None or self.lift == "sphere" or self.packed
        is_centred = self.normalise == "mean_and_length"
        return self.fold is None or not self.fold.suits_sparse or rewrites or is_centred

    def on_bits(self, bits: int) -> Metric:
        return replace(self, layout="bits", bits=bits, norm=None, lift=None)

    def for_references(self, rows: Array) -> Metric:
        """Return the metric for these references. Packed unsigned integers count every bit."""
        if not (self.packed and has_kind(rows, "unsigned integer")):
            return self
        word_bytes = _integer_bits(rows) // 8
        return replace(self, word_bytes=word_bytes, bits=self.bits * word_bytes)

    def coordinates(self, width: int) -> int:
        """Return the number of coordinates that a row has in the metric's space."""
        return (
            width + (self.lift in ("inner_product", "sphere"))
            if self.transform is None
            else len(self.transform)
        )

    def check(self, rows: Array, name: str, check_flags: FlagCheck = all_true) -> None:
        """Refuse a block of rows whose distances would be meaningless."""
        limit = self.limit(rows.shape[1])
        sparse = is_sparse(rows)
        if sparse and (self.packed or self.lift == "sphere"):
            rows = rows.toarray()
            sparse = False
        values = rows.data if sparse else rows
        check_values(values, name, limit, self.allows_nan, check_flags, NAN_IN_ROWS)
        if self.packed:
            _check_words(rows, name, 8 * self.word_bytes)
        elif self.name == "tanimoto" and not _is_non_negative(values, check_flags):
            raise ValueError(
                f"{name} has negative values, but tanimoto compares counts or weights; make them "
                '0 or more, or use metric="jaccard" or "cosine".'
            )
        if self.lift == "sphere" and rows.shape[0]:
            device = device_of(rows)
            peaks = HOST.put(device.xp.max(device.xp.abs(device.widen(rows)), axis=0))
            if np.any(peaks > np.array([math.pi / 2, 2 * math.pi]) * (1 + 1e-3)):
                raise ValueError(
                    f"{name} reaches {peaks[0]:.4g} and {peaks[1]:.4g}, but haversine takes the "
                    "latitude and then the longitude, in radians; convert degrees with np.radians, "
                    "and check the column order."
                )

    def limit(self, width: int) -> float:
        """Return the largest magnitude at which no sum over `width` features can overflow."""
        if width not in self._limits:
            self._limits[width] = self._limit(width)
        return self._limits[width]

    def _limit(self, width: int) -> float:
        if self.ranges is not None:
            return sys.float_info.max / 2
        if self.name in (*BOOLEAN, "precomputed") or self.function is not None:
            return sys.float_info.max
        power = self.norm or (2 if self.allows_nan else 1)
        heaviest = 1.0 if self.weights is None else max(1.0, float(self.weights.max()))
        power = 1.0 if math.isinf(power) else power
        # Below p=1 the root, not the sum, is what can overflow.
        limit = (1e308 ** min(power, 1.0) / width / heaviest) ** (1 / power) / 2
        if self.transform is not None:
            limit /= max(1.0, float(np.abs(self.transform).sum(axis=1).max()))
        return float(limit)


def _integer_bits(values: Array) -> int:
    xp = np if isinstance(values.dtype, np.dtype) else device_of(values).xp
    return int(xp.iinfo(values.dtype).bits)


def _is_non_negative(values: Array, check_flags: FlagCheck = all_true) -> bool:
    if has_kind(values, "bool") or has_kind(values, "unsigned integer"):
        return True
    device = device_of(values)
    return check_flags(device.xp.all(device.widen(values) >= 0.0))


def _check_words(rows: Array, name: str, bits: int) -> None:
    """Refuse packed rows whose values are not integers that fit in so many bits."""
    if not has_kind(rows, "integral"):
        raise ValueError(
            f"{name} must hold integers for packed=True; pass np.packbits(X, axis=1), or for a "
            "list of 64-bit hashes, np.array(X, dtype=np.uint64)."
        )
    device = device_of(rows)
    own_bits = _integer_bits(rows)
    if own_bits == bits or (
        _is_non_negative(rows) and device.xp.all(device.widen(rows) < 2.0**bits)
    ):
        return
    raise ValueError(
        f"{name} has values outside 0 to {2**bits - 1}, which packed=True expects here. Pass "
        f"np.packbits(X, axis=1), or for {own_bits}-bit hashes, pass both the references and the "
        f"queries as np.asarray(X).view(np.uint{own_bits})."
    )


def _vector(value: Any, name: str, width: int) -> Array:
    vector = np.array(as_weights(value, name))
    if vector.shape != (width,):
        raise ValueError(f"{name} has shape {vector.shape}; pass one for each of {width} features.")
    return vector


def _minkowski(width: int, p: Any = 2, w: Any = None) -> Metric:
    p = check_number(p, "p")
    special = {1.0: "manhattan", 2.0: "euclidean", math.inf: "chebyshev"}.get(p)
    fold = special or f"power_{p!r}"
    root = None if special else p
    if w is None:
        return Metric(special or "minkowski", fold_named(fold), p, root=root)
    w = _vector(w, "w", width)
    weights = np.sign(w) if math.isinf(p) else w
    return Metric("minkowski", fold_named(f"weighted_{fold}"), p, weights=weights, root=root)


def _seuclidean(width: int, V: Any = None) -> Metric:
    if V is None:
        raise ValueError('seuclidean needs variances: pass metric_params={"V": X.var(axis=0)}.')
    given = HOST.widen(HOST.put(as_numbers(V, "V")[0]))
    ignored = given == np.inf
    variances = _vector(np.where(ignored, 1.0, given), "V", width)
    if variances.min() < 1e-290:
        raise ValueError("V has a variance of 0; drop the constant columns.")
    weights = np.where(ignored, 0.0, 1 / variances)
    return replace(_minkowski(width, 2, weights), name="seuclidean")


def _mahalanobis(width: int, V: Any = None, VI: Any = None) -> Metric:
    if V is None and VI is None:
        raise ValueError('mahalanobis needs a covariance: pass metric_params={"V": np.cov(X.T)}.')
    if V is not None and VI is not None:
        raise ValueError("metric_params has both V and VI; pass one of them.")
    name = "V" if VI is None else "VI"
    matrix = np.atleast_2d(HOST.widen(HOST.put(as_numbers(V if VI is None else VI, name)[0])))
    if matrix.shape != (width, width):
        raise ValueError(f"{name} has shape {matrix.shape}; pass a {width} x {width} matrix.")
    check_values(matrix, name, 1e150)
    matrix = (matrix + matrix.T) / 2
    transform = whitening(matrix, name) if VI is None else cholesky(matrix, name)[0]
    if VI is None and len(transform) < width:
        raise not_positive_definite(name)
    transform = transform if len(transform) else np.zeros((1, width))
    return Metric("mahalanobis", fold_named("euclidean"), 2.0, transform=transform)


def _haversine(width: int) -> Metric:
    if width != 2:
        raise ValueError(f"haversine got {width} columns; pass latitude and longitude in radians.")
    return Metric("haversine", fold_named("euclidean"), 2.0, lift="sphere")


def _boolean(name: str, width: int, packed: Any = False) -> Metric:
    check_option(packed, "packed", (True, False))
    metric = Metric(name, fold_named(name))
    if packed:
        return replace(metric.on_bits(8 * width), packed=True)
    return replace(metric, norm=2.0, lift="binary") if name == "hamming" else metric


def _feature_weights(w: Any, width: int) -> Array:
    """Check the weights of a mean over the features. With None, they are equal."""
    weights = np.ones(width) if w is None else _vector(w, "w", width)
    if not weights.any():
        raise ValueError("w is all zero; give some feature a weight above zero.")
    return weights


def _gower(width: int, w: Any = None, ranges: Any = None) -> Metric:
    weights, ranges = _feature_weights(w, width), _vector(ranges, "ranges", width)
    return Metric("gower", fold_named("gower"), weights=weights, ranges=ranges)


def _hamming(width: int, packed: Any = False, w: Any = None) -> Metric:
    """With weights, it is the Gower distance of categories that are never missing."""
    if w is None:
        return _boolean("hamming", width, packed)
    if packed:
        raise ValueError("Packed rows take no weights; unpack them with np.unpackbits.")
    return replace(_gower(width, w, np.zeros(width)), name="hamming")


def _nan_euclidean(width: int, w: Any = None) -> Metric:
    if w is None:
        return Metric("nan_euclidean", fold_named("nan_euclidean"))
    fold = fold_named("weighted_nan_euclidean")
    return Metric("nan_euclidean", fold, weights=_feature_weights(w, width))


def _plain(name: str, fold: str | None = None, **geometry: Any) -> Callable[[int], Metric]:
    metric = Metric(name, fold_named(fold or name), **geometry)
    return lambda width: metric


_ANGULAR: frozendict[str, Any] = frozendict(
    {"fold": "cosine", "norm": 2.0, "exponent": 2.0, "unit": 0.5}
)
_METRICS: frozendict[str, tuple[Callable[..., Metric], tuple[str, ...]]] = frozendict(
    {
        "minkowski": (_minkowski, ("p", "w")),
        "euclidean": (_plain("euclidean", norm=2.0), ()),
        "sqeuclidean": (_plain("sqeuclidean", norm=2.0, exponent=2.0), ()),
        "manhattan": (_plain("manhattan", norm=1.0), ()),
        "chebyshev": (_plain("chebyshev", norm=math.inf), ()),
        "cosine": (_plain("cosine", normalise="length", **_ANGULAR), ()),
        "correlation": (_plain("correlation", normalise="mean_and_length", **_ANGULAR), ()),
        "inner_product": (_plain("inner_product", norm=2.0, lift="inner_product"), ()),
        "seuclidean": (_seuclidean, ("V",)),
        "mahalanobis": (_mahalanobis, ("V", "VI")),
        **{name: (functools.partial(_boolean, name), ("packed",)) for name in BIT_METRICS},
        "canberra": (_plain("canberra"), ()),
        "braycurtis": (_plain("braycurtis"), ()),
        "hamming": (_hamming, ("packed", "w")),
        "nan_euclidean": (_nan_euclidean, ("w",)),
        "gower": (_gower, ("w", "ranges")),
        "haversine": (_haversine, ()),
        "precomputed": (lambda width: Metric("precomputed"), ()),
    }
)
METRIC_NAMES = (*_METRICS, *ALIASES)


def asks_for_packed(params: Any) -> bool:
    """Return whether unchecked `metric_params` say that the rows are packed bits."""
    return isinstance(params, Mapping) and bool(params.get("packed"))


def with_named_features(params: Any, columns: list[Any] | None) -> Any:
    """Return unchecked `metric_params`, with lists in place of any values by column name.

    A column that is not named has a weight of 1, and a range of None, which is to be learnt.
    """
    for name, default in ("w", 1.0), ("ranges", None):
        given: Any = params.get(name) if isinstance(params, Mapping) else None
        named = dict(given.items()) if hasattr(given, "items") else {}
        # A pandas Series is read in order, unless both it and the columns have names.
        has_names = columns and any(isinstance(it, str) for it in named)
        if not (has_names or isinstance(given, Mapping)):
            continue
        if columns is None:
            raise ValueError(
                f"{name} names columns, but the rows have no names; pass a list, or keep the "
                'names, as with set_output(transform="pandas").'
            )
        if unknown := [it for it in named if it not in columns]:
            raise ValueError(f"{name} names {unknown}; choose from the columns, {columns}.")
        params = {**params, name: [named.get(it, default) for it in columns]}
    return params


def unused_p(metric: Any, p: Any, params: Mapping[str, Any] | None) -> str | None:
    """Return the reason why a `p` that is not the default would have no effect, or None."""
    name = ALIASES.get(metric, metric) if isinstance(metric, str) else metric
    if name == "minkowski":
        used = params.get("p", p) if isinstance(params, Mapping) else p
        reason = f"metric_params has p={used!r}; pass p once"
    else:
        used = math.inf if name == "chebyshev" else 1 if name == "manhattan" else 2
        reason = f'metric={metric!r} takes none; use metric="minkowski", or leave p out'
    return None if p in (None, 2, used) else f"p={p!r} has no effect, since {reason}."


def resolve_metric(metric: Any, p: Any, params: Mapping[str, Any] | None, width: int) -> Metric:
    """Check a user's metric, p and metric_params, and return the Metric for rows of `width`."""
    if not (params is None or isinstance(params, Mapping)):
        raise TypeError(f"metric_params={params!r} is not a dict; pass a dict or None.")
    params = dict(params or {})
    if type(metric).__name__.endswith(("Distance", "Distance32", "Distance64")) and not callable(
        metric
    ):
        raise TypeError(
            f"metric is scikit-learn's {type(metric).__name__}; pass the name that you gave to "
            "DistanceMetric.get_metric, and its arguments as metric_params."
        )
    if callable(metric):
        return Metric("callable", function=lambda a, b: metric(a, b, **params))
    check_option(metric, "metric", METRIC_NAMES)
    build, accepted = _METRICS[ALIASES.get(metric, metric)]
    for name in params:
        if name not in accepted:
            takes = ", ".join(accepted) or "none"
            raise ValueError(f"metric_params has {name!r}, but {metric} takes {takes}; remove it.")
    if "p" in accepted:
        params.setdefault("p", p)
    return build(width, **params)


# Rounding may leave this share of a dependent column's own diagonal.
OWN_NOISE = 1e-13
# Rounding may leave this share of the largest diagonal anywhere in a pseudo-inverse.
SHARED_NOISE = 1e-8


def not_positive_definite(name: str) -> ValueError:
    """Return the error for a matrix, called `name`, that is not positive definite."""
    return ValueError(
        f"{name} is not positive definite; drop dependent columns, add to its diagonal, or pass "
        'metric_params={"VI": np.linalg.pinv(V)}.'
    )


def cholesky(matrix: Array, name: str) -> tuple[Array, list[int]]:
    """Return R with R.T @ R equal to the matrix, in as many rows as its rank, and their pivots.

    It takes elementwise steps, because the last bits of LAPACK's change with the machine.
    """
    rest = matrix.copy()
    rows = list[Array]()
    pivots = list[int]()
    noise = OWN_NOISE * len(matrix) * np.abs(matrix.diagonal())
    open_columns = np.ones(len(matrix), bool)
    while (open_columns := open_columns & (rest.diagonal() > noise)).any():
        j = int(np.argmax(np.where(open_columns, rest.diagonal(), 0.0)))
        # No entry of a semidefinite matrix exceeds its largest diagonal, unless both are noise.
        column = np.where(np.abs(rest[j]) <= 2 * rest[j, j], rest[j], 0.0)
        column[pivots] = 0.0
        rows.append(column / math.sqrt(rest[j, j]))
        rest -= rows[-1][:, None] * rows[-1]
        pivots.append(j)
        open_columns[j] = False
    if np.abs(rest).max() > SHARED_NOISE * np.abs(matrix.diagonal()).max():
        raise not_positive_definite(name)
    return np.reshape(rows, (len(rows), len(matrix))), pivots


def whitening(covariance: Array, name: str) -> Array:
    """Return rows that make features uncorrelated, with variance 1. Dependent ones are left out."""
    rows, pivots = cholesky(covariance, name)
    lower = rows[:, pivots].T
    inverse = np.eye(len(covariance))[pivots]
    for j in range(len(pivots)):
        inverse[j] /= lower[j, j]
        inverse[j + 1 :] -= lower[j + 1 :, j, None] * inverse[j]
    return inverse
