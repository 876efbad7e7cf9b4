"""The text of each parameter and attribute, written once, for every docstring that has it."""

import inspect
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

ROWS = (
    "Rows of numbers: an array of any library, a sparse matrix, a DataFrame, a column of vectors "
    'or a list. With metric="gower", columns may also hold text, categories, times and gaps.'
)
TEXTS = {
    "A": ROWS,
    "B": "More rows, with the same features.",
    "X": ROWS,
    "references": ROWS,
    "queries": "Rows with the same features. None stands for the references, each left out.",
    "values": "Numbers, of any shape.",
    "labels": "Numbers or text.",
    "distances": "Of the same shape as the labels. Equal weights need none.",
    "classes": "The labels that get a column, in order.",
    "k": "How many to find.",
    "largest": "Whether the largest come first.",
    "n_neighbors": "How many neighbours to find.",
    "radius": "The farthest that a neighbour may be, edge included.",
    "count_only": "Whether to keep only each query's number of neighbours.",
    "where": "Which rows may be found: masks and conditions such as same, combined with &.",
    "max_distance": "The farthest that a neighbour may be, edge included. None is no limit.",
    "mode": 'What a graph holds: "connectivity" for ones, or "distance".',
    "symmetric": 'A graph keeps the edges that are "mutual", or that "either" end has. None keeps '
    "each row's own.",
    "include_self": 'Whether a row is its own neighbour. "auto" is true for "connectivity".',
    "options": "The parameters of NearestNeighbors.",
    "weights": '"uniform", "distance" for 1 / d, "softmax", or a function of the distances.',
    "temperature": "Softmax weighs exp(-distance / temperature).",
    "tie_break": 'A tied vote goes to the "smallest" label, or to that of the "nearest" row.',
    "class_weight": '"balanced", a dict from label to weight, or a list with one for each output.',
    "outlier_label": 'For a query with no voter: a label, "most_frequent", or None to raise.',
    "metric": "A name, such as euclidean, cosine, jaccard or gower, or a function of two rows.",
    "p": "The power of the Minkowski metric, above 0.",
    "metric_params": "The metric's own arguments: w, V, VI, ranges or packed.",
    "algorithm": '"auto", "portable" for the Array API core alone, "tuned" to insist on kernels, '
    'or "brute" for no tree. "kd_tree" and "ball_tree" are hints. It never changes an answer.',
    "leaf_size": "Accepted for scikit-learn's sake. The tree sizes its own leaves.",
    "device": (
        '"cpu", "cuda", "cuda:1", "cuda:all" or a list of GPUs, or "auto" for a GPU if one is '
        "usable. None is where the references are."
    ),
    "n_jobs": "Threads. None is every permitted core.",
    "copy": "False borrows X, which must then stay unchanged.",
    "working_memory": "MiB of temporaries for one call. None is 64 a thread, and at least 256.",
    "progress": "Whether a terminal or a notebook is shown a long call's progress, and compiling.",
    "cv": "A number of folds, or any scikit-learn splitter.",
    "scoring": 'A scorer, or a list or dict of them. "top_5_accuracy" works for any count.',
    "refit": "Which of several scorers chooses. None is the first.",
    "one_standard_error": "Whether to choose the largest k within one standard error of the best.",
    "preprocessor": "A transformer, which is fitted inside each fold.",
    "contamination": 'The share of outliers, up to 0.5, or "auto" for factors above 1.5.',
    "novelty": "Whether to score new rows, in place of the fitted ones.",
    "missing_values": "What marks a missing value.",
    "add_indicator": "Whether to add a flag for each feature that had missing values at fit.",
    "keep_empty_features": "Whether features with no value at fit are kept, as zeros.",
    "n_features_in_": "The number of features.",
    "feature_names_in_": "Their names, if X was a DataFrame.",
    "n_samples_fit_": "The number of rows that the model has.",
    "row_numbers_": "Their numbers.",
    "effective_metric_": "The metric's own name.",
    "effective_metric_params_": "Its arguments, with any that were learnt.",
    "classes_": "The labels, sorted.",
    "negative_outlier_factor_": "Of each fitted row: about -1 for an inlier, and lower otherwise.",
    "offset_": "Scores below this are outliers.",
    "cv_results_": "Every candidate's scores, as in GridSearchCV.",
    "standard_errors_": "Of each candidate's mean score.",
    "best_params_": "The chosen candidate.",
    "best_score_": "Its mean score.",
    "best_estimator_": "It, fitted on all the rows.",
}
FEATURES = "n_features_in_", "feature_names_in_"
FITTED = (
    *FEATURES,
    "n_samples_fit_",
    "row_numbers_",
    "effective_metric_",
    "effective_metric_params_",
)


def _section(title: str, entries: Iterable[tuple[str, str]]) -> str:
    indent = " " * 4
    lines = [
        f"{head}\n{textwrap.fill(text, 88, initial_indent=indent, subsequent_indent=indent)}"
        for head, text in entries
    ]
    return "\n".join([title, "-" * len(title), *lines]) if lines else ""


def documented[T: Callable[..., Any]](*attributes: str, **own: str) -> Callable[[T], T]:
    """Put the parameters and `attributes` before a docstring's example. `own` replaces a text."""

    def head(given: inspect.Parameter) -> str:
        required = given.default is given.empty
        return given.name if required else f"{given.name} : default={given.default!r}"

    def complete(thing: T) -> T:
        summary, prompt, example = inspect.cleandoc(thing.__doc__ or "").partition(">>>")
        texts = TEXTS | own
        parameters = inspect.signature(thing).parameters.values()
        sections = (
            summary.strip(),
            _section("Parameters", ((head(given), texts[given.name]) for given in parameters)),
            _section("Attributes", ((name, texts[name]) for name in attributes)),
            f"Examples\n--------\n>>> import knn_array as ka\n{prompt}{example}",
        )
        thing.__doc__ = "\n\n".join(filter(None, sections))
        return thing

    return complete
