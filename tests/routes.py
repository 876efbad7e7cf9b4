"""Force every route, with every mix of short cuts, on data built to hurt, against the oracle.

For a long random run:  python tests/routes.py --minutes 30 --seed 1000 [--device cuda]
"""

import argparse
import collections
import contextlib
import functools
import itertools
import math
import operator
import re
import threading
import time
from copy import replace
from unittest import mock

import numpy as np
import oracle
import scipy.sparse
from strategies import EXACT_METRICS, KINDS, rows_of_kind

import knn_array as ka
from knn_array.core.conditions import Exclusion, parts_of
from knn_array.planning import planner
from knn_array.planning.filters import FilterPlan
from knn_array.screens.options import Cost, PlanOption
from knn_array.screens.profile import Profile

SHORT_CUTS = ("equal queries", "duplicates", "slices")
# Each way to serve a filter has the most passing rows that are measured, and the size of a bucket.
FILTER_WAYS = {
    "every row": (0, 0),
    "the rows that pass": (math.inf, 0),
    "every row, or the few that pass": (30, 0),
    "large buckets": (0, 256),
    "small buckets, or the few that pass": (3, 32),
}
# With these limits, a small job gets every option that a large one could.
LIMITS = {
    "planning.planner.FASTEST_SCREEN": 0,
    "planning.planner.FEWEST_PROBED_ROWS": 64,
    "planning.planner.FEW_ON_DEVICE": math.inf,
    "screens.options.SMALL_ON_DEVICE": 0,
    "screens.integer.FEWEST_PRUNED_ROWS": 0,
    "screens.integer.pruning.BLOCK_ROWS": (16, 16),
    "screens.gpu.NARROWEST_IN_BYTES": 0,
    "screens.gpu.MOST_BYTE_CANDIDATES": 10_000,
}


class _EveryName:
    def __contains__(self, name):
        return True


EVERY_NAME = _EveryName()


class RouteNotOfferedError(AssertionError):
    """A test asked for a route that the planner does not list for its job."""


def label(option):
    has_kernels = option.kernels or option.has_kernels
    return re.sub(r" \d+ rotated", "", option.name) + ("" if has_kernels else ", no kernels")


@contextlib.contextmanager
def forced(choose, short_cuts=()):
    """Make every plan take choose(options), from the planner's own options. Yield the plans."""
    plans = []
    lock = threading.Lock()  # Buckets are planned in several threads.
    endless = PlanOption(
        "a rival that any probe could beat", Cost(0, math.inf, 0), needs_resolution=True
    )

    def plan(problem, profile, options):
        problem = replace(problem, machine=problem.machine._replace(available=EVERY_NAME))
        with lock, mock.patch.object(planner, "choose", return_value=endless):
            # With no known count of distinct rows, duplicates do not cut the list short.
            whole = replace(problem, distinct_references=None)
            probed, options = planner.probe(whole, profile, endless, is_long=True)
        may_merge = problem.equal_queries_agree and problem.metric.layout == "dense"
        may_find = problem.distinct_references is None and problem.radius is None
        plans.append(
            planner.plan_for(probed, choose(options), options)._replace(
                merges_equal_queries="equal queries" in short_cuts and may_merge,
                finds_duplicates="duplicates" in short_cuts and may_find,
                slices=2 if "slices" in short_cuts and problem.machine.is_cpu else 1,
                missing=None,
            )
        )
        return plans[-1]

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(planner, "plan", plan))
        # A radius is never so wide that the planner would refuse to screen it.
        patches.enter_context(mock.patch.object(planner, "ASSUMED_WITHIN", 2))
        patches.enter_context(mock.patch.object(Profile, "expected_within", return_value=0))
        for name, value in LIMITS.items():
            patches.enter_context(mock.patch(f"knn_array.{name}", value))
        yield plans


def named(name):
    """For `forced`: take the first option whose name starts so, and fail if there is none."""

    def choose(options):
        for option in options:
            if option.name.startswith(name):
                return option
        raise RouteNotOfferedError(f"{name} is not among {[option.name for option in options]}")

    return choose


@contextlib.contextmanager
def filtered_by(way):
    """Make every filter with a condition for each query take one of the FILTER_WAYS."""
    most_measured, bucket_rows = FILTER_WAYS[way]

    def plan_filter(problem, options, *_):
        plan = planner.plan_for(problem, options[0], options)._replace(slices=2)
        takes_every_row = not bucket_rows and most_measured < math.inf
        return FilterPlan(most_measured, bucket_rows, None if takes_every_row else plan)

    with mock.patch("knn_array.search.filtered.plan_filter", plan_filter):
        yield


