"""A planned pool holds every class, or its plan predicts no score."""

from collections.abc import Iterable

import numpy as np

from fedmoo_app.records.plan import Plan, SafePlan, SafePoint
from fedmoo_app.runs.setup import Setup
from fedmoo_app.strategies.selectors import enrols_by_own_rule
from fedmoo_app.strategies.selectors.class_cover import missing_classes, smallest_cover
from fedmoo_app.surrogate.skew import label_skew

# Ten classes, of which each client holds three, have 0.26.
_LEAST_SKEW = 0.2


def covering_pool_size(setup: Setup) -> int:
    """The smallest n_ac from which the selector's pool is sure to hold every class."""
    holds, admission = setup.federation.roster.label_counts > 0, setup.admission
    eligible = holds[admission.eligible]
    if enrols_by_own_rule(setup.settings.selector) and (eligible != eligible[0]).any():
        return len(eligible)
    return len(smallest_cover(holds, admission))


def are_classes_apart(setup: Setup) -> bool:
    """Whether no client holds more than half of the classes, and not just for lack of samples.

    The evidence is of Dirichlet splits. Under these, a model forgets what a cohort lacks.
    """
    counts = setup.federation.roster.label_counts[setup.admission.eligible]
    most, classes = np.count_nonzero(counts, axis=1).max(), np.count_nonzero(counts.any(axis=0))
    return bool(2 * most <= classes) and label_skew(counts) >= _LEAST_SKEW


def checked_for_classes(
    plan: Plan | SafePlan, setup: Setup, on_traffic: Iterable[str]
) -> Plan | SafePlan:
    """Where a fixed n-ac or a budget leaves a class out, no run of the evidence is like this one.

    The points' `settings` have the planned keys alone. Of a plan's warnings, only those
    `on_traffic` outlast its predictions.
    """
    settings, chosen, needed = setup.settings, plan.chosen, covering_pool_size(setup)
    if chosen.n_ac >= needed:
        return plan
    server = setup.planned(settings.updated(chosen.settings)).server(chosen.n_ac, chosen.n_sc)
    pool = server.selector.pool
    if not len(missing_classes(server.enrolment.holds, setup.admission, pool)):
        return plan
    limit = f"n-ac={chosen.n_ac}" if settings.fixed_counts[0] else "The budget"
    warning = (
        f"{limit} leaves the pool without some classes, so the plan predicts no score. A pool of "
        f"{needed:,} clients would hold them all."
    )
    if isinstance(plan, SafePlan):
        return plan.model_copy(update={"warnings": (warning, *plan.warnings)})
    unpredicted = dict.fromkeys(("predicted_loss", "predicted_accuracy"))
    return SafePlan(
        format=2,
        scope=plan.scope,
        chosen=SafePoint(**chosen.plain() | unpredicted),
        reason=f"n_ac={chosen.n_ac} and n_sc={chosen.n_sc}, within the limits that you set.",
        warnings=(warning, *on_traffic),
        notes=plan.notes,
        dataset=plan.dataset,
    )
