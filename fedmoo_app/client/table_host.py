"""The clients' side of a round for trees and linear models. It needs no torch."""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.seeds import generator
from fedmoo_app.client.downloads import ModelFiles, failed_reply, unreadable
from fedmoo_app.client.stage import ClientStage, active, own_answer
from fedmoo_app.client.tallies import as_sent
from fedmoo_app.client.uploads import Uploader
from fedmoo_app.data.clients.federation import HostData
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.privacy.randomness import lasting_secret, secret_stream
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import NOISED, Reply, Request, SumWeights, Work
from fedmoo_app.protocol.protection import UNNOISED_REFUSAL, Noising
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.protocol.statistics import ScoreQuery
from fedmoo_app.records.schema import Schema
from fedmoo_app.strategies.update_path import SumsPath
from fedmoo_app.tabular import LINEAR
from fedmoo_app.tabular.boosting import Cohort, penalty_of
from fedmoo_app.tabular.features import Doubles, Features, Integers
from fedmoo_app.tabular.fitting import Allowance, Fit
from fedmoo_app.tabular.history import Model, Replay, joined
from fedmoo_app.tabular.linear import Design
from fedmoo_app.tabular.rows import (
    ClientRows,
    Disclosure,
    Noise,
    Objective,
    OwnLoss,
    Rows,
    is_own_objective,
)
from fedmoo_app.tasks.metrics.class_tally import class_tally, cross_entropies
from fedmoo_app.tasks.metrics.noised_scores import cell_count, cell_of
from fedmoo_app.tasks.metrics.tally import Tally

# Smaller clients spend their time in Python, where threads only get in each other's way.
_VALUES_FOR_THREADS = 10_000