def some_condition(rng, references, queries, nearest):
    """A `where`, and who passes it. At times keys go with position, and so crowd a query."""
    keys = rng.integers(0, rng.choice([2, 9, 500]), len(references) + len(queries))
    if rng.random() < 0.5:
        keys = np.sort(keys)[np.argsort(np.argsort(np.concatenate([references, queries])[:, 0]))]
    rows, own, gap = keys[: len(references)], keys[len(references) :, None], keys.max() // 3
    seen = rng.random((len(own), len(rows))) < rng.choice([0, 0.01, 0.9], (len(own), 1))
    np.put_along_axis(seen, nearest[:, ::2], True, axis=1)
    return [
        (rows > gap, np.tile(rows > gap, (len(own), 1))),
        (ka.same(rows, own[:, 0]), rows == own),
        (ka.different(rows, own[:, 0]), rows != own),
        (ka.earlier(rows, own[:, 0]), rows < own),
        (ka.later(rows, own[:, 0]), rows > own),
        (ka.between(rows, own[:, 0] - gap, own[:, 0] + 1), (rows >= own - gap) & (rows <= own)),
        (ka.apart(rows, own[:, 0], gap), abs(rows - own) > gap),
        (ka.excluding(list(map(np.flatnonzero, seen))), ~seen),
    ][rng.integers(8)]


def some_filter(rng, *arguments):
    """One to three conditions together, and who passes them all."""
    conditions = [some_condition(rng, *arguments) for _ in range(rng.choice([1, 1, 2, 3]))]
    return [functools.reduce(operator.and_, parts) for parts in zip(*conditions, strict=True)]


def cut(found, radii):
    """The oracle's neighbours, with those beyond each query's radius as padding."""
    is_near = found[0] <= radii[:, None]
    return np.where(is_near, found[0], np.inf), np.where(is_near, found[1], oracle.NO_ROW)


