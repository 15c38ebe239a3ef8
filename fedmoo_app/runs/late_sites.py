"""A site joins a run that has begun."""

from dataclasses import replace

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.sites.agreement import federate
from fedmoo_app.data.sites.disagreements import Tolerance
from fedmoo_app.records.site_cards import SiteCard
from fedmoo_app.runs.clashes import needs_of, refuse_unmet
from fedmoo_app.runs.job import Job
from fedmoo_app.stages.base import Need


def with_late_site(job: Job, card: SiteCard) -> Job:
    """It enters the pool, and a cohort that was the whole pool grows with it.

    Call it between rounds. If it raises FedmooError, `job` goes on as it was.
    """
    _check_may_join(job, card)
    before, counts, pool = job.federation, job.counts, job.server.selector.pool
    late = [*before.roster.names[len(before.roster) - before.late :], card.name]
    tolerance, conventions = job.settings.pick(Tolerance), job.settings.conventions
    federation = federate([*before.cards, card], before.schema, late, tolerance, conventions)
    federation = federation.with_outside(before.roster.outside, before.outside)
    warnings = list(dict.fromkeys([*before.warnings, *federation.warnings]))
    refuse_unmet(needs_of(job.settings), job.settings, federation)
    setup = job.setup.with_clients(replace(federation, warnings=warnings))
    n_sc = counts.n_sc + (counts.n_sc == counts.n_ac)
    counts = counts.model_copy(update={"n_ac": counts.n_ac + 1, "n_sc": n_sc})
    selector = setup.selector(counts.n_ac, counts.n_sc, np.append(pool, len(before.roster)))
    if not job.server.add_client(selector, setup.downlink(selector.enrolment), setup.overheads):
        raise FedmooError("what is left of the budget cannot pay for one more site")
    return replace(job, setup=setup, counts=counts)


def _check_may_join(job: Job, card: SiteCard) -> None:
    settings, model = job.settings, job.server.model
    for key in (key for key, need in needs_of(settings).items() if Need.FIXED_CLIENTS in need):
        raise FedmooError(f"{key}={settings.as_config()[key]} depends on who began the run")
    if model.base_digest and card.base_digest != model.base_digest:
        raise FedmooError("its copy of the pretrained model differs from the server's")
