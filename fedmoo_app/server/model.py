"""The server's own copy of the model: its start, its frozen tensors and its central scores."""

import contextlib
import copy
import time
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedmoo_app.backends.autograd import Autograd
from fedmoo_app.backends.build import blueprint_of, build_backend
from fedmoo_app.backends.cached_head import CachedHead
from fedmoo_app.backends.compiled import Compiled
from fedmoo_app.backends.devices import choose_device
from fedmoo_app.backends.flat import frozen_values
from fedmoo_app.backends.rows import Indices
from fedmoo_app.backends.samples import Samples
from fedmoo_app.backends.trial import try_out
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.registry import is_none
from fedmoo_app.base.seeds import generator
from fedmoo_app.base.text import listed
from fedmoo_app.data.clients.federation import Federation
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.exchange import LOCAL, PERSONAL, ClientState
from fedmoo_app.protocol.layout import Role
from fedmoo_app.protocol.settings import ModelSettings
from fedmoo_app.strategies.client_steps import Batch, Point, Training
from fedmoo_app.strategies.fairness import measure_groups
from fedmoo_app.strategies.local_training import LocalTraining
from fedmoo_app.tasks.metrics.tally import Tally
from fedmoo_app.tasks.networks.trainable import parse_trainable
from fedmoo_app.tasks.pretrained.base import Pretrained, digest_of, is_within, library_parts
from fedmoo_app.tasks.trial import trial_batch

_CPU = torch.device("cpu")
_TIMED_BATCHES, _TIMED_SECONDS = 4, 4.0


