"""What a run's settings, clients and model ask of the planner."""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.errors import SettingError
from fedmoo_app.data.federation import Federation
from fedmoo_app.records.settings import DEFAULTS, Settings
from fedmoo_app.server.model import Judge
from fedmoo_app.strategies.criteria import needs_reference
from fedmoo_app.strategies.selectors.enrolment import Admission
from fedmoo_app.surrogate.complexity import MEASURES, Complexity, ceiling, dataset_complexity
from fedmoo_app.surrogate.points import DesignPoint
from fedmoo_app.surrogate.question import REAL_SITES, Question


def question_of(
    settings: Settings, federation: Federation, judge: Judge, points: Sequence[DesignPoint]
) -> Question:
    """Its byte counts are the ledger's, so a plan within a budget completes every round."""
    roster = federation.roster
    admission = Admission.of(settings, roster)
    if admission.eligible.sum() == 1 < len(roster):
        problem = "leaves one client, and so nothing to plan"
        raise SettingError("excluded-clients", settings.excluded_clients, problem, "")
    if settings.n_ac != "auto":
        admission.check_pool_size(settings.n_ac)
    rounds, every = settings.num_server_rounds, settings.eval_every
    clients_score = every > 0 and (settings.validation_fraction > 0 or not judge.has_data)
    reference = judge.reference_bytes if needs_reference(settings.criteria) else 0
    default_goal = settings.plan_goal == DEFAULTS["plan-goal"]
    config = settings.as_config()
    if federation.holding is None:
        config["partition"] = REAL_SITES
    return Question(
        partitions=int(admission.eligible.sum()),
        samples_per_client=float(roster.sizes[admission.eligible].mean()),
        classes=len(federation.class_names),
        complexity=_complexity(federation, points),
        rounds=rounds,
        parameters=judge.update_format.parameters,
        downlink=settings.downlink,
        download_bytes=judge.update_format.download_nbytes,
        upload_bytes=judge.update_format.nbytes,
        enrolment_bytes=reference + judge.update_format.exact_nbytes,
        scoring_rounds=(rounds - 1) // every if clients_score else 0,
        required=int(admission.required.sum()),
        n_ac=None if settings.n_ac == "auto" else settings.n_ac,
        n_sc=None if settings.n_sc == "auto" else settings.n_sc,
        goal="best" if settings.budget_mb and default_goal else settings.plan_goal,
        budget_bytes=settings.budget_mb * MEGABYTE or None,
        settings=config,
        seed=settings.seed,
    )


def _complexity(federation: Federation, points: Sequence[DesignPoint]) -> Complexity:
    """Sites' scores are averaged as shares of their ceilings, since a site may lack classes."""
    if federation.holding:
        return dataset_complexity(federation.holding.dataset)
    roster = federation.roster
    shares, weights = [], []
    for scores, counts in zip(federation.site_complexities, roster.label_counts, strict=False):
        values = [(scores or {}).get(measure, -1.0) for measure in MEASURES]
        classes = int(np.count_nonzero(counts))
        if min(values) >= 0 and classes > 1:
            shares.append(_shares(Complexity(*values), classes))
            weights.append(counts.sum())
    if shares:
        typical = np.average(shares, axis=0, weights=weights)
    else:
        known = {point.dataset: _shares(point.complexity, point.classes) for point in points}
        typical = np.median(list(known.values()), axis=0)
    return Complexity(*(typical * astuple(ceiling(len(federation.class_names)))).tolist())


def _shares(complexity: Complexity, classes: int) -> list[float]:
    pairs = zip(astuple(complexity), astuple(ceiling(classes)), strict=True)
    return [min(1.0, value / most) for value, most in pairs]
