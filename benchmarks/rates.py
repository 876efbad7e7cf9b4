"""python -m benchmarks.rates: measure the planner's rates on this CPU.

Each route is timed on one thread, on random shapes. Costs are linear in the rates, so least
squares fits them all at once, with a weak pull towards today's values for those that the shapes
do not settle. It prints tables to paste beside each screen, under this CPU's family.
"""

import argparse
import timeit

import numpy as np
from scipy.optimize import nnls

from knn_array.core.metrics import resolve_metric
from knn_array.devices.context import Settings, call_context
from knn_array.devices.device import HOST
from knn_array.engines import engine_of
from knn_array.planning import planner
from knn_array.screens import components, costs, integer, portable, tree
from knn_array.screens.options import Problem
from knn_array.search.cache import SegmentCache
from knn_array.search.cascade import Cascade
from knn_array.search.params import SearchParams

from . import synthetic

PULL = 0.15
LEAST = 0.25  # of its scaled value, that a rate may become
UNTIMED = "finding", "finding_value"  # probes, which a build finds already made
MOST_VALUES = 3 * 10**7
LONGEST = 0.5  # seconds; a route expected to take longer is not timed


def tables():
    """Each table of rates, by its full name."""
    modules = costs, components, portable, integer, tree
    return {
        f"{module.__name__}.{name}": value
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, dict) and "default" in value
    }


def best_time(repeats, function, *arguments):
    return min(timeit.repeat(lambda: function(*arguments), number=1, repeat=repeats))


def observations(rng, rates, family):
    """For each route of one random job: (seconds, the share of them that each rate predicts)."""
    ranges = np.log([(300, 4e5), (2, 3000), (1, 4000), (1, 200)])
    count, width, asked, k = np.exp(rng.uniform(*ranges.T)).round().astype(int).tolist()
    count = min(count, MOST_VALUES // width)
    rows = getattr(synthetic, rng.choice(["gaussian", "low_rank"]))(
        rng, count + asked, width
    ).astype("f4")
    cache = SegmentCache(rows[:count], resolve_metric("euclidean", 2, None, width))
    queries = rows[count:]
    profile = cache.profile(lambda most: queries[:most], with_kernels=True)
    # After so many earlier queries, every probe pays.
    shape = count, width, asked, k, cache.engine.machine()
    problem = Problem(
        cache.metric,
        *shape,
        algorithm="tuned",
        metric_kernels=cache.metric_kernels,
        earlier_queries=10**12,
    )
    best = planner.choose(problem, planner.options_by_shape(problem))._replace(
        needs_resolution=True
    )

    def options():
        listed = planner.probe(problem, profile, best, is_long=True)[1]
        return {(option.key, option.kernels): option for option in listed}

    def prices():
        return {
            key: np.array([option.cost.build, problem.call_seconds(option)])
            for key, option in options().items()
        }

    before, shares = prices(), []
    cache.keep_facts(profile)
    for table, field in rates:
        kept = table[family]
        table[family] = kept._replace(**{field: getattr(kept, field) * 1.001})
        after, table[family] = prices(), kept
        shares.append({key: (after.get(key, cost) - cost) * 1000 for key, cost in before.items()})
    params = SearchParams(k, Settings(), total_queries=asked)
    for key, option in options().items():
        if before[key].sum() > LONGEST:
            continue
        cache.engine.load(option.kernels)
        amounts = np.array([share[key] for share in shares])
        if option.build is not None:
            yield best_time(2, option.build, cache.screen_input(k)), amounts[:, 0]
        plan = planner.plan_for(problem, option, [option])._replace(slices=1)
        cascade = Cascade(cache, plan, params, None)
        yield best_time(3, cascade.search, cascade.prepare(queries), params), amounts[:, 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    named, family = tables(), engine_of(HOST).machine().family
    for table in named.values():
        table.setdefault(family, table["default"])
    rates = [(table, field) for table in named.values() for field in table[family]._fields]
    rng = np.random.default_rng(0)
    with call_context(HOST, settings=Settings(n_jobs=1)):
        seen = [
            o for _ in range(parser.parse_args().jobs) for o in observations(rng, rates, family)
        ]
    relative = np.array([amounts / seconds for seconds, amounts in seen])
    typical = 1 / np.median(relative.sum(axis=1))
    pull = PULL / typical * np.eye(len(rates))
    relative[:, [field in UNTIMED for _, field in rates]] = 0
    factors = nnls(
        np.vstack([relative, pull]), np.r_[np.ones(len(seen)), np.full(len(rates), PULL)]
    )[0]
    for name, scales in (
        ("today's rates, scaled", np.full(len(rates), typical)),
        ("the fit", factors),
    ):
        print(f"# Median error of {name}: {np.median(np.abs(relative @ scales - 1)):.0%}")
    factors = iter(np.maximum(factors, LEAST * typical))
    for name, table in named.items():
        fitted = {
            field: float(f"{value * next(factors):.2g}")
            for field, value in table[family]._asdict().items()
        }
        print(f'{name}["{family}"] = {table[family]._replace(**fitted)}')


if __name__ == "__main__":
    main()
