"""Multi-objective, cost-aware federated learning, with a planner for client counts.

The names exported here are public, and so is `contracts`. Every other module beneath is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from fedmoo_app.base.errors import DivergenceError, FedmooError, SettingError

# Imported on first use, so that `import fedmoo_app` loads neither torch nor Flower.
_EXPORTS = {
    "load_model": "fedmoo_app.runs.saved.model",
    "SavedModel": "fedmoo_app.runs.saved.model",
    "plan": "fedmoo_app.runs.planning.plan",
    "run": "fedmoo_app.launch.api",
    "FedMooStrategy": "fedmoo_app.flower.strategy",
    **dict.fromkeys(
        ("Cohort", "Demand", "Probe", "Selector"), "fedmoo_app.strategies.selectors.base"
    ),
    **dict.fromkeys(("Clients", "Enrolment"), "fedmoo_app.strategies.selectors.enrolment"),
    **dict.fromkeys(("Aggregator", "Contribution"), "fedmoo_app.strategies.aggregators.base"),
    "CompressedGrid": "fedmoo_app.compression.grid",
    "compression_mod": "fedmoo_app.compression.mod",
    **dict.fromkeys(("ClientCodec", "ServerCodec"), "fedmoo_app.codecs.arrays.pair"),
    "PayloadError": "fedmoo_app.codecs.arrays.payloads",
    "Codec": "fedmoo_app.codecs.base",
    "Correction": "fedmoo_app.strategies.corrections",
    "Training": "fedmoo_app.strategies.client_steps",
    **dict.fromkeys(("TrainerContext", "TrainerData"), "fedmoo_app.client.own_loop"),
    "Task": "fedmoo_app.tasks.base",
    "Schema": "fedmoo_app.records.schema",
    "State": "fedmoo_app.records.checkpoint",
    "Vector": "fedmoo_app.protocol.arrays",
}
__all__ = [
    "Aggregator",
    "ClientCodec",
    "Clients",
    "Codec",
    "Cohort",
    "CompressedGrid",
    "Contribution",
    "Correction",
    "Demand",
    "DivergenceError",
    "Enrolment",
    "FedMooStrategy",
    "FedmooError",
    "PayloadError",
    "Probe",
    "SavedModel",
    "Schema",
    "Selector",
    "ServerCodec",
    "SettingError",
    "State",
    "Task",
    "TrainerContext",
    "TrainerData",
    "Training",
    "Vector",
    "compression_mod",
    "load_model",
    "plan",
    "run",
]

if TYPE_CHECKING:
    from fedmoo_app.client.own_loop import TrainerContext, TrainerData
    from fedmoo_app.codecs.arrays.pair import ClientCodec, ServerCodec
    from fedmoo_app.codecs.arrays.payloads import PayloadError
    from fedmoo_app.codecs.base import Codec
    from fedmoo_app.compression.grid import CompressedGrid
    from fedmoo_app.compression.mod import compression_mod
    from fedmoo_app.flower.strategy import FedMooStrategy
    from fedmoo_app.launch.api import run
    from fedmoo_app.protocol.arrays import Vector
    from fedmoo_app.records.checkpoint import State
    from fedmoo_app.records.schema import Schema
    from fedmoo_app.runs.planning.plan import plan
    from fedmoo_app.runs.saved.model import SavedModel, load_model
    from fedmoo_app.strategies.aggregators.base import Aggregator, Contribution
    from fedmoo_app.strategies.client_steps import Training
    from fedmoo_app.strategies.corrections import Correction
    from fedmoo_app.strategies.selectors.base import Cohort, Demand, Probe, Selector
    from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment
    from fedmoo_app.tasks.base import Task
else:

    def __getattr__(name: str) -> object:
        if name not in _EXPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_EXPORTS[name]), name)
