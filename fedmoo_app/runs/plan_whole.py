"""The plan of `plan-scope=all`."""

from fedmoo_app.base.errors import SettingError
from fedmoo_app.records.plan import Plan, SafePlan, SafePoint
from fedmoo_app.records.traits import Traits
from fedmoo_app.runs.plan_brief import brief_of
from fedmoo_app.runs.plan_classes import covering_pool_size
from fedmoo_app.runs.plan_limits import is_predictable, novelty_of, outside_of, traffic_warnings
from fedmoo_app.runs.plan_traits import traits_of
from fedmoo_app.runs.setup import Setup
from fedmoo_app.surrogate.network import shipped_network
from fedmoo_app.surrogate.run_plan import described, plan_run


def plan_whole_run(setup: Setup, traits: Traits | None = None) -> Plan | SafePlan:
    """Its points' `settings` have the planned keys alone."""
    traits, network = traits or traits_of(setup), shipped_network()
    brief = brief_of(setup, traits)
    plan = plan_run(brief, network, outside_of(setup, traits, network, brief.fixed))
    warnings = tuple(traffic_warnings(setup, brief.fixed))
    if is_predictable(setup, traits):
        return plan.model_copy(update={"warnings": (*plan.warnings, *warnings)})
    novelty, chosen = novelty_of(setup, traits) or "these samples", plan.chosen
    unpredicted = dict.fromkeys(("predicted_loss", "predicted_accuracy"))
    return SafePlan(
        format=2,
        scope="all",
        chosen=SafePoint(**chosen.plain() | unpredicted),
        reason=f"{described(chosen)}, a cautious choice for a task of middling difficulty.",
        warnings=(
            f"The planner has no evidence for {novelty}, so it predicts no score.",
            *warnings,
        ),
        notes=(),
        dataset=setup.federation.name,
    )


def what_all_would_reach(setup: Setup, traits: Traits) -> str:
    """One sentence for a budgeted plan of the counts, or nothing."""
    try:
        plan = plan_whole_run(setup, traits)
    except SettingError:
        return ""
    chosen = plan.chosen
    if isinstance(plan, SafePlan) or chosen.n_ac < covering_pool_size(setup):
        outcome = f"would train {described(chosen)}"
    else:
        outcome = f"is predicted to reach {plan.metric} {chosen.predicted_accuracy:.3f}"
    return f"With plan-scope=all, a run {outcome} in {chosen.megabytes:,.3g} MB."
