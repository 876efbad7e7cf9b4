"""List the ways to search a segment, and choose one."""

import math
from copy import replace
from typing import Any, NamedTuple

from ..core.folds import common_folds
from ..devices.device import HOST
from ..engines import engine_of
from ..engines.engine import Kernels
from ..engines.host.arithmetic import PRODUCTS
from ..screens import bits, costs, gpu, integer, portable, sparse, tree
from ..screens.components import predict_candidates
from ..screens.options import PlanOption, Problem
from ..screens.profile import DUPLICATE_SAMPLE, Profile, probe_resolution
from ..screens.tree import uncompiled
from .projections import options_on_components, worthwhile_components

# Each of these modules has `options(problem)`, which needs only the problem's shape.
SCREENS: tuple[Any, ...] = portable, integer, tree, uncompiled, gpu, sparse, bits
# These also have `probed_options(problem, profile, rival)`. They probe the data only if the
# result could beat `rival`, the best option so far.
PROBING_SCREENS: tuple[Any, ...] = tree, gpu, integer

# No screen answers a call in fewer seconds than this, so a shorter job prices none.
FASTEST_SCREEN = 50e-6
# A job must take this many seconds to be worth probing the data.
WORTH_PROBING = 12e-3
# With fewer rows than this, the dearer probes are not made.
FEWEST_PROBED_ROWS = 256
# With so many pairs, a radius could find enough of them to make any job a long one.
WORTH_COUNTING = 1 << 20
# Until they have been counted, this many rows are assumed to be within a radius.
ASSUMED_WITHIN = 32
# Waking another thread is worth it for a call that takes this many seconds.
WORTH_THREADS = 250e-6
# With fewer queries than this for each thread, threads take slices of the references instead.
QUERIES_PER_THREAD = 12
# A thread's slice has at least this many rows.
FEWEST_SLICED_ROWS = 1024
# If more than this share of a sample's pairs are equal, the rows count as duplicated.
DUPLICATED_SHARE = 1.5e-4
# Off a CPU, this few queries mostly wait for memory, so a screen must first repay its build.
FEW_ON_DEVICE = 2
# A first attempt has capacity for at least this many candidates.
BASE_CAPACITY = 128
# It has this many more for each neighbour.
CAPACITY_PER_NEIGHBOUR = 2
# It also has this many times the candidates expected.
CAPACITY_MARGIN = 2.5
# In a projection a few queries have far more candidates, so it gets this margin instead.
LOOSE_CAPACITY_MARGIN = 6
# An explanation lists this many routes after the chosen one.
OTHER_ROUTES = 3


class Plan(NamedTuple):
    """The chosen option, and how to run it."""

    option: PlanOption
    uses_kernels: bool  # A kernel computes the exact distances.
    capacity: int  # A first attempt may return this many candidates for each query.
    entries: int  # This many candidates take up memory for each query.
    slices: int  # The references are cut into this many slices, one for each thread.
    merges_equal_queries: bool
    finds_duplicates: bool  # The segment must find its duplicate rows, and then plan again.
    missing: tuple[Kernels, float] | None  # These absent kernels would save so many seconds.
    # These are the name, seconds to build and seconds to search of the chosen option, and then of
    # every option, cheapest first.
    estimates: list[tuple[str, float, float]]
    suits_other_rows: bool = False  # Nothing in the plan was made from the rows.


def plan(problem: Problem, profile: Profile, options: list[PlanOption]) -> Plan:
    """Plan a search. `options` come from `options_by_shape`, and probes may add to them."""
    best = choose(problem, options)
    is_long = problem.seconds(best) > WORTH_PROBING
    finds_duplicates = False
    if best.build is not None or (is_long and problem.norm is not None):
        problem, options = probe(problem, profile, best, is_long)
        best = choose(problem, options)
        if is_long and best.build is not None and _is_swamped_by_duplicates(problem, profile):
            direct = _direct_options(problem)
            best_direct = choose(problem, direct)
            finds_duplicates = problem.seconds(best_direct) > costs.finding_duplicates(problem)
            if not finds_duplicates:
                best, options = best_direct, direct
    return plan_for(problem, best, options)._replace(
        finds_duplicates=finds_duplicates,
        merges_equal_queries=is_long and _has_equal_queries(problem, profile),
        suits_other_rows=not is_long,
    )


def choose(problem: Problem, options: list[PlanOption]) -> PlanOption:
    """Return the cheapest option, counting any wait for its kernels that this call would repay."""
    ready = choose_ready(problem, options)
    if problem.algorithm == "tuned":
        return ready
    if ready is min(options, key=problem.seconds):
        return ready
    machine = problem.machine
    worthwhile = [it for it in options if machine.would_load(it.kernels, problem.saving(it, ready))]
    return min(
        worthwhile,
        key=lambda it: problem.seconds(it) / machine.threads + machine.compile_seconds(it.kernels),
    )


