"""The features that act on a round. Each is one stage, with its keys and both of its halves."""

from fedmoo_app.client.stage import ClientStage
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.stages.attack import Attack
from fedmoo_app.stages.base import Stage
from fedmoo_app.stages.constraints import Constraints
from fedmoo_app.stages.correction import DriftCorrection
from fedmoo_app.stages.deadline import Deadline
from fedmoo_app.stages.masks.stage import SecureAggregation
from fedmoo_app.stages.norm_bound import NormBound
from fedmoo_app.stages.personal_models import PersonalModels
from fedmoo_app.stages.privacy.stage import Privacy
from fedmoo_app.stages.weight_average import WeightAverage

# Privacy depends on this order. A client clips its update after every other change to it, and then
# masks it. The server unmasks the sum and adds noise before any other stage sees it. So a new
# stage goes above the last two.
STAGES: list[type[Stage]] = [
    Attack,
    Deadline,
    WeightAverage,
    Constraints,
    DriftCorrection,
    PersonalModels,
    NormBound,
    Privacy,
    SecureAggregation,
]


def client_stages(settings: HostSettings) -> list[ClientStage]:
    return [stage.Client(settings) for stage in STAGES if stage.Client]
