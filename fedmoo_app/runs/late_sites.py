"""A site joins a run that has begun: a server for one client more takes over the state."""

from dataclasses import replace

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.agreement import federate
from fedmoo_app.data.disagreements import Tolerance
from fedmoo_app.records.checkpoint import State
from fedmoo_app.records.site_cards import SiteCard
from fedmoo_app.runs.clashes import needs_of, refuse_unmet
from fedmoo_app.runs.job import Job
from fedmoo_app.runs.resume import rules_at_the_start
from fedmoo_app.stages.base import Need


def with_late_site(job: Job, card: SiteCard) -> Job:
    """It enters the pool, and a cohort that was the whole pool grows with it.

    Call it between rounds. If it raises FedmooError, `job` goes on as it was.
    """
    _check_may_join(job, card)
    before, counts, pool = job.federation, job.counts, job.server.selector.pool
    late = [*before.roster.names[len(before.roster) - before.late :], card.name]
    tolerance = job.settings.pick(Tolerance)
    is_earlier = rules_at_the_start(job.settings).has_second_rules
    federation = federate([*before.cards, card], before.schema, late, tolerance, is_earlier)
    warnings = list(dict.fromkeys([*before.warnings, *federation.warnings]))
    refuse_unmet(needs_of(job.settings), job.settings, federation)
    setup = job.setup.with_clients(replace(federation, warnings=warnings))
    n_sc = counts.n_sc + (counts.n_sc == counts.n_ac)
    counts = counts.model_copy(update={"n_ac": counts.n_ac + 1, "n_sc": n_sc})
    server = setup.server(counts.n_ac, counts.n_sc, np.append(pool, len(before.roster)))
    fresh = server.state()
    state = _grown(job.server.state(), fresh, {len(before.roster), len(pool)})
    if not np.array_equal(server.scorers, job.server.scorers):
        # The losses so far are of other validation samples.
        state |= {key: fresh[key] for key in ("early_stop", "best")}
    server.restore(state)
    if not server.can_pay_for_a_round():
        raise FedmooError("what is left of the budget cannot pay for one more site")
    server.restore(state)
    job.server.retire()
    return replace(job, setup=setup, counts=counts, server=server)


def _check_may_join(job: Job, card: SiteCard) -> None:
    settings, model = job.settings, job.server.model
    for key in (key for key, need in needs_of(settings).items() if Need.FIXED_CLIENTS in need):
        raise FedmooError(f"{key}={settings.as_config()[key]} depends on who began the run")
    if model.base_digest and card.base_digest != model.base_digest:
        raise FedmooError("its copy of the pretrained model differs from the server's")


def _grown(old: State, fresh: State, lengths: set[int]) -> State:
    """Arrays by client, or by member of the pool, get the newcomer's entry from a fresh state."""
    grown = dict(old)
    for key in old.keys() & fresh.keys():
        before, after = old[key], fresh[key]
        if isinstance(before, dict) and isinstance(after, dict):
            grown[key] = _grown(before, after, lengths)
        elif isinstance(before, np.ndarray) and isinstance(after, np.ndarray):
            sides = zip(before.shape, after.shape, strict=False)
            changes = {(was in lengths, now - was) for was, now in sides if was != now}
            if changes == {(True, 1)}:
                grown[key] = after.copy()
                grown[key][tuple(map(slice, before.shape))] = before
    return grown