def choose_ready(problem: Problem, options: list[PlanOption]) -> PlanOption:
    """Return the cheapest option whose kernels need no wait for the compiler.

    With algorithm="tuned", it instead prefers the options that use kernels, ready or not.
    """
    would_load = problem.machine.would_load
    if problem.algorithm == "tuned":
        usable = [option for option in options if would_load(option.kernels, math.inf)]
        return min(usable, key=lambda it: (not it.has_kernels, not it.kernels, problem.seconds(it)))
    return next(it for it in sorted(options, key=problem.seconds) if would_load(it.kernels, 0.0))


def options_by_shape(problem: Problem) -> list[PlanOption]:
    """List the options that can be priced without looking at the data."""
    direct = _direct_options(problem)
    is_tiny = problem.call_seconds(direct[0]) < FASTEST_SCREEN
    if is_tiny and problem.machine.is_cpu and problem.algorithm != "tuned":
        return direct
    screens = _screen_options(problem)
    # Off a CPU, direct distances compete with a screen only for a few queries.
    is_few = problem.may_use_kernels and problem.queries <= FEW_ON_DEVICE
    if screens and not problem.machine.is_cpu and not is_few:
        return screens
    return direct + screens


def _direct_options(problem: Problem) -> list[PlanOption]:
    """List the ways to measure every pair: without the metric's kernels, and then with them."""
    if not problem.machine.is_cpu:  # A GPU's kernels are compiled when they are launched.
        return [PlanOption("direct distances", costs.direct(problem, problem.may_use_kernels))]
    return [
        PlanOption("direct distances", costs.direct(problem, bool(kernels)), kernels)
        for kernels in dict.fromkeys([(), problem.exact_kernels])
    ]


def _screen_options(problem: Problem) -> list[PlanOption]:
    """List each screen's options for the problem's shape, without any that take too much memory."""
    options = (option for screen in SCREENS for option in screen.options(problem))
    return [option for option in options if option.nbytes <= problem.max_screen_bytes]


def probe(
    problem: Problem, profile: Profile, best: PlanOption, is_long: bool
) -> tuple[Problem, list[PlanOption]]:
    """Look at the data, and return the problem and its options as they then stand.

    `best` is the best option by shape. Only a long job gets the dearer probes.
    """
    problem = _with_cheap_probes(problem, profile, best, is_long)
    distinct = problem.distinct_references
    if problem.norm is not None and distinct is not None and 2 * distinct <= problem.references:
        # A screen leaves the duplicates out, but direct distances measure them.
        smaller = replace(problem, references=distinct)
        return smaller, _direct_options(problem) + _screen_options(smaller)
    if problem.norm is None or not is_long or profile.screened < FEWEST_PROBED_ROWS:
        return problem, options_by_shape(problem)
    if problem.machine.is_cpu and problem.radius is None:
        problem = replace(problem, refused_nearer=profile.refused_nearer())
    options = _probed_options(problem, profile)
    components = worthwhile_components(problem, profile, choose(problem, options))
    if components is None:
        return problem, options
    fewest_byte_candidates, choices = profile.fact(predict_candidates, problem.k)
    resolution = problem.resolution._replace(fewest_byte_candidates=fewest_byte_candidates)
    problem = replace(problem, probed_resolution=resolution)
    options = _probed_options(problem, profile)
    rival = choose(problem, options)
    for choice in choices:
        options += options_on_components(problem, profile, rival, components, choice)
    return problem, options


def _with_cheap_probes(
    problem: Problem, profile: Profile, best: PlanOption, is_long: bool
) -> Problem:
    """Return the problem with `is_screenable` and `probed_resolution` set from small samples.

    In a radius search, `k` may become the number of neighbours expected.
    """
    if problem.norm is None:
        return problem if profile.screened else replace(problem, is_screenable=False)
    if profile.space is None:
        return replace(problem, is_screenable=False)
    has_many_pairs = problem.queries * problem.references >= WORTH_COUNTING
    if problem.radius is not None and (is_long or has_many_pairs):
        expected = ASSUMED_WITHIN // 2 + profile.expected_within(problem.radius)
        # With most rows inside the radius, too few are left to screen out.
        is_screenable = 2 * expected <= problem.references or problem.can_count_boxes
        problem = replace(problem, k=expected, is_screenable=is_screenable)
    if best.needs_resolution and problem.machine.is_cpu and problem.is_screenable:
        return replace(problem, probed_resolution=profile.fact(probe_resolution))
    return problem


def _probed_options(problem: Problem, profile: Profile) -> list[PlanOption]:
    """List the options by shape, and those that the screens find by probing the data."""
    options = options_by_shape(problem)
    for screen in PROBING_SCREENS:
        probed = screen.probed_options(problem, profile, choose(problem, options))
        options += [option for option in probed if option.nbytes <= problem.max_screen_bytes]
    return options


def _is_swamped_by_duplicates(problem: Problem, profile: Profile) -> bool:
    """Return whether a typical row has more copies than a first attempt could hold."""
    is_plain = problem.radius is None and problem.metric.layout == "dense"
    if not is_plain or not problem.machine.is_cpu or problem.distinct_references is not None:
        return False
    share = profile.equal_references
    capacity = 2 * CAPACITY_PER_NEIGHBOUR * problem.k + BASE_CAPACITY
    return share > DUPLICATED_SHARE and share * problem.references > capacity


