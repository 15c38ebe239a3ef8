"""What a run's settings, clients and model ask of the planner under `plan-scope=all`."""

import math
from dataclasses import replace

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.protocol.settings import CodecSettings
from fedmoo_app.records.traits import Traits
from fedmoo_app.runs.clashes import Need, needs_of
from fedmoo_app.runs.plan_classes import are_classes_apart, covering_pool_size
from fedmoo_app.runs.plan_limits import MEASURED_TASKS, novelty_of
from fedmoo_app.runs.setup import Setup
from fedmoo_app.strategies.local_training import longest_gradient
from fedmoo_app.strategies.update_path import UpdatePath
from fedmoo_app.surrogate.brief import Brief
from fedmoo_app.surrogate.prices import Prices

# What suits a model outside the evidence is for its user to say.
_OPTIMISER_KEYS = {"learning-rate", "weight-decay", "batch-size"}
# The rates that are planned would diverge without clipping.
_LONGEST_GRADIENT = 3.0
# Kingma and Ba's. The key's own default is meant for SGD.
_ADAM_RATE = 0.001
# For a stop or a threshold that acts on validation scores.
_LEAST_SCORERS, _LEAST_EVALUATIONS = 8, 9


def brief_of(setup: Setup, traits: Traits) -> Brief:
    settings, federation, model = setup.settings, setup.federation, setup.model
    fixed, config = set(settings.chosen_keys), settings.as_config()
    is_clipped = "clip-gradient" not in fixed or 0 < settings.clip_gradient <= _LONGEST_GRADIENT
    is_familiar = not novelty_of(setup, traits) and settings.optimizer == "sgd" and is_clipped
    if not is_familiar:
        fixed |= _OPTIMISER_KEYS
        if settings.task not in MEASURED_TASKS or ModelName.parse(settings.model):
            fixed.add("clip-gradient")
    presets = {}
    if settings.optimizer != "sgd" and "learning-rate" not in settings.chosen_keys:
        presets["learning-rate"] = _ADAM_RATE
    if "clip-gradient" in fixed and not longest_gradient(model.local.settings):
        # Nothing would hold back the steps that momentum lengthens.
        fixed.add("aggregator")
    if model.local.correction:
        # The evidence for momentum on the server is of runs without one.
        fixed.add("aggregator")
    codecs = (config[key] if key in fixed else "lattice" for key in ("codec", "downlink-codec"))
    path = UpdatePath(CodecSettings(*map(str, codecs)), model.layout)
    may_steer = settings.pace_mb > 0 or "pace-mb" not in fixed
    needs = Need(0)
    for need in needs_of(settings).values():
        needs |= need
    # Whether a limit is met is judged on everyone's validation samples.
    if Need.EVERY_SCORER in needs or model.local.fairness:
        least_scorers = traits.clients
    else:
        least_scorers = _LEAST_SCORERS if Need.VALIDATION_SAMPLES in needs else 1
    sizes = federation.roster.sizes[setup.admission.eligible]
    # One site's failure would lose the round, and one update leaves an aggregator nothing to weigh.
    wants_company = not federation.data or settings.aggregator.strip().startswith(("mgda", "qffl"))
    wants_company |= len(model.local.surveyed) > len(model.local.fairness)
    by_epochs = bool(fixed & {"local-epochs", "local-steps"}) and not settings.local_steps
    return Brief(
        traits=traits,
        config=config | presets,
        presets=presets,
        fixed=frozenset(fixed),
        goal=settings.goal,
        is_familiar=is_familiar,
        are_classes_apart=are_classes_apart(setup),
        download_bytes=None if may_steer and path.steers_downloads else path.usual_download_nbytes,
        upload_bytes=None if may_steer and path.steers_uploads else path.usual_nbytes,
        final_bytes=path.usual_final_nbytes,
        buffer_bytes=4 * path.buffers,
        enrolment_bytes=replace(setup, path=path).enrolment_bytes,
        least_pool=int(setup.admission.required.sum()),
        covering_pool=covering_pool_size(setup),
        least_cohort=2 if wants_company or not is_familiar else 1,
        least_scorers=least_scorers,
        least_evaluations=_LEAST_EVALUATIONS if Need.EVALUATIONS in needs else 0,
        clients_score=setup.schedule.clients_score,
        prices=Prices(setup.costs, federation.roster.sizes, setup.admission.eligible, by_epochs),
        budget_bytes=settings.megabytes * MEGABYTE or math.inf,
        budget_spend=settings.budget_spend or math.inf,
        budget_seconds=settings.budget_seconds or math.inf,
        most_samples=settings.compute_limit
        * settings.num_server_rounds
        * float(model.local.samples_trained(sizes).sum()),
    )
