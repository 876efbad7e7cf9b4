"""Projection and block skipping, which wrap the offer of any scan that allows them."""

import math
from typing import NamedTuple

import numpy as np

from ..engines.host.products import PRODUCTS
from ..screens import costs
from ..screens.components import (
    GUIDE_COMPONENTS,
    MOST_COMPONENTS,
    Choice,
    Components,
    kth_distances,
)
from ..screens.costs import NS, Cost, Job
from ..screens.offers import Material, Offer, Situation
from ..screens.profile import Profile
from ..screens.projection import ProjectedSpace, sketch_of
from ..screens.protocol import Screen
from ..screens.spaces import Space
from ..screens.tree.screen import BUILDERS


class Projecting(NamedTuple):
    finding: float = 2e6
    finding_value: float = 40  # of the sample
    value: float = 1.2  # of a row
    product: float = 0.025
    call: float = 200e3
    # A projection ranks rows poorly, so their refine takes two rounds.
    rounds_call: float = 100e3
    rounds_query: float = 2500
    rounds_candidate: float = 40


class Skipping(NamedTuple):
    build: float = 1e6
    build_row: float = 100
    call: float = 150e3
    query: float = 1200
    box_row: float = 0.008  # a block's box, for each row in it
    sketch_byte: float = 0.001  # a row's sketch; longer rows make smaller blocks
    sketch_row: float = 0.12  # at most


PROJECTING = {
    "default": Projecting(),
    "avx512": Projecting(940e3, 19, 0.63, 0.012, 110e3, 12e3, 690, 9.7),
}
SKIPPING = {"default": Skipping(), "avx512": Skipping(120e3, 30, 42e3, 1700, 0.0044, 0.0024, 0.22)}
# A query is projected for its codes, and then twice more for its reach.
PROJECTIONS_PER_QUERY = 3
SAMPLED_PER_COMPONENT, MOST_SAMPLED = 8, 768
NARROWEST_PROJECTED, FEWEST_GUIDED_ROWS = 32, 4096
# With this many features or more, a guide works on a sketch of them.
SKETCHED_WIDTH = 24
# A job must be this many times as long as finding components, or a sketch, to look for them.
WORTH_COMPONENTS, WORTH_SKETCH = 5, 3
PROBE_ROWS = BLOCK_ROWS = 512


def _projection(job: Job, kept: int) -> Cost:
    rates = job.rates(PROJECTING)
    row = job.width * (kept * rates.product + rates.value)
    sample = job.width * min(SAMPLED_PER_COMPONENT * kept, MOST_SAMPLED) * rates.finding_value
    return Cost.of(
        rates.finding + sample + job.references * row, rates.call, PROJECTIONS_PER_QUERY * row
    )


def _components(profile: Profile, most: int) -> Components:
    return Components(profile.space, profile.rows, profile.data.directed(), profile.queries, most)


def _choices(profile: Profile, k: int) -> list[Choice]:
    return profile.fact(_components, MOST_COMPONENTS).predict(k)


def _is_worth(situation: Situation, rival: Offer, kept: int, margin: float) -> bool:
    cost = margin * _projection(situation.job, kept).build
    return math.isinf(situation.allowance) and cost < situation.seconds(rival)


