"""A site that trains and scores a small built-in model through the kernels, without torch.

It reads the same batches and calls the same machine code as `ClientHost`, so the weights agree.
"""

import importlib.util
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.backends.rows import Epochs, Indices, Rows
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.machine import has_gpu_driver, usable_cores, with_spare_cores
from fedmoo_app.base.seeds import integer_seed
from fedmoo_app.client.downloads import ModelFiles, downloaded, failed_reply, unreadable
from fedmoo_app.client.site.terms import demands_privacy
from fedmoo_app.client.stage import ClientStage, active
from fedmoo_app.client.tallies import as_sent
from fedmoo_app.client.uploads import Uploader
from fedmoo_app.codecs.downlink import DeltaDecoder, MissingReferenceError
from fedmoo_app.data.clients.federation import HostData
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.kernels.architecture import Architecture
from fedmoo_app.kernels.stacked import architecture_of
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import PlainDescent, Reply, Request, Work
from fedmoo_app.protocol.layout import Entry, Layout, Role
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.records.schema import ID_KINDS, Schema
from fedmoo_app.records.site_config import SiteConfig
from fedmoo_app.strategies.update_path import UpdatePath
from fedmoo_app.tabular import TABLE_MODELS
from fedmoo_app.tabular.rows import is_own_objective
from fedmoo_app.tasks.metrics.class_tally import class_tally, cross_entropies
from fedmoo_app.tasks.metrics.tally import total
from fedmoo_app.tasks.networks.stacks import STACKS, Stack

BACKEND = "compiled kernels, on the CPU, without torch"


def is_only_light(config: SiteConfig) -> bool:
    return config.light or importlib.util.find_spec("torch") is None


def refuse_if_only_light(config: SiteConfig, obstacle: str) -> None:
    if obstacle and is_only_light(config):
        raise FedmooError(f"it is a light site, and {obstacle} needs torch")


def has_table_model(settings: HostSettings, schema: Schema) -> bool:
    """Under `model=auto`, a site is greeted with `trees-or-linear` whatever its data are."""
    return settings.model.model in TABLE_MODELS and schema.input_kind == "table"


def check_own_terms(config: SiteConfig, model: str) -> None:
    """Before its data are read, so that a light site names the key and not a missing module."""
    is_network, objective = model not in TABLE_MODELS, config.objective.strip()
    if is_own_objective(objective) or (is_network and objective not in ("", "cross-entropy")):
        refuse_if_only_light(config, f"objective={config.objective}")
    if is_network and config.privacy == "sample":
        refuse_if_only_light(config, "privacy=sample")
    if demands_privacy(config) and not importlib.util.find_spec("dp_accounting"):
        raise FedmooError("its privacy or max-epsilon needs dp-accounting, which it lacks")


def own_obstacle(settings: HostSettings, config: SiteConfig, objective: str, schema: Schema) -> str:
    """What of this site needs torch, in a run whose settings do not."""
    if has_table_model(settings, schema):
        return f"objective={objective}" if is_own_objective(objective) else ""
    if settings.model.task != "classification":
        return f"task={settings.model.task}"
    if settings.terms.privacy == "sample":
        return "privacy=sample"
    if objective.strip() != "cross-entropy":
        return f"objective={objective}"
    if schema.input_kind in ID_KINDS or len(schema.input_shape) not in (1, 3):
        return f"input-kind={schema.input_kind}"
    if settings.model.device == "auto" and has_gpu_driver() and not is_only_light(config):
        return "its GPU"
    architecture = _shaped(settings.model.model, schema)[1]
    if not architecture.is_within_limits:
        return f"a model for samples of shape {schema.input_shape}"
    try:
        from fedmoo_app.kernels.jit import check_possible

        check_possible()
    except Exception as error:
        return f"a machine on which the kernels cannot be compiled ({error})"
    return ""


