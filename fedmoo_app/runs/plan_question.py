"""What a run's settings, clients and model ask of the planner."""

from collections.abc import Sequence
from dataclasses import astuple, replace

import numpy as np

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.errors import SettingError
from fedmoo_app.data.federation import Federation
from fedmoo_app.records.design_point import Complexity, Measurement
from fedmoo_app.records.traits import Traits
from fedmoo_app.runs.plan_classes import are_classes_apart, covering_pool_size
from fedmoo_app.runs.setup import Setup
from fedmoo_app.settings import DEFAULTS
from fedmoo_app.surrogate.complexity import MEASURES, ceiling, dataset_complexity
from fedmoo_app.surrogate.packed_points import read_packed_points
from fedmoo_app.surrogate.question import REAL_SITES, Question


def question_of(
    setup: Setup, traits: Traits, points: Sequence[Measurement], has_complexity: bool
) -> Question:
    """Its byte counts are the ledger's, so a plan within a budget completes every round.

    A lattice's are the usual ones, which a run may miss either way.
    """
    settings, federation, admission = setup.settings, setup.federation, setup.admission
    roster, path = federation.roster, setup.path
    if admission.eligible.sum() == 1 < len(roster):
        problem = "leaves one client, and so nothing to plan"
        raise SettingError("excluded-clients", settings.excluded_clients, problem, "")
    config = settings.as_config()
    if federation.data is None:
        config["partition"] = REAL_SITES
    n_ac, n_sc = settings.fixed_counts
    schedule, partitions = setup.schedule, int(admission.eligible.sum())
    question = Question(
        partitions=partitions,
        samples_per_client=float(roster.sizes[admission.eligible].mean()),
        classes=len(federation.schema.class_names),
        complexity=_complexity(federation, points) if has_complexity else None,
        traits=traits,
        rounds=settings.num_server_rounds,
        parameters=path.parameters,
        buffers=path.buffers,
        iid=federation.iid,
        downlink=settings.downlink,
        download_bytes=path.usual_download_nbytes,
        upload_bytes=setup.training_bytes,
        sizes_vary=path.codec.coarsens or path.sends_differences,
        enrolment_bytes=setup.enrolment_bytes,
        scorers=None if schedule.eval_clients == "all" else schedule.scorer_count(partitions),
        scoring_rounds=schedule.scoring_rounds,
        final_bytes=path.usual_final_nbytes,
        required=int(admission.required.sum()),
        n_ac=n_ac,
        n_sc=n_sc,
        goal=settings.goal,
        budget_bytes=settings.megabytes * MEGABYTE or None,
        settings=config,
        defaults=DEFAULTS,
        seed=settings.seed,
    )
    # As far as the fixed counts and the budget allow, a pool has room for every class.
    holders = covering_pool_size(setup)
    question = replace(question, required=int(question.nearest_allowed([holders], [1])[0, 0]))
    if not are_classes_apart(setup):
        return question
    return replace(question, least_cohort=int(question.nearest_allowed([holders], [holders])[0, 1]))


def _complexity(federation: Federation, points: Sequence[Measurement]) -> Complexity:
    """Sites' scores are averaged as shares of their ceilings, since a site may lack classes."""
    if federation.data:
        return dataset_complexity(federation.data.dataset)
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
        points = points or read_packed_points()
        known = {point.dataset: _shares(point.complexity, point.classes) for point in points}
        typical = np.median(list(known.values()), axis=0)
    return Complexity(*(typical * astuple(ceiling(len(federation.schema.class_names)))).tolist())


def _shares(complexity: Complexity, classes: int) -> list[float]:
    pairs = zip(astuple(complexity), astuple(ceiling(classes)), strict=True)
    return [min(1.0, value / most) for value, most in pairs]