def projected(situation: Situation, offers: list[Offer], rival: Offer) -> list[Offer]:
    """These offers, and their scans on principal components, where finding those could pay."""
    job, profile = situation.job, situation.profile
    if not situation.machine.is_cpu or situation.norm != 2 or job.width < NARROWEST_PROJECTED:
        return offers
    if not _is_worth(situation, rival, job.width // 8, WORTH_COMPONENTS):
        return offers
    more, components = [], profile.fact(_components, MOST_COMPONENTS)
    for kept, surplus in profile.fact(_choices, job.k):
        if kept is None:  # what rounding to bytes costs on these rows
            offers = [
                o.rescan(None, surplus) if o.rescan and o.coarse and surplus > o.surplus else o
                for o in offers
            ]
        else:
            scans = (offer.rescan(kept + 1, surplus) for offer in offers if offer.rescan)
            more += [_on_components(job, scan, components, kept) for scan in scans]
    return offers + more


def _on_components(job: Job, scan: Offer, components: Components, kept: int) -> Offer:
    inner, tuned = scan.build, bool(scan.needs)

    def build(material: Material) -> Screen:
        assert inner is not None
        space = ProjectedSpace(material.space, components.rotated(kept), *material[1:3], tuned)
        return inner(material._replace(space=space))

    rates = job.rates(PROJECTING)
    candidates = rates.rounds_candidate * min(job.k * scan.surplus, job.references)
    rounds = Cost.of(0, rates.rounds_call, rates.rounds_query + candidates)
    return scan._replace(
        name=f"{scan.name} on {kept} rotated components", build=build, key=(scan.key, kept),
        cost=scan.cost.plus(_projection(job, kept)).plus(rounds), loose=True, rescan=None,
        needs=(*scan.needs, PRODUCTS) if tuned else (),
    )  # fmt: skip


def _sketch(profile: Profile) -> Space | None:
    """A few coordinates for a guide, if a few say much about these rows."""
    space, few = profile.space, profile.fact(_components, GUIDE_COMPONENTS)
    if not few.most:
        return None
    basis = few.pooled() if space.norm == 1 else few.basis
    return sketch_of(space, basis, profile.rows, profile.data.directed())


def _share_by_sketch(profile: Profile, k: int) -> float:
    """Of the blocks, that a query would visit."""
    space, sketch, queries, sample = (
        profile.space,
        profile.fact(_sketch),
        profile.queries,
        profile.sample(PROBE_ROWS),
    )
    assert sketch is not None
    near = np.sort(profile.data.measure().dense(queries, sample), axis=1)[:, [1, 15]]
    near = np.column_stack([space.reach(column, queries) for column in near.T]) + 1e-20
    kth = kth_distances(near, k * len(sample) / len(profile.rows), space.width)[0]
    stretch, slack = sketch.allowance(queries)
    gaps = sketch.coordinates(queries, True)[:, None] - sketch.coordinates(sample, False)
    passing = np.linalg.norm(gaps, sketch.norm, axis=2) <= (1.1 * stretch * kth + slack)[:, None]
    return math.sqrt(passing.mean() + 1e-3)  # one row that passes opens its whole block


def _share_by_shape(job: Job) -> float:
    """The same if every feature matters. Large blocks soon cover all there is."""
    excess = math.exp(0.55 * (costs.log_visits(job, BLOCK_ROWS) - math.log(job.references)))
    return excess / (excess + 2.2)


def guided(situation: Situation, offers: list[Offer]) -> list[Offer]:
    """The scans among these offers, made to skip far blocks, where that could pay."""
    job, profile = situation.job, situation.profile
    scans = [offer for offer in offers if offer.skippable]
    unwanted = situation.algorithm == "brute" or situation.allowance < math.inf
    if unwanted or not scans or job.references < FEWEST_GUIDED_ROWS:
        return []
    if job.width < SKETCHED_WIDTH:
        return [_skipping(job, scan, profile.space, _share_by_shape(job)) for scan in scans]
    rival = situation.choose(offers)
    ideal = min(situation.seconds(o._replace(cost=_skipping_cost(job, o, 0, True))) for o in scans)
    worth = ideal < situation.seconds(rival) and _is_worth(situation, rival, 0, WORTH_SKETCH)
    if not (worth and (sketch := profile.fact(_sketch))):
        return []
    return [_skipping(job, scan, sketch, profile.fact(_share_by_sketch, job.k)) for scan in scans]


def _skipping_cost(job: Job, scan: Offer, share: float, sketched: bool) -> Cost:
    assert scan.skippable is not None
    rates, (row_bytes, whole_pass) = job.rates(SKIPPING), scan.skippable
    row = min(rates.sketch_row, rates.box_row + row_bytes * rates.sketch_byte * sketched)
    tests = rates.query + job.references * row - (1 - share) * whole_pass / NS
    cost = scan.cost.plus(
        Cost.of(rates.build + job.references * rates.build_row, rates.call, tests)
    )
    return cost.plus(_projection(job, GUIDE_COMPONENTS)) if sketched else cost


def _skipping(job: Job, scan: Offer, guide: Space, share: float) -> Offer:
    inner = scan.build

    def build(material: Material) -> Screen:
        assert inner is not None
        return inner(material._replace(guide=guide))

    return scan._replace(
        name=f"{scan.name}, skipping far blocks", build=build, key=(scan.key, "guided"),
        cost=_skipping_cost(job, scan, share, guide.loose),
        needs=(*scan.needs, *BUILDERS, *[PRODUCTS] * guide.loose),
        rescan=None, skippable=None,
    )  # fmt: skip