def _has_equal_queries(problem: Problem, profile: Profile) -> bool:
    """Return whether enough queries are equal that each distinct one should be searched once."""
    return (
        problem.machine.is_cpu
        and problem.equal_queries_agree
        and problem.metric.layout == "dense"
        and problem.queries >= 4 * DUPLICATE_SAMPLE
        and profile.equal_queries > DUPLICATED_SHARE
    )


def missing_kernels(
    problem: Problem, best: PlanOption, options: list[PlanOption]
) -> tuple[Kernels, float] | None:
    """Return the kernels of an option cheaper than `best`, and the seconds that it would save."""
    would_load = problem.machine.would_load
    by_time = sorted(options, key=problem.seconds)
    cheapest = next(it for it in by_time if it is best or would_load(it.kernels, math.inf))
    saving = problem.saving(cheapest, best)
    return (cheapest.kernels, saving) if saving > 0 and problem.algorithm != "tuned" else None


def plan_for(problem: Problem, best: PlanOption, options: list[PlanOption]) -> Plan:
    """Work out the capacity, threads and fallbacks with which the option `best` is to run."""
    threads = 1
    if problem.call_seconds(best) > WORTH_THREADS and problem.metric.fold is not None:
        threads = min(problem.machine.threads, max(1, problem.references // FEWEST_SLICED_ROWS))

    margin = LOOSE_CAPACITY_MARGIN if best.is_loose else CAPACITY_MARGIN
    per_neighbour = CAPACITY_PER_NEIGHBOUR + margin * best.candidates_per_neighbour
    capacity = int(min(problem.k * per_neighbour, 2 * problem.references)) + BASE_CAPACITY
    if best.counts or (problem.only_counts and best.build is None):
        entries = capacity = BASE_CAPACITY
    elif problem.radius is not None:
        entries = capacity
    elif best.build is None:
        entries = problem.k
    else:
        entries = best.most_candidates or capacity

    fallbacks = best.fallbacks
    if problem.norm == 2:
        fallbacks += (
            (portable.IN_FLOAT32, portable.IN_FLOAT64) if best.is_coarse else (portable.IN_FLOAT64,)
        )

    return Plan(
        option=best._replace(fallbacks=fallbacks),
        uses_kernels=bool(best.kernels) if problem.machine.is_cpu else problem.may_use_kernels,
        capacity=capacity,
        entries=entries,
        slices=threads if problem.queries < QUERIES_PER_THREAD * threads else 1,
        merges_equal_queries=False,
        finds_duplicates=False,
        missing=missing_kernels(problem, best, options),
        estimates=[
            (option.name, problem.build_seconds(option), problem.call_seconds(option))
            for option in (best, *sorted(options, key=problem.seconds))
        ],
    )


def describe(plan: Plan, is_cpu: bool) -> str:
    """Put a plan into plain English, with its route's name before the first colon."""
    (name, build_seconds, call_seconds), *others = plan.estimates
    means = "compiled kernels" if plan.uses_kernels else "Array API calls"
    first = f"{name}: with {means}, this call should take about {duration(call_seconds)}"
    if is_cpu:
        first += " of one core"
    if build_seconds:
        first += f", after {duration(build_seconds)} to build the screen"
    sentences = [f"{first}."]
    if plan.finds_duplicates:
        sentences.append("Many references are equal, so it first sets their extra copies aside.")
    if plan.merges_equal_queries:
        sentences.append("Equal queries are searched once.")
    if plan.missing is not None:
        sentences.append(
            f"With kernels it would take the {others[0][0]}. This process loads or compiles them "
            "only once they would repay the wait."
        )
    totals: dict[str, float] = {}
    for other, *seconds in others:
        if other != name and len(totals) < OTHER_ROUTES:
            totals.setdefault(other, sum(seconds))
    if totals:
        listed = "; ".join(f"{other}, {duration(seconds)}" for other, seconds in totals.items())
        sentences.append(f"The other routes, building included: {listed}.")
    return " ".join(sentences)


def duration(seconds: float) -> str:
    """Format a time with its unit."""
    if seconds < 0.1:
        return f"{1e3 * seconds:.2g} ms"
    return f"{seconds:.2g} s" if seconds < 100 else f"{seconds:,.0f} s"


def every_kernel() -> Kernels:
    """List every kernel that this CPU may need, in an order in which they can be compiled.

    The exact distances come first, because the screens' self-tests use them.
    """
    engine = engine_of(HOST)
    kernels = [
        *engine.exact_kernels(common_folds(), "dense"),
        *engine.exact_kernels([it for it in common_folds() if it.suits_sparse], "sparse"),
        PRODUCTS,
        *(kernel for screen in (integer, tree, sparse, bits) for kernel in screen.all_kernels()),
    ]
    return tuple(dict.fromkeys(kernels))
