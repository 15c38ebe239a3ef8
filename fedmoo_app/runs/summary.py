"""A run's results, as stored in `summary.json` and in design points."""

import statistics
from collections.abc import Sequence
from typing import Any

from fedmoo_app.base.cost import modelled_bits
from fedmoo_app.server.round_result import RoundRecord
from fedmoo_app.server.server import Coordinator


def progress_so_far(coordinator: Coordinator, seconds: Sequence[float]) -> dict[str, Any]:
    """What holds for failed runs too."""
    parameters = coordinator.judge.update_format.parameters
    n_ac, n_sc, rounds = coordinator.n_ac, coordinator.n_sc, coordinator.rounds
    downlink = coordinator.settings.downlink
    return {
        "n_ac": n_ac,
        "n_sc": n_sc,
        "parameters": parameters,
        "rounds": rounds,
        "skipped_rounds": coordinator.health.skipped_rounds,
        "stop_reason": coordinator.stop_reason,
        "seconds_per_round": statistics.median(seconds) if seconds else None,
        "cost": {
            "modelled_bits": modelled_bits(n_ac, n_sc, parameters, rounds, downlink),
            "train_bytes": coordinator.ledger.train_bytes,
            "total_bytes": coordinator.ledger.total_bytes,
            "spend": coordinator.ledger.spend,
            "priced": coordinator.ledger.costs.priced,
            "modelled_seconds": coordinator.ledger.modelled_seconds,
        },
    }


def final_scores(coordinator: Coordinator, last: RoundRecord) -> dict[str, Any]:
    record = last.as_json(coordinator.roster)
    local = last.accuracies("test")
    worst = min(local, key=local.__getitem__, default=None)
    return {
        **{key: record[key] for key in ("test", "validation", "objective", "criteria")},
        "worst_client": None if worst is None else coordinator.roster.names[worst],
        "worst_client_accuracy": min(local.values(), default=None),
        "client_accuracy_std": statistics.pstdev(local.values()) if local else None,
        "worst_validation_accuracy": min(last.accuracies("validation").values(), default=None),
        "clients": record["clients"],
    }
