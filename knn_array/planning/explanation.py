"""A plan in plain English."""

from .planner import Plan

OTHERS = 3  # routes that are listed after the chosen one


def _time(seconds: float) -> str:
    return (
        f"{seconds:.2g} s"
        if 0.1 <= seconds < 100
        else f"{seconds:,.0f} s"
        if seconds >= 100
        else f"{1e3 * seconds:.2g} ms"
    )


def explained(plan: Plan, is_cpu: bool) -> str:
    (name, build, call), *others = plan.estimates
    means = "compiled kernels" if plan.tuned else "Array API calls"
    sentences = [
        f"{name}: with {means}, this call should take about {_time(call)}{' of one core' * is_cpu}"
    ]
    sentences[0] += f", after {_time(build)} to build the screen." if build else "."
    if plan.finds_copies:
        sentences.append("Many references are equal, so it first sets their surplus copies aside.")
    if plan.repeats:
        sentences.append("Equal queries are searched once.")
    if plan.wish is not None:
        sentences.append(
            f"It would take the {others[0][0]} with kernels that this process loads, or compiles, "
            "only once they would repay the wait."
        )
    totals: dict[str, float] = {}
    for other, *seconds in others:
        if other != name and len(totals) < OTHERS:
            totals.setdefault(other, sum(seconds))
    if totals:
        listed = "; ".join(f"{other}, {_time(seconds)}" for other, seconds in totals.items())
        sentences.append(f"The other routes, building included: {listed}.")
    return " ".join(sentences)
