"""A plan is a pure function of the job, the data's profile, the machine and what is built."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from ..core.metrics import Metric
from ..engines.engine import Machine, Needs
from ..screens import costs
from ..screens.catalog import SCREENS
from ..screens.costs import Job
from ..screens.offers import Offer, Situation
from ..screens.profile import REPEAT_ROWS, Blur, Profile, blur_of
from ..screens.spaces import screen_norm
from .short_cuts import guided, projected

# Waking another thread is worth it for a call that takes this many seconds.
WORTH_THREADS = 250e-6
# A job must take this many seconds to be worth probing the data.
WORTH_PROBING = 12e-3
FEWEST_PROBED_ROWS = 256
# With so many pairs, a radius could find enough of them to make any job a long one.
WORTH_COUNTING = 1 << 20
# With fewer queries than this for each thread, threads take slices of the references instead.
QUERIES_PER_THREAD, FEWEST_SLICED_ROWS = 12, 1024
# Above this share of equal pairs, a sample holds enough copies to go by.
REPEATING = 1.5e-4
# Sums of byte products must fit 32 bits, float32 bounds must stay meaningful, and the screens
# number their padded rows in 31 bits.
WIDEST_SCREEN, MOST_SCREENED_ROWS = 1 << 16, 1 << 30
# Off a CPU, pairs times features below which one tile beats a screen's launches.
SMALL_ON_DEVICE = 1 << 16
# So few queries mostly wait for memory there, so a screen must first repay its build.
FEW_ON_DEVICE = 2
# Assumed where the job is too small to look: the rows within a radius, and the dimension.
ASSUMED_WITHIN, ASSUMED_DIMENSION = 32, 64
# Room for a first attempt: so many candidates, and for each neighbour so many more, and so many
# times the surplus. The candidates of a loose space have a long tail.
ROOM, ROOM_PER_NEIGHBOUR, ROOM_PER_SURPLUS, LOOSE_ROOM_PER_SURPLUS = 128, 2, 2.5, 6
# Of one term, where Euclidean is 1: with a division or a branch, with `pow`, and in Python.
EFFORTS = frozendict({"branching": 3.0, "power": 10.0, "callable": 1000.0})


class Task(NamedTuple):
    """One call's search of one index."""

    metric: Metric
    references: int
    width: int
    queries: int
    k: int | None
    radius: float = 0.0  # a typical one, where k is None
    algorithm: str = "auto"
    alike: bool = True  # whether equal queries have equal answers
    exact: Needs = ()  # the engine's kernels for this metric
    filtered: bool = False

    @property
    def copies(self) -> int | None:
        """How many copies of a row can be neighbours, where None is all."""
        return None if self.filtered else self.k


class History(NamedTuple):
    allowance: float = math.inf  # bytes that a screen may keep
    served: int = 0  # queries so far
    built: frozenset[Hashable] = frozenset()
    distinct: int | None = None  # rows left without surplus copies, once copies have been found


class Plan(NamedTuple):
    offer: Offer
    tuned: bool  # whether exact distances use a kernel
    room: int  # candidates allowed for each query at the first attempt
    entries: int  # candidates that take up memory for each query
    slices: int  # of the references, one for each thread
    repeats: bool  # whether to look for copies among the queries
    finds_copies: bool  # among the references, and then to plan again
    wish: tuple[Needs, float] | None  # kernels not at hand, and the seconds that they would save
    estimates: list[tuple[str, float, float]]  # each route's seconds to build, and for this call


def effort_of(metric: Metric) -> float:
    if metric.fold is None:
        return EFFORTS["callable"]
    if not metric.fold.compilable:
        return EFFORTS["power"]
    return 1.0 if metric.norm is not None or metric.form != "dense" else EFFORTS["branching"]


def family_of(metric: Metric, machine: Machine) -> str:
    return machine.family if metric.form == "dense" else metric.form


def situation_of(task: Task, profile: Profile, machine: Machine, history: History) -> Situation:
    metric, size = task.metric, task.queries * task.references * task.width
    job = Job(*task[1:4], task.k or ASSUMED_WITHIN, effort_of(metric), family_of(metric, machine))
    tunable = not (machine.untuned or task.algorithm == "portable" or metric.fold is None)
    small = (
        size < SMALL_ON_DEVICE
        and not machine.is_cpu
        and task.algorithm not in ("portable", "tuned")
    )
    too_large = task.width >= WIDEST_SCREEN or task.references >= MOST_SCREENED_ROWS
    unscreened = small or too_large or metric.form != "dense" or math.isinf(task.radius)
    norm = None if unscreened or metric.norm is None else screen_norm(metric.norm)
    return Situation(
        job, metric, task.algorithm, machine, profile, norm, tunable, task.exact if tunable else (),
        Blur(min(task.width, ASSUMED_DIMENSION)), *history[:3],
    )  # fmt: skip