def _shaped(model: str, schema: Schema) -> tuple[Stack, Architecture]:
    stack = STACKS.get(model, STACKS["cnn"])(schema.input_shape, len(schema.class_names))
    return stack, architecture_of(stack, schema.input_shape)


class LightHost:
    def __init__(
        self,
        settings: HostSettings,
        data: HostData,
        stages: Sequence[ClientStage],
        files: ModelFiles,
    ) -> None:
        from fedmoo_app.kernels.runtime import CompiledNetwork

        stack, architecture = _shaped(settings.model.model, data.dataset.schema)
        self._settings, self._kernels = settings, CompiledNetwork(architecture)
        self._data, ((self._client, own),) = data, data.clients.items()
        self._shard, self._seed, self._stages = own.shard, settings.model.seed, stages
        self._train, self._test = Rows(data.dataset, "train"), Rows(data.dataset, "test")
        layout = Layout((Entry("weights", (architecture.parameters,), Role.SHARED),))
        self._path, self._held = UpdatePath(settings.codecs, layout), None
        if self._path.sends_differences:
            self._held = DeltaDecoder(stack.first_weights(integer_seed(self._seed, "model")), files)

    def answer(self, request: Request) -> Reply:
        reply, work = Reply(self._client), request.work[self._client]
        try:
            weights = downloaded(request.weights, self._path, self._held)
        except (MissingReferenceError, ValueError) as error:
            return unreadable(self._client, error)
        spare = usable_cores() - 1
        try:
            with np.errstate(all="ignore"), with_spare_cores(lambda: spare):
                self._score(weights, work, reply)
                if Work.TRAIN in work:
                    self._learn(request, weights, reply)
        except Exception as error:
            return failed_reply(self._client, error)
        return reply

    def _learn(self, request: Request, weights: Vector, reply: Reply) -> None:
        plain = request.get(PlainDescent)
        assert plain is not None
        key, delta = (self._seed, request.server_round, self._client), np.zeros_like(weights)
        if len(self._shard.train):
            stretches = self._train.stretches(Epochs(self._shard.train, self._settings.local, key))
            loss = self._kernels.descend(weights, stretches, plain.descent, delta, as_change=True)
            reply.metrics["train_loss"] = loss
        reply.client_state = dict(request.client_state.get(self._client, {}))
        uploader = Uploader(request, self._path, active(self._stages, request), self._seed)
        reply.update = uploader.upload(reply, delta)

    def _score(self, weights: Vector, work: Work, reply: Reply) -> None:
        if work & (Work.OBJECTIVE | Work.RMS_LOSS):
            scored = self._logits(weights, self._train, self._shard.train)
            losses = np.concatenate([cross_entropies(*pair) for pair in scored])
            if Work.OBJECTIVE in work:
                reply.metrics["objective"] = float(losses.mean())
            if Work.RMS_LOSS in work:
                reply.metrics["rms_loss"] = float(np.sqrt(np.square(losses).mean()))
        splits = (Work.VALIDATE, "validation", self._train), (Work.TEST, "test", self._test)
        for flag, split, samples in splits:
            if flag in work and len(rows := getattr(self._shard, split)):
                scored = self._logits(weights, samples, rows)
                tally = total(class_tally(each, y, each.argmax(axis=1)) for each, y in scored)
                of_rows = partial(self._losses, weights)
                reply.tallies[split] = as_sent(tally, split, work, self._data, self._shard, of_rows)

    def _losses(self, weights: Vector, dataset: Dataset) -> NDArray[Any]:
        scored = self._logits(weights, Rows(dataset, "train"), np.arange(len(dataset.y_train)))
        return np.concatenate([cross_entropies(*pair) for pair in scored])

    def _logits(
        self, weights: Vector, samples: Rows, rows: Indices
    ) -> Iterator[tuple[Vector, NDArray[Any]]]:
        for x, y in map(samples.arrays, samples.pieces(rows)):
            yield self._kernels.logits(weights, x), y
