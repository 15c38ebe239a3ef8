"""What a run must have in common with the checkpoint that it continues, and when one is written."""

import contextlib
import hashlib
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.locations import expanded
from fedmoo_app.base.text import listed
from fedmoo_app.data.clients.federation import Federation
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.protocol.layout import Role
from fedmoo_app.records.checkpoint import Checkpoint, State, read_checkpoint
from fedmoo_app.records.plan import Counts
from fedmoo_app.records.run_folder import CLIENT_STATE, PRIVACY_LOG
from fedmoo_app.records.stored_config import migrated
from fedmoo_app.runs.folder import RunFolder, check_unlocked, holds_no_rounds, using
from fedmoo_app.runs.frozen_tensors import keep_frozen, with_frozen, without_frozen
from fedmoo_app.runs.saved.model_file import description_in, model_file
from fedmoo_app.server.model import ServerModel
from fedmoo_app.server.server import Server
from fedmoo_app.settings import Settings
from fedmoo_app.stages.privacy.stage import Privacy
from fedmoo_app.tabular import TABLE_MODELS

_CLOSE = 0.8
_LEAST_SECONDS_BETWEEN = 5.0
_LARGEST_SHARE_OF_TIME = 0.02
_SAMPLED_BYTES = 2**23


def checkpoint_to_resume(settings: Settings) -> Checkpoint | None:
    """None where no round was ever recorded, so that one command can start and restart a run."""
    if not settings.output_dir:
        problem = "must name the folder of the run to resume"
        raise SettingError("output-dir", "", problem, "results/first")
    folder = expanded(settings.output_dir)
    with using(settings.output_dir):
        check_unlocked(folder)
        saved = read_checkpoint(folder)
        if not (saved or holds_no_rounds(folder)):
            problem = "holds no checkpoint to resume from, and is not an empty folder"
            raise SettingError("output-dir", settings.output_dir, problem, "results/first")
    if saved:
        _check_settings(as_resumed(settings, saved), saved)
    return saved


def as_resumed(settings: Settings, saved: Checkpoint) -> Settings:
    """With the keys that its plan set. Larger limits, or more rounds, keep the bytes a round."""
    then = _config_of(saved, settings)
    planned = {key: then[key] for key in saved.counts.settings.keys() - settings.chosen_keys}
    if "num-server-rounds" in planned and settings.schedule != "cosine":
        growth = _growth(settings.as_config() | planned, then, saved.counts)
        planned["num-server-rounds"] = math.floor(growth * then["num-server-rounds"])
    if "pace-mb" in planned:
        rounds = planned.get("num-server-rounds", settings.num_server_rounds)
        growth = max(1, rounds / then["num-server-rounds"])
        planned["pace-mb"] = round(growth * then["pace-mb"], 6)
    is_of_counts = saved.counts.plan and saved.counts.plan.scope == "counts"
    if is_of_counts and settings.scope == "all" and "plan-scope" not in settings.chosen_keys:
        # Earlier releases planned only the counts by default.
        planned["plan-scope"] = "counts"
    return as_it_trained(settings, saved).updated(planned)


def as_it_trained(settings: Settings, saved: Checkpoint) -> Settings:
    """With the values that it had, where a default depends on the budget or on the release."""
    then = _config_of(saved, settings)
    if "trainable" in settings.task_defaults:
        settings = settings.updated({"trainable": then["trainable"]})
    defaults = settings.task_defaults
    unplanned = defaults.keys() - saved.counts.settings.keys()
    return settings.updated({key: then[key] for key in unplanned if then[key] != defaults[key]})


def _config_of(saved: Checkpoint, settings: Settings) -> dict[str, Any]:
    """A run from before a key existed ran as with its default."""
    defaults = {name: key.default for name, key in settings.declared.items()}
    return defaults | migrated(saved.config)


def _growth(now: dict[str, Any], then: dict[str, Any], counts: Counts) -> float:
    """The smallest factor by which a user's limit has grown, among those that bound the plan."""
    assert counts.plan is not None
    chosen = counts.plan.chosen
    share = then["num-server-rounds"] / (chosen.rounds or 1)
    planned = {
        "budget-mb": chosen.megabytes,
        "pace-mb": chosen.megabytes,
        "budget-spend": chosen.spend,
        "budget-seconds": chosen.modelled_seconds,
    }
    growths = [
        now[key] / then[key]
        for key, amount in planned.items()
        if now[key]
        and key not in counts.settings
        and 0 < then[key] * _CLOSE < share * (amount or 0)
    ]
    return float(max(1, min(growths, default=1)))