class TableHost:
    """Hosts any of its data's clients. A site has `files`, in which it keeps the history."""

    description = "sums over a table's rows, on the CPU, without torch"

    def __init__(
        self,
        settings: HostSettings,
        data: HostData,
        stages: Sequence[ClientStage],
        workers: int = 1,
        files: ModelFiles | None = None,
    ) -> None:
        self._settings, self._data, self._stages, self._files = settings, data, stages, files
        self._features = Features(data.dataset.schema)
        self._design, self._replay = (
            Design(self._features),
            Replay(self._features, settings.model.seed),
        )
        size = np.mean([len(own.shard.train) for own in data.clients.values()])
        is_large = workers > 1 and size * self._features.outputs >= _VALUES_FOR_THREADS
        self._pool = ThreadPoolExecutor(workers, "fedmoo-client") if is_large else None
        self._rows: dict[int, tuple[ClientRows, Rows]] = {}

    def answer(self, request: Request) -> Iterator[Reply]:
        """One reply a client, in client order."""
        clients = sorted(request.work)
        if request.is_keying:
            return (own_answer(self._stages, request, client) for client in clients)
        try:
            model = self._replay(b"") if request.baseline else self._received(request)
        except ValueError as error:
            return (unreadable(client, error) for client in clients)
        if model is None:
            return (Reply(client, lacks="base") for client in clients)
        serve = functools.partial(self._serve, request, model)
        return self._pool.map(serve, clients) if self._pool else map(serve, clients)

    def baseline(self, request: Request, client: int) -> tuple[Vector, Reply]:
        """A client's own model with its scores, for a caller in this process."""
        model = self._fitted_alone(request, client)
        weights: NDArray[Any] = np.frombuffer(model.history, np.uint8)
        return weights, self._scored(request, model, client)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _received(self, request: Request) -> Model | None:
        files = self._files
        if (history := joined(files.history() if files else b"", request.weights)) is None:
            return None
        model = self._replay(history)
        if files:
            files.keep_history(history)
        # The threads are to share one draw of the candidates.
        assert model.steps.ndim == 1
        return model

    def _serve(self, request: Request, model: Model, client: int) -> Reply:
        try:
            with np.errstate(all="ignore"):
                if request.baseline:
                    return self.baseline(request, client)[1]
                reply = self._scored(request, model, client)
                if Work.TRAIN in request.work[client]:
                    self._add_sums(request, model, reply)
        except Exception as error:
            return failed_reply(client, error)
        return reply

    def _add_sums(self, request: Request, model: Model, reply: Reply) -> None:
        client, seed, rows = reply.client, self._settings.model.seed, self._own(reply.client)[0]
        weight = (request.get(SumWeights) or SumWeights()).by_client.get(client, 1.0)
        rng = generator(seed, "sums", request.server_round, client)
        reals: Doubles = np.zeros(0)
        if self._settings.terms.privacy:
            integers = rows.noised_sums(model, weight, rng, self._noise(request, client))
            reply.metrics[NOISED] = 1.0
        else:
            integers, reals = rows.sums(model, weight, rng, request.withholds_loss)
            reply.metrics["train_loss"] = rows.train_loss
        path = SumsPath(len(integers), len(reals))
        uploader = Uploader(request, path, active(self._stages, request), seed)
        reply.update = uploader.upload(reply, np.append(integers, reals))

    def _noise(self, request: Request, client: int) -> Noise:
        """A round is one Gaussian step over all rows, and must have been accounted as one."""
        terms, noising = self._settings.terms, request.get(Noising)
        if not (terms.privacy == "sample" and noising and noising.sampling_rate == 1):
            raise FedmooError(UNNOISED_REFUSAL)
        stream = secret_stream(terms.privacy_seed, "sums", request.server_round, client)
        shares = self._shares("train", self._data.clients[client].shard.train)
        return Noise(noising.clip, noising.noise_multiplier, stream.normal, shares)

    def _shares(self, split: str, rows: Integers) -> Doubles:
        """The rows of a subject count 1 together."""
        dataset = self._data.dataset
        subjects = dataset.subject_test if split == "test" else dataset.subject_train
        if not len(subjects):
            return np.ones(len(rows))
        _, places, counts = np.unique(subjects[rows], return_inverse=True, return_counts=True)
        return np.asarray(1 / counts[places])

    def _scored(self, request: Request, model: Model, client: int) -> Reply:
        reply, work, (own, test) = Reply(client), request.work[client], self._own(client)
        if Work.OBJECTIVE in work:
            reply.metrics["objective"] = own.mean_objective(model)
        splits = (Work.VALIDATE, "validation", own.validation), (Work.TEST, "test", test)
        shard, losses = self._data.clients[client].shard, functools.partial(self._losses, model)
        for flag, split, rows in splits:
            if flag in work and len(rows):
                tally = self._tally(self._outputs(model, rows), rows.targets)
                reply.tallies[split] = as_sent(tally, split, work, self._data, shard, losses)
        if query := request.get(ScoreQuery):
            seed = self._settings.terms.privacy_seed
            stream = secret_stream(seed, "scores", request.server_round, client)
            counts = query.noise_multiplier * stream.normal(cell_count(query.edges))
            shares = self._shares("test", shard.test)
            for logits, label, share in zip(
                self._outputs(model, test), test.targets, shares, strict=True
            ):
                counts[cell_of(logits, int(label), query.edges)] += share
            reply.noised_counts = counts.round(2).tolist()
        return reply

    def _outputs(self, model: Model, rows: Rows) -> Vector:
        return self._features.as_task_outputs(rows.margins(model))

    def _losses(self, model: Model, dataset: Dataset) -> Doubles:
        """The same as the task's own `sample_losses`, of each training row."""
        rows = Rows(dataset, "train", np.arange(len(dataset.y_train)), self._design)
        if not self._features.is_regression:
            return cross_entropies(self._outputs(model, rows), rows.targets)
        errors = rows.margins(model) - self._features.standardised_targets(rows.targets)
        return np.asarray(np.square(errors).mean(axis=0))

    def _tally(self, outputs: Vector, targets: NDArray[Any]) -> Tally:
        """The same sums as the task's own `tally`."""
        if not self._features.is_regression:
            return class_tally(outputs, targets, outputs.argmax(axis=1))
        mean, scale = self._features.target_scaling
        deviations = targets.reshape(outputs.shape) - mean
        errors = scale * outputs - deviations
        parts = np.ones_like(errors), abs(errors), errors**2, deviations, deviations**2
        names = "count", "absolute", "squared", "deviation", "spread"
        sums = {name: part.sum(axis=0).tolist() for name, part in zip(names, parts, strict=True)}
        return Tally(len(targets), float(np.square(errors / scale).mean(axis=1).sum()), sums)

    def _fitted_alone(self, request: Request, client: int) -> Model:
        """The run's algorithm with one client. No sum leaves it, so none is withheld."""
        assert request.baseline is not None
        settings, own, rows = self._settings, self._data.clients[client], self._new_rows(client, 0)
        name, rounds = settings.model.model, settings.local.num_server_rounds
        penalty = penalty_of(settings.local, self._features)
        fit = Fit.sized(self._features, name, Allowance(rounds), penalty)
        cohort = Cohort.of(own.label_counts[None], len(own.shard.train), self._features)
        model = fit.begin(self._replay(b""), cohort)
        for number in range(rounds):
            if fit.stop_reason:
                break
            sums = rows.sums(model, 1.0, generator(settings.model.seed, "sums", number, client))
            model = fit.next(model, np.concatenate(sums), cohort, is_whole=True)
        return model.extended(fit.closing(model))

    def _own(self, client: int) -> tuple[ClientRows, Rows]:
        if client not in self._rows:
            test = Rows(
                self._data.dataset, "test", self._data.clients[client].shard.test, self._design
            )
            self._rows[client] = self._new_rows(client, self._data.least_rows), test
        return self._rows[client]

    def _new_rows(self, client: int, least_rows: int) -> ClientRows:
        own, dataset, design = self._data.clients[client], self._data.dataset, self._design
        loss = None
        if is_own_objective(own.objective):
            loss = _by_autograd(own.objective, self._settings.model.task, dataset.schema)
        objective = Objective(own.objective, self._features, own.label_counts, loss)
        splits = own.shard.train, own.shard.validation
        train, validation = (Rows(dataset, "train", rows, design) for rows in splits)
        # A site's dataset has only its own rows.
        others = len(dataset.y_train) - len(train) if self._files else len(validation)
        is_exact = self._settings.model.model == LINEAR
        is_masked = self._settings.terms.secure_aggregation
        has_secret = self._files and least_rows > 1 and not is_exact
        secret = lasting_secret(locations.home() / "noise-key") if has_secret else b""
        rule = Disclosure(least_rows, others, is_exact, is_masked, secret)
        return ClientRows(train, validation, design, objective, rule)


def _by_autograd(spec: str, task_name: str, schema: Schema) -> OwnLoss:
    """A user's objective. It alone needs torch."""
    import torch

    from fedmoo_app.tasks.build import build_task
    from fedmoo_app.tasks.objectives import build_objective

    features, task = Features(schema), build_task(task_name, schema)
    objective = build_objective(spec, task, np.ones(1, np.int64))
    # The built-in loss of a regression is a mean over its targets, and is differentiated halved.
    factor = features.outputs / 2 if features.is_regression else 1

    def loss(margins: Doubles, targets: NDArray[Any]) -> tuple[float, Doubles]:
        outputs = torch.from_numpy(features.as_task_outputs(margins)).requires_grad_()
        with torch.enable_grad():
            total = objective(outputs, torch.tensor(targets)) * len(targets)
        (gradient,) = torch.autograd.grad(total, outputs)
        return float(total.detach()), factor * gradient.double().numpy().T[-features.outputs :]

    return loss
