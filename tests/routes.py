"""Force every route, with every mix of short cuts, on data built to hurt, against the oracle.

For a long random run:  python tests/routes.py --minutes 30 --seed 1000 [--device cuda]
"""

import argparse
import collections
import contextlib
import itertools
import re
import time
from unittest import mock

import numpy as np
import oracle
import scipy.sparse
from strategies import EXACT_METRICS, KINDS, rows_of_kind

import knn_array as ka
from knn_array.planning import planner, short_cuts
from knn_array.screens.costs import Cost
from knn_array.screens.integer import guide
from knn_array.screens.profile import blur_of
from knn_array.screens.tensor.offer import byte_offer

SHORT_CUTS = ("repeats", "copies", "slices")


def every_offer(task, profile, machine, history):
    """As for a job so long that every probe pays."""
    machine = machine._replace(would_obtain=lambda needs, saving: True)
    task = task if machine.is_cpu else task._replace(queries=10**5)
    situation = planner.situation_of(task, profile, machine, history)._replace(served=10**12)
    if situation.norm is not None and not profile.has_space:
        situation = situation._replace(norm=None)
    elif situation.norm is not None and machine.is_cpu:
        situation = situation._replace(blur=profile.fact(blur_of))
    offers = planner.by_shape(situation)
    if situation.norm is not None and profile.screened >= 64:
        offers = planner.with_short_cuts(situation, offers)
    if not machine.is_cpu and situation.tunable:
        offers += planner._screens(situation._replace(tunable=False))
        if situation.norm == 2 and any(offer.name == "GPU screen" for offer in offers):
            offers.append(byte_offer(situation, 2.0))
    return situation, offers + planner._direct(situation)


def label(offer):
    return re.sub(r" \d+ rotated", "", offer.name) + (
        "" if offer.needs or offer.has_kernels else ", no kernels"
    )


@contextlib.contextmanager
def forced(choose, short_cuts_taken=()):
    """Every plan takes choose(offers). Yields the plans made."""
    plans = []

    def plan(task, profile, machine, history):
        situation, offers = every_offer(task, profile, machine, history)
        offer = choose(offers)
        made = planner.detailed(situation, task, offer, offers, long=False)
        copies = history.distinct is None and task.k is not None
        plans.append(
            made._replace(
                repeats="repeats" in short_cuts_taken
                and task.alike
                and task.metric.form == "dense",
                finds_copies="copies" in short_cuts_taken and copies,
                slices=2 if "slices" in short_cuts_taken and machine.is_cpu else 1,
                wish=None,
            )
        )
        return plans[-1]

    with (
        mock.patch.object(planner, "plan", plan),
        mock.patch.object(short_cuts, "FEWEST_GUIDED_ROWS", 0),
        mock.patch.object(short_cuts, "_skipping_cost", return_value=Cost.of(0, 0, 1)),
        mock.patch.object(guide, "BLOCK_ROWS", (16, 16)),
    ):
        yield plans


def named(name):
    """For `forced`: the first offer whose name starts so, or else the last of all."""
    return lambda offers: next((o for o in offers if o.name.startswith(name)), offers[-1])


def some_filter(rng, references, queries):
    """A `where`, and who passes it. At times keys go with position, and so crowd a query."""
    keys = rng.integers(0, rng.choice([2, 9, 500]), len(references) + len(queries))
    if rng.random() < 0.5:
        keys = np.sort(keys)[np.argsort(np.argsort(np.concatenate([references, queries])[:, 0]))]
    rows, own, gap = keys[: len(references)], keys[len(references) :, None], keys.max() // 3
    return [
        (rows > gap, np.tile(rows > gap, (len(own), 1))),
        (ka.same(rows, own[:, 0]), rows == own),
        (ka.different(rows, own[:, 0]), rows != own),
        (ka.earlier(rows, own[:, 0]), rows < own),
        (ka.apart(rows, own[:, 0], gap), abs(rows - own) > gap),
    ][rng.integers(5)]


class Case:
    def __init__(self, seed, most_rows, kind=None, metric=None, width=None, sparse=False):
        self.rng = rng = np.random.default_rng(seed)
        self.kind, self.metric = kind or rng.choice(KINDS), metric or str(rng.choice(EXACT_METRICS))
        count, width = (
            int(rng.integers(most_rows // 5, most_rows)),
            width or int(rng.choice([1, 2, 3, 7, 20, 40, 70, 130])),
        )
        rows = rows_of_kind(self.kind, rng, count + 12, width)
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
        self.where, passes = some_filter(rng, self.references, self.queries)
        self.passing = oracle.passing(self.references, self.queries, self.k, passes, self.metric)
        self.counts = (
            np.take_along_axis(passes, self.within[1], 1) & (self.within[0] <= self.radii[:, None])
        ).sum(1)
        self.description = f"seed {seed}: {self.kind}, {count} x {width}, {self.metric}, k={self.k}"

        if sparse:
            self.references, self.queries = map(
                scipy.sparse.csr_array, (self.references, self.queries)
            )

    def fitted(self, device):
        model = ka.KNeighborsClassifier(self.k, metric=self.metric, device=device)
        return model.fit(self.references, np.arange(self.references.shape[0]))

    def labels(self, device):
        seen = []
        with forced(lambda offers: seen.extend(map(label, offers)) or offers[-1]):
            self.fitted(device).explain(self.queries)
            self.fitted(device).explain()
        return list(dict.fromkeys(seen))

    def check(self, device, route, taken):
        def choose(offers):
            matching = [offer for offer in offers if label(offer) == route] or offers[-1:]
            return matching[self.rng.integers(len(matching))]

        with forced(choose, taken) as plans:
            model = self.fitted(device)
            oracle.assert_same(model.kneighbors(self.queries), self.nearest)
            voters = np.nonzero(model.predict_proba(self.queries))[1].reshape(-1, self.k)
            np.testing.assert_array_equal(voters, np.sort(self.nearest[1]))
            searcher = ka.NearestNeighbors(metric=self.metric, device=device).fit(self.references)
            found = searcher.radius_neighbors(self.queries, self.radii)
            oracle.assert_same(model.kneighbors(self.queries, where=self.where), self.passing)
            counts = searcher.radius_neighbors(
                self.queries, self.radii, where=self.where, count_only=True
            )
            np.testing.assert_array_equal(counts, self.counts)
        for ours, theirs in zip(found, self.within, strict=True):
            oracle.assert_same(
                ours,
                (
                    row[near]
                    for row, near in zip(theirs, self.within[0] <= self.radii[:, None], strict=True)
                ),
            )
        return label(plans[0].offer)

    def run(self, device, tally, mixes):
        """Each route, with so many random mixes of the short cuts."""
        every = [c for n in range(5) for c in itertools.combinations(SHORT_CUTS, n)]
        for route in self.labels(device):
            for mix in self.rng.permutation(len(every))[:mixes]:
                try:
                    tally[self.check(device, route, every[mix]), every[mix]] += 1
                except Exception as error:
                    error.add_note(f"{self.description}, by {route} with {every[mix]}")
                    raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    options, tally, failures = parser.parse_args(), collections.Counter(), 0
    deadline, seed = time.monotonic() + 60 * options.minutes, options.seed
    while time.monotonic() < deadline:
        try:
            Case(seed, (300, 2500, 9000)[seed % 3], sparse=seed % 4 == 0).run(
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
