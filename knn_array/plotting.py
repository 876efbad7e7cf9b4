"""Plots of a classifier's decision regions, and of the choice of k."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np
lazy import matplotlib.colors
lazy import matplotlib.figure
lazy import matplotlib.pyplot
lazy import matplotlib.ticker

from .core.containers import as_narwhals, column_names, is_frame
from .core.inputs import as_matrix, is_missing
from .core.labels import as_labels, encode
from .core.validation import check_k, check_lengths
from .devices.device import HOST, Array
from .devices.origins import on_host

# These colours come from Okabe and Ito's palette and Paul Tol's, which suit colour blindness.
# Markers repeat with another period, so that many classes still differ.
COLOURS = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#CC79A7",
    "#56B4E9",
    "#D55E00",
    "#999933",
    "#000000",
    "#882255",
    "#332288",
    "#888888",
)
MARKERS = "os^DvP*"
# A plot extends beyond the data by this share of its range.
MARGIN = 0.05
# A plot has at most this many cells on a side.
LARGEST_RESOLUTION = 4000
MOST_CLASSES = len(COLOURS) * len(MARKERS)


def require_matplotlib() -> None:
    """Raise an ImportError that gives the remedy, if Matplotlib is missing."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("Plots need Matplotlib: pip install matplotlib.")


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    return matplotlib.pyplot.subplots(layout="constrained")[1]


def _legend(
    ax: Any, handles: list[Any], labels: Sequence[Any], title: Any = None, **style: Any
) -> None:
    """Add a legend whose labels stay text. Matplotlib would hide "_a", and typeset "$a$"."""
    shown = None if title is None else str(title)
    legend = ax.legend(
        handles, ["x"] * len(handles), title=shown, ncols=1 + len(handles) // 15, **style
    )
    legend.get_title().set_parse_math(False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=str(label), parse_math=False)


def _shown_columns(features: Any, names: list[Any] | None, width: int) -> list[int]:
    if features is None and width == 2:
        return [0, 1]
    if features is None or isinstance(features, str) or len(features) != 2 or width < 2:
        raise ValueError(f"X has {width} feature(s); name the two to show with features=(a, b).")
    columns = []
    for feature in features:
        if names is not None and feature in names:
            columns.append(names.index(feature))
        elif isinstance(feature, int | np.integer) and -width <= feature < width:
            columns.append(int(feature) % width)
        else:
            raise ValueError(f"X has no feature {feature!r}; choose from {names or range(width)}.")
    if columns[0] == columns[1]:
        raise ValueError("features names one feature twice; name two different ones.")
    return columns


def _column(X: Any, position: int) -> Array:
    if isinstance(X, np.ndarray):
        return X[:, position]
    return np.asarray(on_host(X[:, position].to_native()))


def _typical(X: Any, position: int) -> Any:
    """Return the median, or the commonest value, at which a hidden feature is held."""
    column = _column(X, position)
    if column.dtype.kind in "iuf":
        return np.nanmedian(column)
    present = column[[not is_missing(it) for it in column]]
    classes, codes = encode(present, HOST)
    return classes.values[np.bincount(codes).argmax()] if len(present) else None


def _edges(values: Array) -> tuple[float, float]:
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    margin = MARGIN * (high - low) or 0.5
    return low - margin, high + margin


def _answered(model: Any, queries: Any) -> Array:
    """Mark the queries that the model can answer. It may have no voter for far ones."""
    last = model.steps[-1][1] if hasattr(model, "steps") else model
    is_bounded = hasattr(last, "radius") or getattr(last, "max_distance", None) is not None
    may_raise = hasattr(last, "row_numbers_") and getattr(last, "outlier_label", 0) is None
    if not (is_bounded and may_raise):
        return np.ones(len(queries), bool)
    rows = model[:-1].transform(queries) if last is not model and len(model) > 1 else queries
    if not hasattr(last, "radius"):
        return np.isfinite(on_host(last.kneighbors(rows, 1).distances)[:, 0])
    return on_host(last.radius_neighbors(rows, count_only=True)) > 0


def _like(X: Any, columns: list[Array]) -> Any:
    """Return the columns as an array, or as a frame of the library that `X` wraps."""
    if isinstance(X, np.ndarray):
        return np.stack(columns, axis=1)
    named = dict(zip(X.columns, columns, strict=True))
    return nw.from_dict(named, backend=X.implementation).to_native()