class ServerModel:
    """Of a network. Building one proves that it, the objectives and the criteria work."""

    def __init__(
        self,
        settings: ModelSettings,
        local: LocalTraining,
        federation: Federation,
    ) -> None:
        self._settings, self.local, self._data = settings, local, federation.data
        # The clients may have a GPU where the server has none.
        device = choose_device("cpu" if settings.device == "cpu" else "auto")
        own = self._data.dataset if self._data else None
        self._backend = build_backend(settings, federation.schema, device, own)
        self.task = self._backend.task
        self.task.rows_per_subject = federation.rows_per_subject
        self.blueprint = blueprint_of(settings, self.task)
        self._model = self._backend.model
        self.layout = self._model.layout
        self._built_weights = self._model.travelling(self._model.weights()).copy()
        self.initial_weights = self._built_weights
        self.frozen = self._model.frozen()
        self.frozen_digest = self._built_digest = self.layout.frozen_digest(self.frozen)
        is_compiled = isinstance(self._backend, Compiled)
        self._test = Samples(own, "test", device, is_compiled) if own else None
        self._reference: Batch | None = None
        # What each client of the pool is sent of the held-out samples.
        self.reference_bytes = 0
        if self._data and local.needs_held_out:
            dataset, rows = self._data.dataset, self._data.held_out
            x, y = Samples(dataset, "train", _CPU).fetch(rows)
            self._reference = x.to(device), y.to(device)
            self.reference_bytes = sum(part.nbytes for part in dataset.read("train", rows))
        module = self._model.module
        # Of a pretrained model that stays frozen.
        self.base_digest = ""
        if isinstance(module, Pretrained) and parse_trainable(settings.trainable).freezes:
            self.base_digest = module.base_digest()
        self._check_sites_bases(federation)
        self.base_revision = module.commit if isinstance(module, Pretrained) else ""
        self.warnings = try_out(self._backend, settings, local, self._data, self._reference)
        self._check_stability()

    def with_training(self, local: LocalTraining) -> "ServerModel":
        """A copy that shares the network."""
        other = copy.copy(self)
        other.local = local
        other._check_stability()
        return other

    @property
    def has_data(self) -> bool:
        return self._data is not None

    @property
    def is_on_cpu(self) -> bool:
        return self._model.vector.is_cpu

    @property
    def is_quick_to_test(self) -> bool:
        return self._test is not None and len(self._test) <= self.task.affordable_samples

    @property
    def has_held_out(self) -> bool:
        return self._data is not None and len(self._data.held_out) > 0

    @property
    def keeps_published_base(self) -> bool:
        """Whether its frozen tensors can be had again, from a model's name or its factory."""
        return self.frozen_digest == self._built_digest and bool(self._published)

    @property
    def published_digest(self) -> str:
        """Of the tensors that a saved model leaves out, if it leaves any."""
        if not self.keeps_published_base:
            return ""
        state = self._model.module.state_dict()
        return self.base_digest or digest_of(state[name] for name in self._published)

    @property
    def frozen_download_bytes(self) -> int:
        """What every client will need, as far as the server can tell: 0 if they build the same."""
        is_rebuilt = self.frozen_digest == self._built_digest and self._is_repeatable
        return 0 if is_rebuilt else self.layout.frozen_nbytes

    @property
    def builds_start(self) -> bool:
        """Whether clients build the initial parameters from the seed, as far as it can tell."""
        start, built = self.initial_weights, self._built_weights
        size = self.layout.parameters
        is_built = start is built or np.array_equal(start[:size], built[:size])
        return is_built and self._repeats_parameters

    def name_of(self, weights: Vector) -> str:
        """The `model` that its file names."""
        return self._settings.model

    def test_scores(self, weights: Vector) -> dict[str, float]:
        return self.task.scores(self.test_tally(weights))

    def test_tally(self, weights: Vector, rows: Indices | None = None) -> Tally:
        assert self._test is not None and self._data is not None
        self._model.load(weights)
        return self._backend.tally(self._test.chunks(self._data.dataset.usable("test", rows)))

    def trial_loss(self, weights: Vector) -> float:
        """On made-up samples."""
        self._model.load(weights)
        return self._backend.tally(iter([trial_batch(self.task, self._model.device)])).loss

    def held_out_loss(self, weights: Vector) -> float:
        assert self._data is not None
        self._model.load(weights)
        chunks = Samples(self._data.dataset, "train", _CPU).chunks(self._data.held_out)
        device = self._model.device
        moved = ((x.to(device), y.to(device)) for x, y in chunks)
        return self.task.scores(self._backend.tally(moved).unranked())["loss"]

    def head_inputs(self, rows: Indices) -> Tensor | None:
        """A frozen backbone's features of these training samples, if the run caches them."""
        if not (self._data and isinstance(self._backend, CachedHead)):
            return None
        chunks = Samples(self._data.dataset, "train", _CPU).chunks(rows)
        device = self._model.device
        return torch.cat([self._backend.head_inputs(x.to(device)).cpu() for x, _ in chunks])

    def seconds_a_sample(self) -> float:
        """To train a pretrained model on the data, from a few typical batches. Otherwise 0."""
        is_timed = isinstance(self._model.module, Pretrained) and type(self._backend) is Autograd
        if not (self._data and is_timed):
            return 0.0
        rows = np.concatenate([each.shard.train for each in self._data.clients.values()])
        size = min(self.local.settings.batch_size, max(1, len(rows) // len(self._data.clients)))
        rows = generator(0, "timing").choice(rows, (_TIMED_BATCHES, size))
        samples = Samples(self._data.dataset, "train", self._model.device)
        gradient, seconds = torch.empty_like(self._model.parameters), 0.0
        self._model.load(self.initial_weights)
        for done, some in enumerate(rows, start=1):  # noqa: B007
            began = time.perf_counter()
            float(self._backend.gradient(*samples.fetch(some), self.task.loss, gradient, False))
            if (seconds := seconds + time.perf_counter() - began) > _TIMED_SECONDS:
                break
        return seconds / done / size

    def criteria(self, weights: Vector, previous: Vector) -> dict[str, float]:
        return self.local.scalarization.values(self._point(weights, previous))

    def central_values(self, weights: Vector, previous: Vector) -> dict[str, float]:
        """Of the model's own criteria that have a limit, and of the groups in the test set."""
        point = self._point(weights, previous)
        values = {spec: own.value(point) for spec, own in self.local.restrained.items()}
        if self._test and self._data and (criteria := self.local.fairness):
            rows = self._data.dataset.usable("test")
            scored = ((self._backend.outputs(x), y) for x, y in self._test.chunks(rows))
            sums = measure_groups(criteria, self.task, scored, self._test.groups(rows))
            values |= {spec: own.value([sums[spec]]) for spec, own in criteria.items()}
        return values

    def slope(self, spec: str, weights: Vector, previous: Vector) -> tuple[float, float]:
        """The value of a criterion that has a limit, and the length of its gradient."""
        criterion, point = self.local.restrained[spec], self._point(weights, previous)
        gradient = torch.zeros_like(point.theta)
        criterion.correct(Training(point, 0.0, {}, {}), 1.0, gradient)
        return criterion.value(point), float(gradient.norm())

    def own_tensors(self, weights: Vector, state: ClientState) -> dict[str, Tensor]:
        """Those in which a client's own model differs from `weights`."""
        is_whole = PERSONAL in state
        self._model.load(state[PERSONAL] if is_whole else self._model.whole(weights, state[LOCAL]))
        roles = (Role.SHARED, Role.BUFFER) if is_whole else (Role.LOCAL,)
        tensors = self._model.module.state_dict()
        names = (entry.name for entry in self.layout.entries if entry.role in roles)
        return {name: tensors[name].cpu().clone() for name in names}

    def state_dict(self, weights: Vector) -> dict[str, Tensor]:
        self._model.load(weights)
        return self._model.state_dict()

    def state_to_save(self, weights: Vector) -> dict[str, Tensor]:
        if not self.keeps_published_base:
            return self.state_dict(weights)
        self._model.load(weights)
        state = self._model.module.state_dict()
        trained = (entry.name for entry in self.layout.entries if entry.name not in self._published)
        return {
            name: state[name].cpu().clone(memory_format=torch.contiguous_format) for name in trained
        }

    def take_state_dict(self, state: dict[str, Tensor], strict: bool = True) -> Vector:
        """Return its weights. Its frozen tensors become the run's."""
        try:
            weights = self._model.load_state_dict(state, strict)
        except RuntimeError as error:
            problem = f"The given arrays do not fit the model {self._settings.model!r}: {error}"
            raise FedmooError(problem) from None
        self.frozen = self._model.frozen()
        self.frozen_digest = self.layout.frozen_digest(self.frozen)
        return weights

    def tensor_names(self) -> list[list[str]]:
        """Each tensor's: several where layers are tied."""
        names: dict[int, list[str]] = {}
        for name, tensor in self._model.module.state_dict(keep_vars=True).items():
            names.setdefault(id(tensor), []).append(name)
        return list(names.values())

    def head_names(self) -> list[str]:
        return self.blueprint.head(self._model.module)

    def take_frozen(self, values: Payload) -> None:
        if values is not self.frozen:
            self._model.load_frozen(values)
            self.frozen, self.frozen_digest = values, self.layout.frozen_digest(values)

    def _check_stability(self) -> None:
        # The user's own loop may have any optimiser.
        if is_none(self.local.settings.trainer):
            self.local.check_stability()

    def _point(self, weights: Vector, previous: Vector) -> Point:
        self._model.load(weights)
        return self._backend.point(self._model.anchor(previous), self._reference)

    @cached_property
    def _published(self) -> set[str]:
        """The frozen tensors of a pretrained base. Ask only while they are those that were built.

        In a factory's model, they are those of a library's model that no seed changes.
        """
        module, frozen = self._model.module, {e.name for e in self.layout.having(Role.FROZEN)}
        if isinstance(module, Pretrained):
            return frozen if self.base_digest else set()
        parts, own, same = library_parts(module), module.state_dict(), set()
        if (names := {name for name in frozen if is_within(name, parts)}) and self._is_repeatable:
            with contextlib.suppress(KeyError):
                other = replace(self.blueprint, seed=self.blueprint.seed + 1).build().state_dict()
                same = {name for name in names if torch.equal(own[name].cpu(), other[name].cpu())}
        # An untrained model has constants too, such as the scales of its norms.
        is_loaded = 2 * sum(own[n].numel() for n in same) > sum(own[n].numel() for n in names)
        return same if is_loaded else set()

    @cached_property
    def _is_repeatable(self) -> bool:
        if not self.layout.frozen_nbytes or isinstance(self._model.module, Pretrained):
            return True
        again = self.blueprint.build()
        return self.layout.frozen_digest(frozen_values(again, self.layout)) == self._built_digest

    @cached_property
    def _repeats_parameters(self) -> bool:
        if isinstance(self._model.module, Pretrained):
            return True
        first, again = self.state_dict(self._built_weights), self.blueprint.build().state_dict()
        names = (entry.name for entry in self.layout.having(Role.SHARED))
        return all(torch.equal(first[name], again[name].to(first[name])) for name in names)

    def _check_sites_bases(self, federation: Federation) -> None:
        digests = zip(federation.roster.names, federation.base_digests, strict=False)
        others = [repr(name) for name, digest in digests if digest != self.base_digest]
        if self.base_digest and others:
            raise FedmooError(
                f"The frozen base of {self._settings.model} differs between the server and site "
                f"{listed(others)}. Give every site the server's copy, by `model-path` in its "
                "node config."
            )
