"""The time that a simulation with a pretrained model should take, which may be hours."""

import contextlib
import math
from collections.abc import Iterator

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.machine import usable_cores
from fedmoo_app.base.traffic import evaluations_in
from fedmoo_app.report.words import duration_text
from fedmoo_app.runs.setup import Setup
from fedmoo_app.server.server import Server

# For a shorter run, advice on its threads is of no use.
_WORTH_TELLING = 120
# Scoring a sample takes this share of the time that training on it does.
_SCORING_SHARE = 0.6


def time_lines(setup: Setup, server: Server) -> Iterator[str]:
    settings, model, data = setup.settings, setup.model, setup.federation.data
    rounds = settings.num_server_rounds - server.rounds
    each = 0.0
    # A sample that cannot be read is the business of the client that holds it.
    with contextlib.suppress(FedmooError):
        each = model.seconds_a_sample() if rounds > 0 else 0.0
    if not (data and each):
        return
    sizes, cohort = setup.federation.roster.sizes[server.selector.pool], server.enrolment.n_sc
    cores = usable_cores() if model.is_on_cpu else 1
    workers = max(1, cores // settings.threads)
    trained = rounds * math.ceil(cohort / workers) * model.local.samples_trained(sizes).mean()
    validated = sum(len(data.clients[client].shard.validation) for client in server.scorers)
    scored = (1 + evaluations_in(rounds, settings.eval_every)) * validated
    scored = scored / max(1, min(workers, len(server.scorers))) + len(data.dataset.usable("test"))
    seconds = each * (trained + _SCORING_SHARE * scored)
    idle = cores // cohort > 2 * settings.threads and seconds > _WORTH_TELLING
    advice = f" Set threads={cores // cohort} to use all {cores} cores." * idle
    advice += " The baselines follow, and may take many times as long." * settings.baselines
    yield f"Time: the run should take about {duration_text(seconds)} on this machine.{advice}"