def _check_settings(settings: Settings, saved: Checkpoint) -> None:
    now, then = settings.as_config(), _config_of(saved, settings)
    rules = {name: key.resume for name, key in settings.declared.items()}
    name = ModelName.parse(settings.model)
    if saved.base_revision and name and name.commit() == saved.base_revision:
        then["model"] = now["model"]
    changed = [key for key in now if rules[key] == "fixed" and now[key] != then[key]]
    if changed:
        key, *others = changed
        problem = "differs from the run to resume"
        if others:
            problem += f", which also had {', '.join(f'{each}={then[each]}' for each in others)}"
        raise SettingError(key, now[key], problem, then[key])
    # A plan's cosine is stretched with the budget, and its rate rises again.
    is_own_cosine = settings.schedule == "cosine" and "schedule" not in saved.counts.settings
    if is_own_cosine and settings.num_server_rounds != then["num-server-rounds"]:
        problem = (
            "differs from the run to resume, whose schedule=cosine is stretched over its rounds"
        )
        key = "num-server-rounds"
        raise SettingError(key, settings.num_server_rounds, problem, then[key])
    done = saved.server["rounds"]
    if settings.num_server_rounds < done:
        problem = f"is fewer than the {done} rounds that the run to resume has done"
        raise SettingError("num-server-rounds", settings.num_server_rounds, problem, done)
    for key, rule in rules.items():
        if rule == "grows" and (float(now[key]) or math.inf) < (float(then[key]) or math.inf):
            problem = "is tighter than that of the run to resume; a budget may only grow"
            raise SettingError(key, now[key], problem, then[key])
    if then["pace-mb"] and not settings.pace_mb:
        raise SettingError("pace-mb", 0.0, "differs from the run to resume", then["pace-mb"])


def check_same_clients(settings: Settings, federation: Federation, saved: Checkpoint) -> None:
    now, then = federation.roster.names, saved.clients
    if now != then:
        raise FedmooError(
            f"The sites differ from those of the run to resume. "
            f"Missing: {listed(sorted({*then} - {*now})) or 'none'}. "
            f"New: {listed(sorted({*now} - {*then})) or 'none'}."
        )
    if _data_digest(federation) == saved.data:
        return _check_same_features(settings, federation.schema.feature_names, saved)
    if federation.data is None:
        raise FedmooError("The sites' data or priorities differ from those of the run to resume.")
    problem = "its samples differ from those of the run to resume"
    raise SettingError("dataset", settings.dataset, problem, saved.config["dataset"])


def _check_same_features(settings: Settings, now: tuple[str, ...], saved: Checkpoint) -> None:
    """The same values under other names are other data. An older run's model has its names."""
    then: Sequence[str] | None = saved.feature_names
    if then is None:
        with contextlib.suppress(FedmooError):
            description = description_in(model_file(settings.output_dir))
            then = description.feature_names if description else None
    for name, earlier in zip(now, then or (), strict=False):
        if name != earlier:
            raise FedmooError(
                f'The columns differ from those of the run to resume: "{name}" stands where it '
                f'had "{earlier}".'
            )


def restore(server: Server, settings: Settings, saved: Checkpoint) -> None:
    if _costs_digest(server) != saved.costs:
        problem = "the clients' costs differ from those of the run to resume"
        then = saved.config["client-costs"]
        raise SettingError("client-costs", settings.client_costs, problem, then)
    state, layout = saved.server, server.model.layout
    size, due = len(state["weights"]), layout.parameters + layout.buffers
    if settings.model in TABLE_MODELS:
        state, fits = with_frozen(state, expanded(settings.output_dir), server.model), True
    elif saved.weights_hold_frozen:
        fits = size == due + layout.frozen
    else:
        if size == due:
            state = with_frozen(state, expanded(settings.output_dir), server.model)
        fits = size == due and state["frozen"]["values"].nbytes == layout.frozen_nbytes
    if not fits:
        problem = f"the run to resume had {size:,} weights, and this one has other tensors"
        raise SettingError("model", settings.model, problem, saved.config["model"])
    if not np.array_equal(server.selector.pool, saved.pool):
        raise FedmooError(
            "The pool of clients differs from that of the run to resume. Resume with the releases "
            "of fedmoo, NumPy and SciPy that began it."
        )
    server.states.spill_to(expanded(settings.output_dir).absolute() / CLIENT_STATE)
    server.restore(_frozen_taken_out(state, server.model) if saved.weights_hold_frozen else state)
    server.states.check_files()


