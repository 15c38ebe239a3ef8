"""The fields of a run's `Results`, for its summary or its design point."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedmoo_app.base.cost import modelled_bits
from fedmoo_app.protocol.exchange import PERSONAL_SPLITS
from fedmoo_app.records.results import ClientScores
from fedmoo_app.server.ledger import Directions
from fedmoo_app.server.round_result import RoundResult
from fedmoo_app.server.server import Server
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.metrics.calibration import calibration_fields
from fedmoo_app.tasks.metrics.tally import Tally

# In all the clients' confusion matrices together.
_MOST_CLIENTS_CELLS = 20_000


def progress_so_far(server: Server, seconds: Sequence[float]) -> dict[str, Any]:
    """What holds for failed runs too."""
    n_ac, n_sc, ledger = server.enrolment.n_ac, server.enrolment.n_sc, server.ledger
    closing, is_secret = server.enrolment.closing, server.hides_cohort
    parameters, downlink = server.model.layout.parameters, server.schedule.downlink
    return {
        "metric": server.model.task.main_metric,
        "higher_is_better": server.model.task.higher_is_better,
        "n_ac": n_ac,
        "n_sc": (closing and closing.needed) or n_sc,
        "parameters": parameters,
        "rounds": server.rounds,
        "skipped_rounds": server.health.skipped_rounds,
        "stop_reason": server.stop_reason,
        "seconds_per_round": statistics.median(seconds) if seconds and not is_secret else None,
        "cost": {
            "modelled_bits": modelled_bits(n_ac, n_sc, parameters, server.rounds, downlink),
            "train_bytes": ledger.train_bytes,
            "total_bytes": ledger.total_bytes,
            **(
                _directed(ledger.directions, slice(None), ledger.unassigned)
                if ledger.directions
                else {}
            ),
            **({"is_upper_bound": True} if is_secret else _on_the_wire(server, seconds)),
            "spend": ledger.spend,
            "priced": ledger.costs.priced,
            "modelled_seconds": ledger.modelled_seconds,
        },
    }


def with_bytes(server: Server, clients: Mapping[str, ClientScores]) -> dict[str, ClientScores]:
    """Every enrolled client, scored or not, with its traffic so far."""
    # A client's bytes would tell how often it was drawn.
    if server.hides_cohort or not (directions := server.ledger.directions):
        return dict(clients)
    names = server.enrolment.roster.names
    return {
        names[client]: clients.get(names[client], ClientScores()).model_copy(
            update=_directed(directions, client)
        )
        for client in server.selector.pool.tolist()
    }


def final_scores(server: Server, last: RoundResult) -> dict[str, Any]:
    """At the threshold of the saved model, where the rounds' lines have the likelier class."""
    task = deciding_task(server, last.pooled_ranks("validation"))
    last, names = last.recounted(task), server.enrolment.roster.names
    line, terms = server.line(last, task), server.model.local.scalarization.terms
    test, validation = (last.main_scores(split, task) for split in ("test", "validation"))
    worst_of = min if task.higher_is_better else max
    worst = worst_of(test, key=test.__getitem__, default=None)
    clients = dict(line.clients)
    for client, evidence in _evidence_by_client(last, task).items():
        own = clients[names[client]].model_dump(exclude_unset=True)
        clients[names[client]] = ClientScores(**own, **evidence)
    return {
        "test": line.test,
        **_overall_evidence(server, last, task),
        **task.decision_fields(),
        "validation": line.validation,
        "objective": line.objective,
        "criteria": line.criteria,
        "moving_criteria": [term.spec for term in terms if term.criterion.is_moving],
        "worst_client": None if worst is None else names[worst],
        "worst_client_accuracy": worst_of(test.values(), default=None),
        "client_accuracy_std": statistics.pstdev(test.values()) if test else None,
        "worst_validation_accuracy": worst_of(validation.values(), default=None),
        "clients": clients,
        **{
            name: value for stage in server.stages for name, value in stage.summary_fields().items()
        },
        **({"constraints": line.constraints} if line.constraints else {}),
        **({"personal": _personal(server, last)} if server.model.local.personalisation else {}),
    }


