"""Train one design point."""

import hashlib
import json
import os
import statistics
from collections import deque
from collections.abc import Mapping
from typing import Any

from fedmoo_app.backends.devices import torch_threads
from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.log import silent
from fedmoo_app.data.loading import locate_dataset
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.records.base import Config
from fedmoo_app.records.design_point import CurveEntry, DesignPoint
from fedmoo_app.records.results import Scores
from fedmoo_app.records.run_folder import RoundLine
from fedmoo_app.records.stored_config import AUTO_KEYS, CHOSEN_GOAL_OF_AC60215
from fedmoo_app.runs.baselines import train_baselines
from fedmoo_app.runs.diagnostics.closing import closing_warnings
from fedmoo_app.runs.guarantee import protection_fields
from fedmoo_app.runs.inherited_keys import with_inherited_keys
from fedmoo_app.runs.job import Job, prepare
from fedmoo_app.runs.local import local_transport
from fedmoo_app.runs.paths import refuse_sites
from fedmoo_app.runs.planning.evidence import beyond_evidence
from fedmoo_app.runs.study import outside_test
from fedmoo_app.runs.summary import final_scores, progress_so_far
from fedmoo_app.runs.sweeps.point_data import DataVersions
from fedmoo_app.server.round import Observer
from fedmoo_app.server.round_result import RoundResult
from fedmoo_app.server.server import Server
from fedmoo_app.settings import DEFAULTS, Settings
from fedmoo_app.surrogate.paper.complexity import dataset_complexity

# They are local, but the ids of stored points depend on them.
_ALWAYS_IN_POINTS = ("resume", "tensorboard")
_CURVE_EVERY = 10
_SCORED_ROUNDS = 5
_MOST_CLIENTS_LISTED = 20
# In every entry of its curve, these would double the size of a point.
_ONLY_AT_THE_END = {"auc", "average_precision", "balanced_accuracy", "sensitivity", "specificity"}


def point_settings(settings: Settings) -> Config:
    """Without the keys that say where and how fast a point runs."""
    # Without `auto-keys`, a whole run's chosen goal would read as `auto`, which is another.
    has_goal = settings.scope == "all" and settings.goal == DEFAULTS["plan-goal"]
    kept = {*_ALWAYS_IN_POINTS, *[AUTO_KEYS] * (has_goal or _chose_default_goal(settings))}
    keys, config = settings.declared, _with_scope(settings).as_config()
    return {k: value for k, value in config.items() if k in kept or not keys[k].local}


def _with_scope(settings: Settings) -> Settings:
    """A stored point without a `plan-scope` of its own had only its counts planned."""
    return settings if settings.privacy else settings.replaced(plan_scope=settings.scope)


def point_id(settings: Settings) -> str:
    """The id of its settings and, after a hyphen, the digest of any files that it reads."""
    version = DataVersions().of(settings)
    return "-".join(filter(None, [settings_id(settings), version.digest if version else ""]))


def id_parts(point: Mapping[str, Any]) -> tuple[str, str]:
    """The settings' id and the data's digest of a stored point. Earlier releases had no digest."""
    own, _, digest = str(point["id"]).partition("-")
    return own, digest


def settings_id(settings: Settings) -> str:
    """Defaults are left out, so that a key added in a later release keeps old points' ids."""
    # A plan of the whole run keeps a key that was set to its default.
    settings = _with_scope(settings)
    telling = settings.chosen_keys if settings.scope == "all" else settings.changed()
    changed = {key: value for key, value in point_settings(settings).items() if key in telling}
    if _chose_default_goal(settings):
        # Stored points have the hash of this spelling.
        changed["plan-goal"] = CHOSEN_GOAL_OF_AC60215
    return hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:16]


def _chose_default_goal(settings: Settings) -> bool:
    """Under a budget that gives another plan than `auto`, though the stored value is the same."""
    return settings.is_planned and settings.has_budget and settings.goal == DEFAULTS["plan-goal"]


