"""The fields of a run's `Results`, for its summary or its design point."""

import statistics
from collections.abc import Sequence
from typing import Any

from fedmoo_app.base.cost import modelled_bits
from fedmoo_app.server.round_result import RoundResult
from fedmoo_app.server.server import Server


def progress_so_far(server: Server, seconds: Sequence[float]) -> dict[str, Any]:
    """What holds for failed runs too."""
    n_ac, n_sc, ledger = server.enrolment.n_ac, server.enrolment.n_sc, server.ledger
    parameters, downlink = server.model.layout.parameters, server.schedule.downlink
    return {
        "metric": server.model.task.main_metric,
        "higher_is_better": server.model.task.higher_is_better,
        "n_ac": n_ac,
        "n_sc": n_sc,
        "parameters": parameters,
        "rounds": server.rounds,
        "skipped_rounds": server.health.skipped_rounds,
        "stop_reason": server.stop_reason,
        "seconds_per_round": statistics.median(seconds) if seconds else None,
        "cost": {
            "modelled_bits": modelled_bits(n_ac, n_sc, parameters, server.rounds, downlink),
            "train_bytes": ledger.train_bytes,
            "total_bytes": ledger.total_bytes,
            "spend": ledger.spend,
            "priced": ledger.costs.priced,
            "modelled_seconds": ledger.modelled_seconds,
        },
    }


def final_scores(server: Server, last: RoundResult) -> dict[str, Any]:
    line, terms = server.line(last), server.model.local.scalarization.terms
    test, validation = (last.main_scores(s, server.model.task) for s in ("test", "validation"))
    worst_of = min if server.model.task.higher_is_better else max
    worst = worst_of(test, key=test.__getitem__, default=None)
    return {
        "test": line.test,
        "validation": line.validation,
        "objective": line.objective,
        "criteria": line.criteria,
        "moving_criteria": [term.spec for term in terms if term.criterion.is_moving],
        "worst_client": None if worst is None else server.enrolment.roster.names[worst],
        "worst_client_accuracy": worst_of(test.values(), default=None),
        "client_accuracy_std": statistics.pstdev(test.values()) if test else None,
        "worst_validation_accuracy": worst_of(validation.values(), default=None),
        "clients": line.clients,
    }
