"""The options that scan only a few principal components of the rows."""

from copy import replace

from ..engines.host.arithmetic import PRODUCTS
from ..screens import integer, portable
from ..screens.components import (
    MOST_COMPONENTS,
    PROJECTION_RATES,
    Components,
    is_worth_projecting,
    probe_components,
    projection_cost,
)
from ..screens.options import ComponentChoice, Cost, PlanOption, Problem, ScreenInput
from ..screens.profile import Profile
from ..screens.projection import ProjectedSpace
from ..screens.screen import Screen

# Rows with fewer features than this are never projected.
NARROWEST_PROJECTED = 32
# A job must take this many times as long as finding the components and projecting the rows.
WORTH_COMPONENTS = 5


def worthwhile_components(
    problem: Problem, profile: Profile, rival: PlanOption
) -> Components | None:
    """Find the rows' principal components, or return None if they could not beat `rival`."""
    if not problem.machine.is_cpu or problem.norm != 2 or problem.width < NARROWEST_PROJECTED:
        return None
    if not is_worth_projecting(problem, rival, problem.width // 8, WORTH_COMPONENTS):
        return None
    components = profile.fact(probe_components, MOST_COMPONENTS)
    return components if components.sizes else None


def options_on_components(
    problem: Problem,
    profile: Profile,
    rival: PlanOption,
    components: Components,
    choice: ComponentChoice,
) -> list[PlanOption]:
    """List the scans that can run on the chosen number of components."""
    projected = replace(problem, projection=choice)
    scans = [
        *portable.options(projected),
        *integer.options(projected),
        *integer.probed_options(projected, profile, rival),
    ]
    return [_on_components(problem, scan, components, choice.components) for scan in scans]


def _on_components(
    problem: Problem, scan: PlanOption, components: Components, count: int
) -> PlanOption:
    """Add the projection onto `count` components to a scan's build, cost and name."""

    def build(source: ScreenInput) -> Screen:
        assert scan.build is not None
        basis = components.rotated(count)
        space = ProjectedSpace(source.space, basis, source.rows, source.members, bool(scan.kernels))
        return scan.build(source._replace(space=space))

    # A projection ranks rows poorly, so the refine takes a second round.
    rates = problem.rates(PROJECTION_RATES)
    candidates = min(problem.k * scan.candidates_per_neighbour, problem.references)
    second_round = Cost.of(
        0, rates.round_call, rates.round_query + rates.round_candidate * candidates
    )
    screen_name, comma, rest = scan.name.partition(",")
    return scan._replace(
        name=f"{screen_name} on {count} rotated components{comma}{rest}",
        cost=scan.cost.plus(projection_cost(problem, count)).plus(second_round),
        kernels=(*scan.kernels, PRODUCTS) if scan.kernels else (),
        build=build,
        key=(scan.key, count),
        is_loose=True,
    )
