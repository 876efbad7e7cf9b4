"""python -m benchmarks.rates: measure the planner's rates on this CPU.

Each route is timed on one thread, on random shapes. Costs are linear in the rates, so least
squares fits them all at once, with a weak pull towards today's values for those that the shapes
do not settle. It prints tables to paste beside each screen, under this CPU's family.
"""

import argparse
import importlib
import pkgutil
import time

import numpy as np
from scipy.optimize import nnls

import knn_array
from knn_array.core.metrics import resolve_metric
from knn_array.devices.boundary import Boundary
from knn_array.devices.places import HOST
from knn_array.planning import planner
from knn_array.screens.profile import Profile
from knn_array.search.cascade import Cascade
from knn_array.search.index import Index
from knn_array.search.request import Want

from . import synthetic

PULL = 0.15
LEAST = 0.25  # of its scaled value, that a rate may become
UNTIMED = "finding", "finding_value"  # probes, which a build finds already made
MOST_VALUES = 3 * 10**7
LONGEST = 0.5  # seconds; a route expected to take longer is not timed


def tables():
    """Each table of rates, by its full name."""
    found = {}
    for module in pkgutil.walk_packages(knn_array.__path__, "knn_array."):
        if module.name.endswith((".offer", ".costs", ".short_cuts")):
            for name, value in vars(importlib.import_module(module.name)).items():
                if isinstance(value, dict) and "default" in value:
                    found[f"{module.name}.{name}"] = value
    return found


def timed(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def observations(rng, rates, family):
    """For each route of one random job: (seconds, the share of them that each rate predicts)."""
    ranges = np.log([(300, 4e5), (2, 3000), (1, 4000), (1, 200)])
    count, width, asked, k = np.exp(rng.uniform(*ranges.T)).round().astype(int).tolist()
    count = min(count, MOST_VALUES // width)
    rows = getattr(synthetic, rng.choice(["gaussian", "low_rank"]))(
        rng, count + asked, width
    ).astype("f4")
    index, queries = Index(rows[:count], resolve_metric("euclidean", 2, None, width)), rows[count:]
    task = planner.Task(index.metric, count, width, asked, k, algorithm="tuned", exact=index.exact)
    profile = Profile(index, lambda most: queries[:most], index.facts)
    situation = planner.situation_of(
        task, profile, index.engine.machine(), planner.History(served=10**12)
    )
    situation = situation._replace(blur=profile.fact(planner.blur_of))

    def offers():
        return planner.with_short_cuts(situation, planner.by_shape(situation))

    def costs():
        return {
            (o.key, o.needs): np.array([o.cost.build, situation.call_seconds(o)]) for o in offers()
        }

    before, shares = costs(), []
    for table, field in rates:
        kept = table[family]
        table[family] = kept._replace(**{field: getattr(kept, field) * 1.001})
        after, table[family] = costs(), kept
        shares.append({key: (after.get(key, cost) - cost) * 1000 for key, cost in before.items()})
    for offer in {(o.key, o.needs): o for o in offers()}.values():
        if before[offer.key, offer.needs].sum() > LONGEST:
            continue
        index.engine.obtain(offer.needs)
        plan = planner.detailed(situation, task, offer, [offer], long=False)._replace(slices=1)
        amounts = np.array([share[offer.key, offer.needs] for share in shares])
        if offer.build is not None:
            yield (
                min(timed(lambda it=offer: it.build(index.material(k))) for _ in range(2)),
                amounts[:, 0],
            )
        cascade = Cascade(index, plan, Want(k), 1 << 28)
        yield min(timed(lambda it=cascade: it.search(queries)) for _ in range(3)), amounts[:, 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    named, family = tables(), knn_array.engines.engine_of(HOST).machine().family
    for table in named.values():
        table.setdefault(family, table["default"])
    rates = [(table, field) for table in named.values() for field in table[family]._fields]
    rng = np.random.default_rng(0)
    with Boundary(HOST, n_jobs=1):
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