def plot_decision_boundary(
    model: Any,
    X: Any,
    y: Any,
    *,
    features: Sequence[Any] | None = None,
    ax: Any = None,
    resolution: int = 300,
) -> Any:
    """Colour the plane by a fitted classifier's predictions, draw X on it, and return the Axes.

    With more than two features, `features` names the two to show, by name or position. The
    others are held at their medians. `resolution` is the number of cells on a side. Where a
    radius classifier has no answer, the plane stays blank.

    >>> import knn_array as ka
    >>> X, y = [[0, 0], [1, 1]], ["a", "b"]
    >>> ka.plot_decision_boundary(ka.KNeighborsClassifier(1).fit(X, y), X, y).get_xlabel()
    'feature 0'
    """
    require_matplotlib()
    resolution = check_k(resolution, LARGEST_RESOLUTION, "resolution", "cells allowed on a side")
    names = column_names(X)
    X = as_narwhals(X) if is_frame(X) else on_host(as_matrix(X, "X")[0])
    labels = as_labels(y, "y").reshape(-1)
    width = X.shape[1]
    check_lengths(X.shape[0], len(labels), "y")
    shown = _shown_columns(features, names, width)
    points = [as_matrix(_column(X, j)[:, None], "X")[0][:, 0].astype(np.float64) for j in shown]
    edges = [_edges(values) for values in points]
    centres = [
        low + (np.arange(resolution) + 0.5) * (high - low) / resolution for low, high in edges
    ]
    grid = dict(zip(shown, (axis.ravel() for axis in np.meshgrid(*centres)), strict=True))
    held = {j: _typical(X, j) for j in range(width) if j not in grid}

    predicted, heard = [], []
    for start in range(0, resolution**2, step := max(1024, 2**23 // width)):
        part = {j: values[start : start + step] for j, values in grid.items()}
        size = len(part[shown[0]])
        columns = [part[j] if j in part else np.full(size, held[j]) for j in range(width)]
        heard.append(answered := _answered(model, _like(X, columns)))
        if answered.any():
            queries = _like(X, [column[answered] for column in columns])
            predicted.append(on_host(model.predict(queries)))
    classes, codes = encode(np.concatenate([labels, *predicted]), HOST)
    if len(classes) > MOST_CLASSES:
        raise ValueError(
            f"There are {len(classes)} distinct labels and predictions, and a plot can tell "
            f"{MOST_CLASSES} apart; pass a classifier with fewer classes."
        )

    ax = _axes(ax)
    colours = [COLOURS[i % len(COLOURS)] for i in range(len(classes))]
    tints = 0.65 + 0.35 * matplotlib.colors.to_rgba_array(colours)[:, :3]
    regions = np.ma.masked_all((resolution, resolution), int)
    regions[np.concatenate(heard).reshape(regions.shape)] = codes[len(labels) :]
    ax.imshow(
        regions,
        cmap=matplotlib.colors.ListedColormap(tints),
        vmin=-0.5,
        vmax=len(classes) - 0.5,
        origin="lower",
        extent=(*edges[0], *edges[1]),
        aspect="auto",
        interpolation="nearest",
    )
    area = float(np.clip(6000 / len(labels), 1.5, 28))
    handles = [
        ax.scatter(
            *(values[codes[: len(labels)] == code] for values in points),
            s=area,
            color=colour,
            marker=MARKERS[code % len(MARKERS)],
            edgecolors="white",
            snap=False,
            linewidths=area / 60 * (area > 3),
        )
        for code, colour in enumerate(colours)
    ]
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "markerscale": (36 / area) ** 0.5}
    _legend(ax, handles, classes.values, getattr(y, "name", None) or None, **beside)
    for set_label, j in zip((ax.set_xlabel, ax.set_ylabel), shown, strict=True):
        set_label(str(names[j]) if names else f"feature {j}", parse_math=False)
    return ax


def _described(params: dict[str, Any]) -> str:
    """Describe a candidate's parameters, apart from its k."""
    named = {name: getattr(value, "__name__", value) for name, value in params.items()}
    others = (f", {name}={named[name]}" for name in ("metric", "p", "temperature") if name in named)
    return f"{named['weights']} weights{''.join(others)}"


def plot_k_selection(cv_model: Any, *, ax: Any = None) -> Any:
    """Draw a fitted CV estimator's scores against k, with standard errors. Returns the Axes.

    >>> import knn_array as ka
    >>> model = ka.KNeighborsClassifierCV(cv=2).fit([[0], [1], [5], [6]], [7, 7, 8, 8])
    >>> ka.plot_k_selection(model).get_ylabel()
    'cross-validated accuracy'
    """
    require_matplotlib()
    model = cv_model.steps[-1][1] if hasattr(cv_model, "steps") else cv_model
    if not hasattr(model, "standard_errors_"):
        raise ValueError("Pass a fitted KNeighborsClassifierCV or KNeighborsRegressorCV.")
    ax = _axes(ax)
    results = model.cv_results_
    ks = np.asarray(results["param_n_neighbors"])
    means = results["mean_test_score"]
    weightings = [_described(params) for params in results["params"]]
    handles = []
    labels = []
    for i, weights in enumerate(dict.fromkeys(weightings)):
        rows = np.flatnonzero([given == weights for given in weightings])
        rows = rows[np.argsort(ks[rows])]
        colour = COLOURS[i % len(COLOURS)]
        error = model.standard_errors_[rows]
        handles += ax.plot(
            ks[rows], means[rows], color=colour, marker=MARKERS[i % len(MARKERS)], ms=3
        )
        ax.fill_between(
            ks[rows], means[rows] - error, means[rows] + error, color=colour, alpha=0.2, lw=0
        )
        labels.append(weights)
    best = model.best_index_
    handles += ax.plot(ks[best], means[best], "k*", markersize=12)
    _legend(ax, handles, [*labels, f"chosen: k={ks[best]}"])
    default = "accuracy" if hasattr(model, "classes_") else "R²"
    score = default if model.scoring_ is None else model.scoring_
    ax.set_ylabel(
        f"cross-validated {score if isinstance(score, str) else 'score'}", parse_math=False
    )
    ax.set_xlabel("neighbours, k")
    ax.xaxis.set_major_locator(matplotlib.ticker.MaxNLocator(integer=True))
    return ax


def save_sweep(results: Sequence[dict[str, Any]], path: Any) -> None:
    """Plot queries a second against batch size, for each device in `comparison.compare`."""
    figure = matplotlib.figure.Figure(layout="constrained")
    ax = figure.subplots()
    for i, result in enumerate(results):
        batches, seconds = (
            np.array([p[key] for p in result["sweep"]]) for key in ("batch", "seconds")
        )
        style = {"color": COLOURS[i % len(COLOURS)], "marker": MARKERS[i % len(MARKERS)]}
        ax.loglog(batches, batches / seconds, label=result["device"], **style)
    ax.set(xlabel="queries in a batch", ylabel="queries a second, with transfers")
    ax.legend()
    figure.savefig(path)
