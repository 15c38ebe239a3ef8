"""Writes a run's last model and its best one, each with its own threshold."""

from pathlib import Path
from typing import Any

from fedmoo_app.base.files import write_atomically
from fedmoo_app.data.loading import names_function
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.records.run_folder import (
    BEST_MODEL,
    MODEL,
    XGBOOST_MODEL,
    BestRound,
    ModelDescription,
)
from fedmoo_app.records.table_keys import TableKeys
from fedmoo_app.runs.folder import weights_sha256, write_model
from fedmoo_app.runs.job import Job
from fedmoo_app.runs.summary import deciding_task
from fedmoo_app.tabular import TREES
from fedmoo_app.tabular.features import Features
from fedmoo_app.tabular.modules import Trees, as_xgboost
from fedmoo_app.tasks.base import Task


def save_models(job: Job, folder: Path, validation_ranks: bytes) -> dict[str, Any]:
    """Returns their fields of the summary. The ranks are the last model's, if it was scored."""
    server, task = job.server, deciding_task(job.server, validation_ranks)
    fields = task.decision_fields()
    fields["weights_sha256"] = _save(job, folder / MODEL, server.model_to_save, task)
    if not (best := server.best):
        return fields
    weights = server.enrolment.update_path.downloaded(best.download)
    task = deciding_task(server, best.ranks)
    fields["best"] = BestRound(
        round=best.server_round,
        validation_loss=best.loss,
        threshold=task.decision.threshold if task.decision else None,
        weights_sha256=_save(job, folder / BEST_MODEL, weights, task),
    )
    return fields


def _save(job: Job, file: Path, weights: Vector, task: Task) -> str:
    settings, model, schema = job.settings, job.server.model, job.federation.schema
    state, personal = model.state_to_save(weights), model.local.personalisation
    drops_keys = settings.drop_columns and names_function(settings.dataset)
    description = ModelDescription(
        format=4 if schema.inputs else 3,
        model=model.name_of(weights),
        task=settings.task,
        trainable=settings.trainable,
        base_digest=model.published_digest,
        untrained=personal.local if personal else "",
        base_revision=model.base_revision,
        seed=settings.seed,
        label_column=settings.label_column,
        table=settings.pick(TableKeys),
        conventions=settings.conventions,
        has_noised_schema=job.federation.noised is not None,
        **schema.schema_fields(),
        **({"takes_unknown_ids": True} if settings.privacy and schema.vocabulary else {}),
        **({"dropped_keys": settings.drop_columns} if drops_keys else {}),
        **task.decision_fields(with_log_odds=True),
    )
    write_model(file, state, description)
    if description.model == TREES and file.name == MODEL:
        content = as_xgboost(Trees(state), Features(schema))
        write_atomically(file.with_name(XGBOOST_MODEL), content)
    return weights_sha256(state)