def _frozen_taken_out(state: State, model: ServerModel) -> State:
    """Format 1 kept every entry of the layout in one float32 vector, in the layout's order."""
    entries, own = model.layout.entries, model.state_dict(model.initial_weights)
    sizes = [entry.size for entry in entries]
    parts = torch.from_numpy(state["weights"]).split_with_sizes(sizes)
    tensors = {}
    for entry, part in zip(entries, parts, strict=True):
        values = part if own[entry.name].is_floating_point() else part.round()
        tensors[entry.name] = values.view(entry.shape)
    model.take_state_dict(tensors, strict=False)
    # Cut from the vectors, not read from the model, where an averaged count would be rounded.
    is_kept = np.repeat([entry.role is not Role.FROZEN for entry in entries], sizes)
    weights = {key: state[key][is_kept] for key in ("weights", "previous_weights")}
    return state | weights | {"frozen": {"values": model.frozen, "paid": False}}


def pause_after(writing_seconds: float) -> float:
    """Seconds to the next checkpoint."""
    return max(_LEAST_SECONDS_BETWEEN, writing_seconds / _LARGEST_SHARE_OF_TIME)


class Checkpointer:
    """Notes every round boundary, which costs next to nothing, and writes one now and then."""

    def __init__(
        self,
        folder: RunFolder,
        server: Server,
        settings: Settings,
        federation: Federation,
        counts: Counts,
    ) -> None:
        self._folder, self._server = folder, server
        server.states.spill_to(folder.path / CLIENT_STATE)
        if privacy := server.stages.get(Privacy):
            privacy.journal.keep_in(folder.path / PRIVACY_LOG)
        self.boundary = server.state()
        self._identity = Checkpoint(
            config=settings.as_config(),
            counts=counts,
            clients=federation.roster.names,
            data=_data_digest(federation),
            costs=_costs_digest(server),
            pool=server.selector.pool,
            server={},
            feature_names=list(federation.schema.feature_names),
            late=federation.late,
            base_revision=server.model.base_revision,
            conventions=settings.conventions,
            implied_keys=dict(settings.origin.implied_keys),
        )
        self._written: State | None = None
        self._due = 0.0

    def note_boundary(self) -> None:
        self.boundary = self._server.state()
        # Real sites keep their state of only the last few rounds, and a lost round costs privacy.
        is_urgent = self._server.states.tags or self._server.stages.get(Privacy)
        if is_urgent or time.monotonic() >= self._due:
            self.write()

    def write(self) -> None:
        if self._written is self.boundary:
            return
        keep_frozen(self._folder.path, self._server.model)
        start = time.monotonic()
        state = without_frozen(self.boundary, self._server.model)
        self._folder.write_checkpoint(replace(self._identity, server=state))
        self._server.states.note_checkpoint(state)
        self._written, took = self.boundary, time.monotonic() - start
        self._due = time.monotonic() + pause_after(took)


def _data_digest(federation: Federation) -> str:
    """Hashes all labels, evenly spaced samples, and the scaling, which almost any edit changes."""
    roster = federation.roster
    arrays: list[NDArray[Any]] = [roster.label_counts, roster.priorities]
    schema = federation.schema
    arrays += [np.array(schema.mean, np.float32), np.array(schema.std, np.float32)]
    arrays += [np.array(schema.class_names, str), np.array(schema.target_mean, np.float32)]
    if federation.data:
        dataset = federation.data.dataset
        arrays += [dataset.y_train, dataset.y_test, dataset.group_train, dataset.group_test]
        for x in (dataset.x_train, dataset.x_test):
            if isinstance(x, np.ndarray):
                arrays.append(x[:: 1 + x.nbytes // _SAMPLED_BYTES])
            else:
                arrays.append(np.array(dataset.fingerprint))
    return _digest(arrays)


def _costs_digest(server: Server) -> str:
    costs = server.enrolment.costs
    values = np.array([costs.price, costs.bandwidth, costs.speed, costs.availability])
    # Drawn costs may differ in their last bit from one machine to the next.
    return _digest([values.astype(np.float32)])


def _digest(arrays: list[NDArray[Any]]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()
