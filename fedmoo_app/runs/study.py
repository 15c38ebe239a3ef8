"""What a study needs beside the scores: the table of the data, an outside test, calibration, and
which columns matter. Nothing here fails a run that has trained.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedmoo_app.base.text import counted, listed
from fedmoo_app.data.clients.federation import Federation
from fedmoo_app.data.readers.cells import normalise_name
from fedmoo_app.data.sites.description import MOST_DESCRIBED, Describer, Description
from fedmoo_app.protocol.exchange import Attentive, Reply, Request, Transport, Work
from fedmoo_app.records.results import ClientScores, DataTable, OutsideTest
from fedmoo_app.runs.job import Job
from fedmoo_app.runs.local import local_transport
from fedmoo_app.runs.status import HasSites
from fedmoo_app.runs.summary import calibration_of, deciding_task
from fedmoo_app.server.downloads import Download
from fedmoo_app.server.round_result import MOST_CLIENTS_DETAILED, RoundResult
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.metrics.importance import MOST_BLOCKS, MOST_TOLD, pooled_importance
from fedmoo_app.tasks.metrics.tally import Tally, total

# Of all the clients' columns together, beyond which only the pooled table is stored.
_MOST_CELLS = 20_000
_PRIVATE = (
    "Under privacy, the table of the data and the columns' importance are withheld, because they "
    "have no noise."
)
_NO_ROOM = "What is left of the budget cannot pay for {}."


def study_fields(job: Job, transport: Transport, last: RoundResult) -> dict[str, Any]:
    """Those of `Results` that only a run on a table has."""
    if not job.server.study.columns:
        return {}
    if job.settings.privacy:
        return {"study_notes": [_PRIVATE]}
    notes: list[str] = []
    found = {
        "data_table": job.server.study.has_table and _table(job, transport, notes),
        "importance": _importance(job, last, notes),
    }
    return {name: each for name, each in (found | {"study_notes": notes}).items() if each}


def table_alone(job: Job, transport: Transport) -> dict[str, Any]:
    """The fields of a run without rounds, which has nothing else to give."""
    notes: list[str] = []
    return {"data_table": _table(job, transport, notes), "study_notes": notes}


# The table of the data


class _SimulatedClients:
    """A description needs no model, so the process that holds the data makes it on any engine."""

    message_bytes = 0

    def __init__(self, federation: Federation, describer: Describer) -> None:
        hosts = (each for each in (federation.data, federation.outside.data) if each)
        self._data = {client: data for data in hosts for client in data.clients}
        self._describer = describer

    def exchange(self, request: Request) -> Iterator[Reply]:
        for client in sorted(request.work):
            data = self._data[client]
            own = self._describer.describe(
                data.dataset, data.clients[client].shard, data.least_rows
            )
            yield Reply(client, description=own)


def _table(job: Job, transport: Transport, notes: list[str]) -> DataTable | None:
    server, federation = job.server, job.federation
    study, names = server.study, federation.roster.addresses
    describer = Describer(federation.schema, normalise_name(job.settings.label_column))
    if not study.affords(study.described, study.description_bytes):
        notes.append(_NO_ROOM.format("the table of the data; num-server-rounds=0 gives it alone"))
        return None
    asked = [client for client in study.described.tolist() if _is_there(transport, names[client])]
    request = Request(
        server.rounds + 1, np.empty(0, np.float32), dict.fromkeys(asked, Work.DESCRIBE)
    )
    carrier = _SimulatedClients(federation, describer) if federation.data else transport
    told = {
        reply.client: reply.description
        for reply in server.ask_for_study(carrier, request, len(asked) * study.description_bytes)
        if reply.description and describer.is_sound(reply.description)
    }
    for clients, why in (
        (federation.roster.withholding, "whose scores key withholds figures of its training rows"),
        ({*study.described.tolist()} - told.keys(), "which sent no sound description"),
    ):
        if clients:
            sites = listed([repr(names[client]) for client in sorted(clients)], 5)
            notes.append(f"The table of the data leaves out site {sites}, {why}.")
    if study.columns > MOST_DESCRIBED:
        notes.append(f"The table has the first {MOST_DESCRIBED} of {study.columns:,} columns.")
    own = {client: each for client, each in told.items() if client < len(federation.roster)}
    tested = {client: each for client, each in told.items() if client not in own}
    if not told:
        return None
    pooled = describer.summary(list(own.values()))
    if len(own) > MOST_CLIENTS_DETAILED or len(own) * len(pooled.columns) > _MOST_CELLS:
        notes.append(f"The table is only pooled, as {len(own):,} clients are too many to list.")
        own = {}

    def by_name(descriptions: Mapping[int, Description]) -> dict[str, Any]:
        return {names[client]: describer.summary([each]) for client, each in descriptions.items()}

    return DataTable(pooled=pooled, clients=by_name(own), test_clients=by_name(tested))


def _is_there(transport: Transport, name: str) -> bool:
    state = transport.site_states[name].state if isinstance(transport, HasSites) else "idle"
    return state not in ("away", "offline")


# Which columns matter


def _importance(job: Job, last: RoundResult, notes: list[str]) -> dict[str, Any]:
    # A client without validation rows measures it on its test rows.
    study = job.server.study
    tallies = last.tallies.get("test", {}) | last.tallies.get("validation", {})
    asked = [tallies[client] for client in study.explainers.tolist() if client in tallies]
    if found := pooled_importance(asked, job.federation.schema, study.has_sample_losses):
        if study.columns > MOST_BLOCKS:
            notes.append(
                f"The {study.columns:,} columns were permuted in random blocks, so their "
                f"importance is a rough estimate. At most the {MOST_TOLD} highest are listed."
            )
        return found
    if study.lacked_bytes:
        notes.append(_NO_ROOM.format("the columns' importance"))
        return {}
    why = "no client that scored the model could measure it on enough held-out rows"
    if job.server.model.layout.local:
        why = f"the shared model of personalise={job.settings.personalise} has untrained layers"
    elif study.columns > MOST_BLOCKS and not study.has_sample_losses:
        why = f"a task of your own has it only for up to {MOST_BLOCKS} columns"
    notes.append(f"The columns' importance is missing, because {why}.")
    return {}


# The outside test


def outside_test(
    job: Job, transport: Transport, last: RoundResult
) -> tuple[dict[str, Any], list[str]]:
    """The field of `Results`, if any test client has scored the saved model, and the warnings."""
    server, federation = job.server, job.federation
    if not federation.roster.outside:
        return {}, []
    task = copy.copy(deciding_task(server, last.pooled_ranks("validation")))
    task.rows_per_subject = federation.outside.rows_per_subject
    with contextlib.ExitStack() as stack:
        if data := federation.outside.data:
            hosted = replace(federation, data=data)
            transport = stack.enter_context(local_transport(job.settings, hosted, cores=1))
        replies = _outside_replies(job, transport)
    tallies, warnings = {}, []
    for reply, rows in zip(replies, federation.outside.rows, strict=True):
        name = federation.roster.addresses[reply.client]
        own = [reply.tallies[split] for split in ("validation", "test") if split in reply.tallies]
        if why := reply.failure or _fault_of(own, task):
            warnings.append(f"Test client {name!r} has no scores: {why.rstrip('.')}.")
            continue
        tallies[name] = own
        if (unscored := rows - sum(each.samples for each in own)) > 0 and not job.settings.privacy:
            warnings.append(
                f"The outside test leaves out {counted(unscored, 'row')} of the {rows:,} at test "
                f"client {name!r}, such as those of a class that the model lacks. If its labels "
                "are coded in another way, match them with label-map."
            )
    if not tallies:
        return {}, warnings
    clients = {name: ClientScores(**_scored(own, task)) for name, own in tallies.items()}
    together = _scored([each for own in tallies.values() for each in own], task)
    return {"outside_test": OutsideTest(**together, clients=clients)}, warnings


def _outside_replies(job: Job, transport: Transport) -> list[Reply]:
    """One for each test client, in their order."""
    server, model, study = job.server, job.server.model, job.server.study
    download, numbers = server.final_download(), study.outside.tolist()
    away = transport.away(set(numbers), False) if isinstance(transport, Attentive) else set()
    replies = {client: Reply(client, failure="it is away") for client in away}
    server.ledger.held_back = 0
    is_fine = study.outside_bytes(download, is_fine=True) <= study.spare
    work = {client: study.outside_work(is_fine) for client in numbers if client not in away}
    frozen = model.frozen if model.frozen_download_bytes else None
    # A site that builds other initial or frozen tensors is asked again, and sent all of them.
    for sent, values in ((download, frozen), (Download.exactly(download.kept), model.frozen)):
        nbytes = study.outside_bytes(sent, is_fine) * len(work) // len(numbers)
        nbytes += len(work) * model.frozen.nbytes * (values is not frozen and frozen is None)
        if nbytes > study.left:
            failure = "what is left of budget-mb cannot pay for sending it the model"
            replies |= {client: Reply(client, failure=failure) for client in work}
            break
        request = Request(server.rounds + 1, sent.payload, work, {}, model.frozen_digest, values)
        request = request.including(
            *(each for stage in server.stages for each in stage.broadcast())
        )
        request = replace(
            request, own_weights=sent.own_payloads(list(work)), messages=request.messages_for(work)
        )
        replies |= {r.client: r for r in server.ask_for_study(transport, request, nbytes, sent)}
        work = {c: each for c, each in work.items() if replies[c].lacks or replies[c].lacks_frozen}
        if not work:
            break
    return [replies[client] for client in numbers]


def _fault_of(tallies: list[Tally], task: Task) -> str:
    if not tallies:
        return "it sent none"
    if not all(abs(each.loss_sum) < np.inf for each in tallies):
        return "the model's loss on its rows is not finite"
    are_whole = all(
        0 < each.samples < 2**40 and bool(each.ranks) == task.is_ranked for each in tallies
    )
    return "" if are_whole and all(map(task.is_possible, tallies)) else "its counts are impossible"


def _scored(tallies: list[Tally], task: Task) -> dict[str, Any]:
    tally = task.recounted(total(tallies))
    return {"test": task.scores(tally), **task.evidence(tally), **calibration_of(tallies, task)}
