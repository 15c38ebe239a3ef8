"""What a stage or an algorithm declares, beside its hooks on the server and on the clients."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from fedmoo_app.base.keys import Keys
from fedmoo_app.client.stage import ClientStage
from fedmoo_app.server.algorithm import ServerAlgorithm
from fedmoo_app.server.stage import ServerStage, Stages

if TYPE_CHECKING:  # Light sites import the stages, and have no torch.
    from fedmoo_app.data.clients.federation import Federation
    from fedmoo_app.protocol.protection import Terms
    from fedmoo_app.server.model import ServerModel
    from fedmoo_app.server.schedule import Schedule
    from fedmoo_app.strategies.aggregators.base import Aggregator
    from fedmoo_app.strategies.selectors.base import Selector
    from fedmoo_app.strategies.update_path import UpdatePath
    from fedmoo_app.tabular.fitting import Allowance
    from fedmoo_app.tasks.metrics.threshold import ThresholdRule


class Need(enum.Flag):
    """What a setting needs of a run. `runs/clashes.py` refuses a run that cannot give it."""

    # Training samples that the server keeps to itself.
    HELD_OUT = enum.auto()
    # Every client's data in one place.
    SIMULATION = enum.auto()
    REAL_SITES = enum.auto()
    # No site joins after the first round.
    FIXED_CLIENTS = enum.auto()
    # Light sites cannot take part.
    TORCH = enum.auto()
    CLASSES = enum.auto()
    TWO_CLASSES = enum.auto()
    VALIDATION_SAMPLES = enum.auto()
    # Scores during the run, and not only at its end.
    EVALUATIONS = enum.auto()
    # Some clients score the model, and not only the server.
    SCORERS = enum.auto()
    # Every enrolled client gets the saved model.
    EVERY_SCORER = enum.auto()
    # The model predicts the likelier class.
    NO_THRESHOLD = enum.auto()
    # All clients use the model that is saved.
    ONE_MODEL = enum.auto()
    # Validation scores alone say which model is the best.
    NO_CONSTRAINTS = enum.auto()
    # Every parameter that trains travels.
    NO_LOCAL_TENSORS = enum.auto()
    LATTICE_DOWNLINK = enum.auto()
    AUTOMATIC_STEP = enum.auto()
    # No plan has reckoned the bytes of a budget with n-sc clients a round.
    NO_BUDGETED_PLAN = enum.auto()
    # Clients train the model, by any loop, and upload the change in its weights.
    MODEL_UPDATES = enum.auto()
    # That loop is fedmoo's own.
    LOCAL_STEPS = enum.auto()
    # A client can fit the model by itself.
    FITTING_ALONE = enum.auto()
    # Clients can bound each sample's part in their upload, and add noise to it.
    NOISED_SAMPLES = enum.auto()
    L1_PENALTY = enum.auto()

    # The rest is what a setting reveals or relies on, and what some stage therefore forbids.

    # Exact losses or sums of each client's training samples.
    TRAINING_FIGURES = enum.auto()
    # Exact validation scores that steer the run.
    STEERING_SCORES = enum.auto()
    # The same, where they depend on running statistics that a client keeps.
    SCORES_OF_LOCAL_STATISTICS = enum.auto()
    # The clients' data, used without noise outside the rounds.
    EXACT_DATA = enum.auto()
    # Each update by itself, and not only their sum.
    SINGLE_UPDATES = enum.auto()
    # A selection that goes by what single clients have sent.
    FEEDBACK = enum.auto()
    # Clients whose reports and updates can be believed.
    HONEST_CLIENTS = enum.auto()
    UNEQUAL_WEIGHTS = enum.auto()
    CLIENT_TIMES = enum.auto()
    # A round that ends before all of its cohort have answered.
    EARLY_CLOSE = enum.auto()
    # The updates' lengths in bytes, which steer the steps or the budget.
    UPDATE_LENGTHS = enum.auto()
    # Each client encodes its update in its own way.
    OWN_ENCODING = enum.auto()
    # A masked sum whose step the user has set.
    FIXED_SUM_STEP = enum.auto()
    LABEL_COUNTS = enum.auto()
    BATCH_LOSSES = enum.auto()


class Ban(NamedTuple):
    """The message is "KEY does not go with `by`: `reason`"."""

    need: Need
    by: str
    reason: str


@dataclass(frozen=True)
class Run:
    """What a stage is built from."""

    model: ServerModel
    selector: Selector
    aggregator: Aggregator
    federation: Federation
    schedule: Schedule
    threshold: ThresholdRule
    terms: Terms
    quorum: float
    codec: str
    # Whether the run starts from a trained model.
    is_warm: bool
    # The rounds and bytes by which an algorithm of sums chooses its sizes.
    allowance: Allowance | None = None
    # Those that come before it in `STAGES`.
    stages: Stages = field(default_factory=Stages)


class Stage(ServerStage):
    """A feature of the round. The `config` of each class method is an instance of `Config`."""

    # Its run-config keys.
    Config: ClassVar[type[Keys]]
    Client: ClassVar[type[ClientStage] | None] = None

    @classmethod
    def build(cls, config: Any, run: Run) -> Self | None:
        """The server's half, or None if the run does not use the stage."""
        raise NotImplementedError

    @classmethod
    def check(cls, config: Any) -> None:
        """Raise `SettingError` if its own keys contradict each other."""

    @classmethod
    def needs(cls, config: Any) -> dict[str, Need]:
        """By the key that has them."""
        return {}

    @classmethod
    def bans(cls, config: Any) -> Iterator[Ban]:
        """The needs of other settings that would break it."""
        return iter(())

    @classmethod
    def usual_bytes(cls, config: Any, model: ServerModel, path: UpdatePath, n_sc: int) -> int:
        """What a plan expects of `extra_bytes`, before the stage is built. 0 if it is not used."""
        return 0


class Algorithm(Stage, ServerAlgorithm):
    """The one stage of a run that learns: clients compute on the model, and `apply` makes the next
    one of their total. One that trains networks has a `ClientAlgorithm` as its `Client`.
    """

    Config: ClassVar[type[Keys]] = Keys

    @classmethod
    def trains(cls, model: str, trainer: str) -> bool:
        """Whether it is for these values of the two keys. A run takes the first that is."""
        raise NotImplementedError
