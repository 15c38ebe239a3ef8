"""The algorithms and the features of a round. Each is one stage, with its keys and both halves."""

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.client.stage import ClientStage
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.stages.attack import Attack
from fedmoo_app.stages.base import Algorithm, Need, Stage
from fedmoo_app.stages.best_model import KeepBest
from fedmoo_app.stages.constraints import Constraints
from fedmoo_app.stages.correction import DriftCorrection
from fedmoo_app.stages.deadline import Deadline
from fedmoo_app.stages.gradient import GradientTraining
from fedmoo_app.stages.masks.stage import SecureAggregation
from fedmoo_app.stages.norm_bound import NormBound
from fedmoo_app.stages.own_trainer import OwnTrainer
from fedmoo_app.stages.personal_models import PersonalModels
from fedmoo_app.stages.pilot import Pilot
from fedmoo_app.stages.privacy.stage import Privacy
from fedmoo_app.stages.tables import TableFitting
from fedmoo_app.stages.weight_average import WeightAverage

# Privacy depends on this order. A client clips its update after every other change to it, and then
# masks it. The server unmasks the sum and adds noise before any other stage sees it. So a new
# stage goes above the last two.
STAGES: list[type[Stage]] = [
    # The algorithms. Gradient training takes any model, so it is the last of them.
    TableFitting,
    OwnTrainer,
    GradientTraining,
    # The features.
    Attack,
    Deadline,
    WeightAverage,
    Constraints,
    DriftCorrection,
    PersonalModels,
    NormBound,
    Pilot,
    KeepBest,
    Privacy,
    SecureAggregation,
]


def algorithm_for(model: str, trainer: str) -> type[Algorithm]:
    return next(s for s in STAGES if issubclass(s, Algorithm) and s.trains(model, trainer))


def stages_for(model: str, trainer: str) -> list[type[Stage]]:
    """The algorithm for these values of the two keys, and then every feature."""
    return [algorithm_for(model, trainer), *(s for s in STAGES if not issubclass(s, Algorithm))]


def client_stages(settings: HostSettings) -> list[ClientStage]:
    stages = stages_for(settings.model.model, settings.local.trainer)
    return [stage.Client(settings) for stage in stages if stage.Client]


def check_at_a_site(settings: HostSettings) -> None:
    """Refuse what the site's own copy of the stages declares, since the server may have skipped
    that. A key that sites are not sent cannot change their work, and counts as its default.
    """
    known = vars(settings.terms) | dict(settings.local) | dict(settings.model)
    configs = {
        stage: stage.Config.model_construct(
            **{name: known[name] for name in stage.Config.model_fields if name in known}
        )
        for stage in stages_for(settings.model.model, settings.local.trainer)
    }
    bans = [ban for stage, config in configs.items() for ban in stage.bans(config)]
    for stage, config in configs.items():
        for key, need in stage.needs(config).items():
            if Need.SIMULATION in need:
                raise FedmooError(f"{key} is for simulated clients")
            for ban in (ban for ban in bans if ban.need in need):
                raise FedmooError(f"{key} does not go with {ban.by}: {ban.reason}")
    algorithm = next(iter(configs))
    algorithm.check(configs[algorithm])