def train_point(settings: Settings) -> DesignPoint:
    """On one core."""
    refuse_sites(settings)
    with torch_threads(settings.threads):
        identity = point_id(settings)
        # A stored point is known by its settings, so `model=auto` stays the network in a sweep.
        own = with_inherited_keys(settings)
        job = prepare(own.updated({"model": own.model}), silent)
        assert job.federation.data is not None
        server, dataset = job.server, job.federation.data.dataset
        is_evidence = not beyond_evidence(settings, dataset.schema, dataset.is_lazy)
        is_evidence &= settings.scope == "counts"
        # A point's fields, and the scores that they hold.
        fields = {"loss": "loss"}
        fields |= {"accuracy": "accuracy"} if settings.task == DEFAULTS["task"] else {}
        fields |= {} if is_evidence else {"score": server.model.task.main_metric}
        curve = _Curve(server, fields)
        with local_transport(job.settings, job.federation, cores=1) as transport:
            last = server.run(transport, curve)
            outside, doubts = outside_test(job, transport, last)
            baselines = settings.baselines and train_baselines(job, transport, last, silent)
        if server.model.layout.local and not last.test:
            problem = "leaves the shared model untrained, and no client sent its own model's scores"
            raise SettingError("personalise", settings.personalise, problem, "finetune")
        # Only the last round has scores of the clients' own layers.
        recent = list(curve.recent)[-1 if server.model.layout.local else 0 :]
        scores = [result.test or server.model.test_scores(model) for result, model in recent]
    results = final_scores(server, last) | outside
    warnings = [*job.warnings, *closing_warnings(job, last), *doubts]
    remarks = {"warnings": warnings, "notes": _notes(job)}
    results |= {field: texts for field, texts in remarks.items() if texts}
    results.pop("confusion", None)
    results["clients"] = {
        name: own.model_dump(exclude_unset=True, exclude={"intervals", "confusion"})
        for name, own in results["clients"].items()
    }
    if job.counts.n_ac > _MOST_CLIENTS_LISTED or settings.validation_fraction == 0:
        del results["clients"]
        results.get("personal", {}).pop("clients", None)
    if baselines:
        is_listed = job.counts.n_ac <= _MOST_CLIENTS_LISTED
        omitted = set() if is_listed else {"clients"}
        results["baselines"] = baselines.model_dump(exclude_unset=True, exclude=omitted)
    medians: dict[str, Any] = {
        field: statistics.median(score[name] for score in scores) for field, name in fields.items()
    }
    if is_evidence:
        medians["complexity"] = dataset_complexity(dataset)
    # The adapter is chosen before the plan, and other defaults follow from it.
    used, listed = job.settings.as_config(), settings.as_config()
    adapted = {key: used[key] for key in settings.task_defaults if used[key] != listed[key]}
    if planned := adapted | job.counts.settings:
        results["planned_settings"] = planned
    return DesignPoint(
        format=1 if is_evidence else 2,
        id=identity,
        dataset=dataset.name,
        seed=settings.seed,
        settings=point_settings(settings),
        samples_per_client=float(job.federation.roster.sizes.mean()),
        classes=dataset.num_classes,
        **medians,
        curve=tuple(curve.entries),
        **protection_fields(job.settings, job.federation, server),
        **progress_so_far(server, curve.seconds) | results,
    )


def _notes(job: Job) -> list[str]:
    """They name files within the data's folder, as a point does not say where it ran."""
    path = locate_dataset(job.settings.dataset, job.settings.data_dir)
    folder = f"{path.resolve().parent}{os.sep}" if path else ""
    return [note.replace(folder, "") for note in job.notes]


class _Curve(Observer):
    def __init__(self, server: Server, fields: dict[str, str]) -> None:
        self._server, self._fields = server, fields
        self.recent: deque[tuple[RoundResult, Vector]] = deque(maxlen=_SCORED_ROUNDS)
        self.entries: list[CurveEntry] = []
        self.seconds: list[float] = []

    def on_model(self, result: RoundResult) -> None:
        weights = self._server.model_to_save
        self.recent.append((result, weights))
        is_due = result.server_round % _CURVE_EVERY == 0 and not self._server.model.layout.local
        if result.test is None and is_due:
            result.test = self._server.model.test_scores(weights)

    def on_result(self, result: RoundResult) -> None:
        self.seconds.append(result.seconds)
        if result.test:
            line = self._server.line(result)
            self.entries.append(
                CurveEntry(
                    round=line.round,
                    total_bytes=line.bytes.total,
                    spend=round(line.spend, 6),
                    modelled_seconds=round(line.modelled_seconds, 6),
                    **{field: round(result.test[name], 6) for field, name in self._fields.items()}
                    | self._clients_scores(line),
                )
            )

    def _clients_scores(self, line: RoundLine) -> dict[str, Any]:
        if not line.validation:
            return {}
        scores: dict[str, Any] = {
            "validation": self._brief(line.validation),
            "objective": line.objective,
            "criteria": line.criteria,
        }
        if self._server.enrolment.n_ac <= _MOST_CLIENTS_LISTED:
            clients = line.clients.items()
            scores["clients"] = {n: self._brief(c.validation) for n, c in clients if c.validation}
        return scores

    def _brief(self, scores: Scores) -> dict[str, Any]:
        omitted = _ONLY_AT_THE_END - {self._server.model.task.main_metric}
        return scores.model_dump(exclude_unset=True, exclude=omitted)
