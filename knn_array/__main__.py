"""Classify one job on the CPU and on each GPU, and compare times and answers."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .comparison import Job, available_devices, compare, made_up_job
from .core.inputs import as_matrix
from .core.validation import check_k
from .devices.device import HOST, Array
from .engines import engine_of
from .engines.engine import KernelError
from .engines.host import cache
from .engines.host.kernel import require_loader
from .planning.planner import every_kernel
from .plotting import require_matplotlib, save_sweep

# The built-in job has this many references, features and queries.
BUILT_IN = (100_000, 64, 5_000)
COLUMNS = frozendict(
    {
        "device": ("device", "{}"),
        "first_call": ("first call, s", "{:.3f}"),
        "warm_with_transfers": ("warm with transfers, s", "{:.4f}"),
        "warm_on_device": ("without, s", "{:.4f}"),
        "queries_per_second": ("queries/s", "{:,.0f}"),
        "accuracy": ("accuracy", "{:.4f}"),
        "identical": ("identical to cpu", "{}"),
        "route": ("route", "{}"),
    }
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m knn_array", description=__doc__)
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group()
    sizes = ("REFERENCES", "FEATURES", "QUERIES")
    source.add_argument(
        "--shape", nargs=3, type=int, default=BUILT_IN, metavar=sizes, help="of made-up data"
    )
    source.add_argument("--references", type=Path, metavar="NPY", help="your own rows")
    source.add_argument("--compile", action="store_true", help="only build the CPU's kernels")
    add("--queries", type=Path, metavar="NPY", help="default: the references, each left out")
    add("--labels", type=Path, metavar="NPY", help="of the references; default: all the same")
    add("--truth", type=Path, metavar="NPY", help="labels of the queries, for the accuracy")
    add("-k", type=int, default=10)
    add("--metric", default="euclidean")
    add("--sweep", action="store_true", help="also time batches of 1, 4, 16, ... queries")
    add("--output", type=Path, metavar="NPY", help="save the predicted labels")
    add("--json", type=Path, help="save the times")
    add("--plot", type=Path, help="save a plot of the sweep; implies --sweep")
    return parser


def _read(path: Path | None) -> Array | None:
    if path is None:
        return None
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # A damaged header can raise any error of Python's parser.
        raise ValueError(
            f"{path} is not a .npy file of numbers or text; write it with numpy.save ({error})."
        ) from error


def _check_outputs(options: argparse.Namespace) -> None:
    taken = {flag: getattr(options, flag) for flag in ("references", "queries", "labels", "truth")}
    for flag in ("output", "json", "plot"):
        if (path := getattr(options, flag)) is None:
            continue
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(
                f"--{flag} {path} cannot be written; name a file in an existing folder."
            )
        for other, used in taken.items():
            both = used and path.exists() and used.exists()
            if used and (path.samefile(used) if both else path.resolve() == used.resolve()):
                raise ValueError(f"--{flag} would overwrite --{other} {used}; name another file.")
        taken[flag] = path


def _job(options: argparse.Namespace) -> Job:
    if options.references is None:
        if options.queries or options.labels or options.truth:
            raise ValueError("--queries, --labels and --truth need --references.")
        return made_up_job(*(check_k(size, name="--shape") for size in options.shape))
    if options.output and options.labels is None:
        raise ValueError("--output saves predicted labels, so it needs --labels.")
    references = np.array(as_matrix(_read(options.references), "--references")[0])
    queries = as_matrix(_read(options.queries or options.references), "--queries")[0]
    labels = _read(options.labels)
    truth = _read(options.truth)
    if truth is not None and truth.size != len(queries):
        raise ValueError(
            f"--truth has {truth.size} labels; give one for each of {len(queries)} queries."
        )
    labels = np.zeros(len(references), int) if labels is None else labels
    truth = None if truth is None else truth.ravel()
    return Job(references, labels, queries, truth, left_out=options.queries is None)


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        )


def _report(results: list[dict[str, Any]]) -> None:
    rows = [
        [
            "-" if result[key] is None else form.format(result[key])
            for key, (_, form) in COLUMNS.items()
        ]
        for result in results
    ]
    _print_table([[title for title, _ in COLUMNS.values()], *rows])
    if not results[0]["sweep"]:
        return
    print("\nMilliseconds for a batch, with transfers:")
    table = [["batch", *(result["device"] for result in results), "fastest"]]
    for points in zip(*(result["sweep"] for result in results), strict=True):
        seconds = [point["seconds"] for point in points]
        fastest = results[seconds.index(min(seconds))]["device"]
        table.append([f"{points[0]['batch']:,}", *(f"{1e3 * s:.3f}" for s in seconds), fastest])
    _print_table(table)


def _compile() -> int:
    kernels = every_kernel()
    print(f"Compiling those of {len(kernels)} kernels that are not in the cache.", flush=True)
    require_loader()
    for kernel in kernels:
        cache.forget_refusal(kernel.name)
    engine_of(HOST).load(kernels)
    print(f"They are ready, in {cache.writable_folder()}.")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        if options.compile:
            return _compile()
        _check_outputs(options)
        if options.plot:
            require_matplotlib()
        job = _job(options)
        (devices, no_gpu) = available_devices()
        rows, width = job.references.shape
        print(f"{rows:,} references, {width} features, {len(job.queries):,} queries, k={options.k}")
        if no_gpu:
            print(f"No GPU, so only the CPU is timed. {no_gpu}")
        print(
            "The first call includes fitting, and may precede the compiled kernels.\n", flush=True
        )
        sweep = options.sweep or options.plot is not None
        results, predicted = compare(
            job, devices, sweep, n_neighbors=options.k, metric=options.metric
        )
        _report(results)
        if options.output:
            with options.output.open("wb") as file:  # Given a path, NumPy might add a suffix.
                np.save(file, predicted, allow_pickle=False)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
        if options.plot:
            save_sweep(results, options.plot)
    except (ValueError, TypeError, OSError, ImportError, MemoryError, KernelError) as error:
        parser.exit(2, f"error: {error}\n")
    return int(any(result["identical"] is False for result in results))


if __name__ == "__main__":
    sys.exit(main())