class Case:
    def __init__(self, seed, most_rows, kind=None, metric=None, width=None, sparse=False):
        self.rng = rng = np.random.default_rng(seed)
        self.kind, self.metric = kind or rng.choice(KINDS), metric or str(rng.choice(EXACT_METRICS))
        count, width = (
            int(rng.integers(most_rows // 5, most_rows)),
            width or int(rng.choice([1, 2, 3, 7, 20, 40, 70, 130])),
        )
        rows = rows_of_kind(self.kind, rng, count + 12, width)
        if self.metric == "gower":  # Every row keeps its first feature, so that all can vote.
            is_gap = rng.random(rows.shape) < rng.choice([0, 0.1, 0.6])
            is_gap[:, 0] = is_gap[:3] = False
            rows = np.where(is_gap, np.nan, rows)
        if sparse:  # some rows are empty, some columns full, and most of the rest is 0
            rows = np.hstack(
                [
                    rows * (rng.random(rows.shape) < np.where(np.arange(width) < 2, 1, 0.15)),
                    np.zeros((len(rows), 40 + width), rows.dtype),
                ]
            )
            rows[rng.random(len(rows)) < rng.choice([0, 0.3])] = 0
        self.references, self.queries = rows[:count], rows[[0, 1, 1, *range(count, count + 12)]]
        self.k = int(np.exp(rng.uniform(0, np.log(count // 8))))
        self.nearest = oracle.kneighbors(self.references, self.queries, self.k, self.metric)
        self.radii = self.nearest[0][:, -1]
        self.within = oracle.ranked(
            oracle.distances(self.queries, self.references, self.metric), count
        )
        self.where, passes = some_filter(rng, self.references, self.queries, self.nearest[1])
        self.excludes = any(isinstance(it, Exclusion) for it in parts_of(self.where))
        self.passing = oracle.passing(self.references, self.queries, self.k, passes, self.metric)
        # Some of these are a neighbour's own distance, and some leave no neighbour.
        self.max_distances = rng.permuted(self.nearest[0], axis=1)[:, 0]
        self.max_distances[::4] = np.nextafter(
            self.nearest[0][::4, 0], np.minimum(0, 2 * self.nearest[0][::4, 0])
        )
        self.counts = (
            np.take_along_axis(passes, self.within[1], 1) & (self.within[0] <= self.radii[:, None])
        ).sum(1)
        self.description = f"seed {seed}: {self.kind}, {count} x {width}, {self.metric}, k={self.k}"

        if sparse:
            self.references, self.queries = map(
                scipy.sparse.csr_array, (self.references, self.queries)
            )

    def searches(self, device, algorithm):
        """Return functions that each run one kind of search on a new model, and check it."""
        options = {"metric": self.metric, "device": device, "algorithm": algorithm}
        count = self.references.shape[0]

        def model():
            return ka.NearestNeighbors(self.k, **options).fit(self.references)

        def nearest():
            fitted = ka.KNeighborsClassifier(self.k, **options).fit(
                self.references, np.arange(count)
            )
            oracle.assert_same(fitted.kneighbors(self.queries), self.nearest)
            found = fitted.kneighbors(self.queries, max_distance=self.max_distances)
            oracle.assert_same(found, cut(self.nearest, self.max_distances))
            voters = np.nonzero(fitted.predict_proba(self.queries))[1].reshape(-1, self.k)
            np.testing.assert_array_equal(voters, np.sort(self.nearest[1]))

        def filtered():
            search = functools.partial(model().kneighbors, self.queries, where=self.where)
            oracle.assert_same(search(), self.passing)
            oracle.assert_same(search(max_distance=self.radii), cut(self.passing, self.radii))

        def within():
            found = model().radius_neighbors(self.queries, self.radii)
            is_near = self.within[0] <= self.radii[:, None]
            for ours, theirs in zip(found, self.within, strict=True):
                oracle.assert_same(ours, map(np.extract, is_near, theirs))

        def counted():
            counts = model().radius_neighbors(
                self.queries, self.radii, where=self.where, count_only=True
            )
            np.testing.assert_array_equal(counts, self.counts)

        def all_counted():
            # Wide radii take in whole boxes, and each has a row on its edge.
            radii = self.within[0][range(15), self.rng.integers(0, count, 15)]
            counts = model().radius_neighbors(self.queries, radii, count_only=True)
            np.testing.assert_array_equal(counts, (self.within[0] <= radii[:, None]).sum(1))

        return nearest, filtered, within, counted, all_counted

    def check(self, search, route, short_cuts, way):
        def choose(options):
            matching = [option for option in options if label(option) == route]
            if not matching and ("buckets" in way or self.excludes):
                return options[0]  # Fewer rows, or a larger k, are offered fewer routes.
            if not matching:
                raise RouteNotOfferedError(f"{route} is not among {list(map(label, options))}")
            return matching[self.rng.integers(len(matching))]

        try:
            with forced(choose, short_cuts), filtered_by(way):
                search()
        except Exception as error:
            error.add_note(
                f"{self.description}: {search.__name__} by {route} with {short_cuts}, {way}"
            )
            raise

    def run(self, device, tally, mixes):
        """Run each search by each route that is offered for it, with so many mixes."""
        every_mix = [mix for n in range(4) for mix in itertools.combinations(SHORT_CUTS, n)]
        # A GPU with kernels lists the portable screen only when it is asked to.
        for algorithm in ("auto", "portable") if device == "cuda" else ("auto",):
            for search in self.searches(device, algorithm):
                routes = routes_of(search)
                if search.__name__ == "all_counted":  # The other routes count what they list.
                    routes = [it for it in routes if it.startswith(("direct", "k-d"))]
                for route in routes:
                    for mix in self.rng.permutation(len(every_mix))[:mixes]:
                        self.check(search, route, every_mix[mix], "every row")
                        tally[route, every_mix[mix]] += 1
                if routes and search.__name__ in ("filtered", "counted"):
                    for way in list(FILTER_WAYS)[1:]:
                        mix = every_mix[self.rng.integers(len(every_mix))]
                        self.check(search, self.rng.choice(routes), mix, way)


def routes_of(search):
    """Return the labels of the options that the planner lists for a search, without running it."""
    labels = []

    class ListedError(Exception):
        pass

    def stop(options):
        labels.extend(map(label, options))
        raise ListedError

    with forced(stop), filtered_by("every row"), contextlib.suppress(ListedError):
        search()
    return list(dict.fromkeys(labels))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    options, tally, failures = parser.parse_args(), collections.Counter(), 0
    deadline, seed = time.monotonic() + 60 * options.minutes, options.seed
    while time.monotonic() < deadline:
        try:
            metric = "gower" if seed % 8 == 1 else None
            Case(seed, (300, 2500, 9000)[seed % 3], metric=metric, sparse=seed % 4 == 0).run(
                options.device, tally, 2
            )
        except Exception as error:
            failures += 1
            print(repr(error)[:200], *getattr(error, "__notes__", [seed]), flush=True)
        seed += 1
    by_route = collections.Counter()
    for (route, _), count in tally.items():
        by_route[route] += count
    print(*(f"{count:8,} {route}" for route, count in sorted(by_route.items())), sep="\n")
    print(f"{seed - options.seed:,} data sets, {tally.total():,} cases, {failures} failures")
    return bool(failures)


if __name__ == "__main__":
    raise SystemExit(main())