def with_calibration(server: Server, last: RoundResult, scores: dict[str, Any]) -> dict[str, Any]:
    """The `final_scores` with the test samples' calibration, and each client's Brier score."""
    task, names = server.model.task, server.enrolment.roster.names
    if last.noised_test or (server.terms.withholds_scores and last.central_test):
        return scores
    tallies, clients = last.tallies.get("test", {}), dict(scores["clients"])
    for client, tally in tallies.items() if last.is_detailed else ():
        if own := calibration_of([tally], task):
            clients[names[client]] = clients[names[client]].model_copy(
                update={"brier": own["brier"]}
            )
    overall = [last.central_test] if last.central_test else tallies.values()
    return scores | calibration_of(overall, task) | {"clients": clients}


def calibration_of(tallies: Iterable[Tally], task: Task) -> dict[str, Any]:
    if not task.is_ranked:
        return {}
    is_mirrored = bool(task.decision and not task.decision.positive)
    return calibration_fields(tallies, is_mirrored, bool(task.schema.class_names))


def _overall_evidence(server: Server, last: RoundResult, task: Task) -> dict[str, Any]:
    if noised := last.noised_test:
        return {"test_samples": noised.samples, "intervals": noised.intervals}
    if not (overall := last.overall_test()):
        return {}
    if not (server.terms.withholds_scores and last.central_test):
        return task.evidence(overall)
    # The class counts would follow from any other interval.
    intervals = {name: each for name, each in task.intervals(overall).items() if name == "accuracy"}
    return {"test_samples": overall.samples, **({"intervals": intervals} if intervals else {})}


def _personal(server: Server, last: RoundResult) -> dict[str, Any]:
    task, names, split = server.model.task, server.enrolment.roster.names, PERSONAL_SPLITS["test"]
    own, tallies = last.main_scores(split, task), last.tallies.get(split, {})
    worst = (min if task.higher_is_better else max)(own, key=own.__getitem__, default=None)
    tags = server.states.staged_tags.items()
    return {
        **(last.pooled(split, task) or {}),
        "worst_client": None if worst is None else names[worst],
        "worst_client_accuracy": None if worst is None else own[worst],
        "validation": last.pooled(PERSONAL_SPLITS["validation"], task),
        "clients": {
            names[client]: task.scores(tally if last.is_detailed else tally.unranked())
            for client, tally in tallies.items()
        },
        **({"kept_in": {names[client]: tag for client, tag in tags}} if tags else {}),
    }


def deciding_task(server: Server, validation_ranks: bytes) -> Task:
    """The task of the model that ranked its validation samples so.

    Where they cannot meet the threshold's rule, it predicts the likelier class.
    """
    task = server.model.task
    decision = task.decision and server.threshold.decision(task.decision.positive, validation_ranks)
    return task.deciding(decision) if decision else task


def _directed(
    directions: Directions, clients: int | slice, others: Sequence[int] = (0, 0)
) -> dict[str, int]:
    down, up = (int(each[clients].sum()) for each in directions)
    return {"down_bytes": down + others[0], "up_bytes": up + others[1]}


def _on_the_wire(server: Server, seconds: Sequence[float]) -> dict[str, Any]:
    ledger, overheads = server.ledger, server.overheads
    if not overheads.is_on:
        return {}
    if not overheads.link:
        seconds = [ledger.modelled_seconds / max(1, server.rounds)] * server.rounds
    enrolment = server.enrolment
    idle = overheads.connection.idle_bytes(seconds, len(enrolment.roster), enrolment.n_sc)
    return {"parts": ledger.by_part, "idle_bytes": idle}


def _evidence_by_client(last: RoundResult, task: Task) -> dict[int, dict[str, Any]]:
    tallies = last.tallies.get("test", {})
    if not last.is_detailed:
        return {client: {"test_samples": tally.samples} for client, tally in tallies.items()}
    has_room = len(tallies) * len(task.schema.class_names) ** 2 <= _MOST_CLIENTS_CELLS
    return {client: task.evidence(tally, has_room) for client, tally in tallies.items()}