def _screens(situation: Situation, rival: Offer | None = None) -> list[Offer]:
    offered = (offer for screen in SCREENS for offer in screen.offers(situation, rival))
    return [offer for offer in offered if offer.nbytes <= situation.allowance]


def _direct(situation: Situation) -> list[Offer]:
    job = situation.job
    if not situation.machine.is_cpu:  # A device's kernels are compiled when they are launched.
        return [Offer("direct distances", costs.direct(job, situation.tunable))]
    ways = dict.fromkeys([(), situation.exact])
    return [Offer("direct distances", costs.direct(job, bool(needs)), needs) for needs in ways]


def by_shape(situation: Situation) -> list[Offer]:
    """Off a CPU, direct distances compete with a screen only for a few queries."""
    screens = _screens(situation)
    is_few = situation.tunable and situation.job.queries <= FEW_ON_DEVICE
    if screens and not situation.machine.is_cpu and not is_few:
        return screens
    return _direct(situation) + screens


def _informed(situation: Situation, task: Task, best: Offer, long: bool) -> Situation:
    """With what a first look at the data shows."""
    profile = situation.profile
    if not profile.has_space:
        return situation._replace(norm=None)
    if task.k is None and (long or task.queries * task.references >= WORTH_COUNTING):
        k = ASSUMED_WITHIN // 2 + profile.expected_within(task.radius)
        situation = situation._replace(job=situation.job._replace(k=k))
        if 2 * k > task.references:  # too few are left to screen out
            return situation._replace(norm=None)
    blurred = best.blurred and situation.machine.is_cpu
    return situation._replace(blur=profile.fact(blur_of)) if blurred else situation


def with_short_cuts(situation: Situation, offers: list[Offer]) -> list[Offer]:
    offers = offers + _screens(situation, situation.choose(offers))
    rivals = offers + guided(situation, offers)
    offers = projected(situation, offers, situation.choose(rivals))
    return offers + guided(situation, offers)


def _is_swamped(situation: Situation, task: Task) -> bool:
    """Whether a typical row has so many copies that a first attempt could not hold them."""
    if task.k is None or task.filtered or not situation.machine.is_cpu:
        return False
    share = situation.profile.equal_references
    return share > REPEATING and share * task.references > 2 * ROOM_PER_NEIGHBOUR * task.k + ROOM


def plan(task: Task, profile: Profile, machine: Machine, history: History) -> Plan:
    situation = situation_of(task, profile, machine, history)
    offers = by_shape(situation)
    best, finds_copies = situation.choose(offers), False
    long = situation.seconds(best) > WORTH_PROBING
    if situation.norm is not None and (best.build is not None or long):
        situation = _informed(situation, task, best, long)
        direct = _direct(situation)
        if history.distinct is not None and 2 * history.distinct <= task.references:
            situation = situation._replace(job=situation.job._replace(references=history.distinct))
            offers = direct + _screens(situation)
        else:
            offers = by_shape(situation)
            if situation.norm is not None and long and profile.screened >= FEWEST_PROBED_ROWS:
                offers = with_short_cuts(situation, offers)
        best = situation.choose(offers)
        if long and best.build and history.distinct is None and _is_swamped(situation, task):
            finds_copies = situation.seconds(situation.choose(direct)) > costs.finding_copies(
                situation.job
            )
            best = best if finds_copies else situation.choose(offers := direct)
    return detailed(situation, task, best, offers, long)._replace(finds_copies=finds_copies)


def detailed(
    situation: Situation, task: Task, best: Offer, offers: list[Offer], long: bool
) -> Plan:
    job, machine, profile = situation.job, situation.machine, situation.profile
    threads = 1
    if situation.call_seconds(best) > WORTH_THREADS and task.metric.fold:
        threads = min(machine.threads, max(1, job.references // FEWEST_SLICED_ROWS))
    spare = (LOOSE_ROOM_PER_SURPLUS if best.loose else ROOM_PER_SURPLUS) * best.surplus
    room = int(min(job.k * (ROOM_PER_NEIGHBOUR + spare), 2 * job.references)) + ROOM
    entries = room if task.k is None else job.k if best.build is None else best.held or room
    many = (
        long
        and machine.is_cpu
        and task.alike
        and task.metric.form == "dense"
        and job.queries >= 4 * REPEAT_ROWS
    )
    offers = sorted(offers, key=situation.seconds)
    saving = situation.saving(offers[0], best)
    return Plan(
        best._replace(rescan=None),  # which would keep the queries alive
        tuned=bool(best.needs) if machine.is_cpu else situation.tunable,
        room=room,
        entries=entries,
        slices=threads if job.queries < QUERIES_PER_THREAD * threads else 1,
        repeats=many and profile.equal_queries > REPEATING,
        finds_copies=False,
        wish=(offers[0].needs, saving) if saving > 0 and task.algorithm != "tuned" else None,
        estimates=[
            (o.name, situation.build_seconds(o), situation.call_seconds(o)) for o in (best, *offers)
        ],
    )
