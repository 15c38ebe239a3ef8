"""Runs the user's own training loop for one client: what it is given, and what it may leave."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from fedmoo_app.backends.base import Backend
from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.backends.rows import Epochs, Indices
from fedmoo_app.base.errors import FedmooError, is_out_of_memory
from fedmoo_app.base.seeds import global_generators, integer_seed
from fedmoo_app.client.stage import Visit
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import NOT_FINITE, Reply
from fedmoo_app.strategies.client_steps import Batch, Training
from fedmoo_app.tasks.networks.calling import with_batch_axis

# The inputs are a tensor, or a tuple or a dict of them.
PlainBatch = tuple[Any, Tensor]


def _as_the_model_takes_it(batch: Batch, backend: Backend) -> PlainBatch:
    x, y = batch
    return x.cast(backend.model.input_dtype).plain(), backend.task.in_output_units(y)


def _row(inputs: Any, number: int) -> Any:
    if isinstance(inputs, dict):
        return {name: each[number] for name, each in inputs.items()}
    return tuple(each[number] for each in inputs) if isinstance(inputs, tuple) else inputs[number]


class _ClientSamples(Dataset[PlainBatch]):
    def __init__(self, visit: Visit, rows: Indices) -> None:
        self._samples, self._backend, self._rows = visit.model.samples, visit.backend, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> PlainBatch:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[PlainBatch]:
        """A DataLoader fetches a batch's samples in one call to this."""
        schema = self._backend.task.schema
        if any(each.varying or each.batch_axis != 0 for each in schema.inputs):
            raise TypeError(
                "data.dataset has no single samples, as only their collate function can join "
                "them; iterate over data, whose batches are collated"
            )
        # A lazy dataset's random transforms must differ from one epoch to the next.
        seed = int(torch.randint(2**31, ()))
        batch = self._samples.fetch(self._rows[[int(each) for each in indices]], seed)
        x, y = _as_the_model_takes_it(batch, self._backend)
        return [(_row(x, number), target) for number, target in enumerate(y)]


class TrainerData:
    """A client's training samples, which behave like a `DataLoader` that shuffles.

    Each pass yields (inputs, targets) in batches of at most `batch-size`, on the model's device.
    `len` counts the batches. `dataset` has the single samples, for a loader of your own.
    """

    def __init__(self, visit: Visit, client: int, seed: int) -> None:
        rows, settings = visit.model.clients[client].shard.train, visit.model.local.settings
        epochs = Epochs(rows, settings, (seed, visit.request.server_round, client), sys.maxsize)
        self._visit, self._orders, self._sizes = visit, epochs.orders(), epochs.sizes
        self.dataset: Dataset[PlainBatch] = _ClientSamples(visit, rows)
        self.batch_size = settings.batch_size

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator[PlainBatch]:
        batches = self._visit.model.samples.batches(next(self._orders), self._sizes)
        return (_as_the_model_takes_it(each, self._visit.backend) for each in batches)

    def __getitem__(self, index: int) -> PlainBatch:
        raise TypeError("data yields batches; take single samples from data.dataset")


class TrainerContext:
    """What the run tells a training function about one client's round."""

    def __init__(self, visit: Visit, client: int, seed: int) -> None:
        self._visit = visit
        self._objective = visit.model.assigner.objective(visit.backend.task, client)
        self.round = visit.request.server_round
        self.local_epochs = visit.model.local.settings.local_epochs
        self.device = visit.backend.model.device
        own = integer_seed(seed, "trainer's generator", self.round, client)
        self.generator = torch.Generator().manual_seed(own)

    @cached_property
    def learning_rate(self) -> float:
        return self._visit.start.rate

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        """The client's objective for what the model returned, as `task` and `objectives` set it."""
        task = self._visit.backend.task
        read = with_batch_axis(task.read(outputs), len(targets))
        return self._objective(read, task.from_output_units(targets))

    def criteria(self) -> Tensor:
        """The lambda-weighted criteria at the model's present weights, to add to the loss."""
        backend, start = self._visit.backend, self._visit.start
        model, mix = backend.model, start.local.scalarization
        if not mix.alpha:
            return torch.zeros((), device=self.device)
        _into_the_vector(model)
        point = backend.point(start.anchor, start.reference)
        gradient = torch.zeros_like(model.parameters)
        # A criterion that runs the model puts it in evaluation mode.
        with contextlib.nullcontext() if mix.elementwise else _keeping_modes(model.module):
            mix.correct(Training(point, start.rate, {}, {}), 0.0, gradient)
            value = mix.alpha * sum(mix.values(point).values())
        # Criteria give their gradients directly, so this is a term with that gradient and value.
        linear = torch.cat([each.flatten() for each in model.trainable.values()]).float() @ gradient
        return linear - linear.detach() + value


def own_update(
    function: Callable[..., Any], visit: Visit, reply: Reply, seed: int
) -> tuple[Vector, bool]:
    """Return the change that `function` makes in the weights, and whether it read the rate.

    Its loss goes into the reply.
    """
    backend, client, number = visit.backend, reply.client, visit.request.server_round
    model, name = backend.model, f"trainer={visit.model.local.settings.trainer}"
    data, context = TrainerData(visit, client, seed), TrainerContext(visit, client, seed)
    model.load(visit.start.weights)
    own_seed = integer_seed(seed, "trainer", number, client)
    with global_generators(own_seed, torch.default_generator), _lent(model):
        if context.device.type == "cuda":
            torch.cuda.manual_seed_all(own_seed)
        try:
            loss = function(model.module, data, context)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise FedmooError(f"{name} raised {error!r}{_place(error, function)}") from error
    _check_tensors(model, name)
    with np.errstate(all="ignore"):
        trained = model.weights().copy()
        update = trained - visit.start.weights
    if not np.isfinite(update).all():
        raise FedmooError(NOT_FINITE)
    if loss is None:
        model.load(trained)
        objective = visit.model.assigner.objective(backend.task, client)
        rows = visit.model.clients[client].shard.train
        with visit.model.seeded(backend, number, client):
            loss = visit.model.scorer.mean_objective(backend, objective, rows)
    is_scalar = isinstance(loss, Tensor) and loss.numel() == 1
    if not (is_scalar or isinstance(loss, int | float | np.number)):
        raise FedmooError(
            f"{name} returned {type(loss).__name__}; it must train the model in place, and return "
            "its training loss or None"
        )
    reply.metrics["train_loss"] = float(loss.detach() if is_scalar else loss)
    # A cached property is among the attributes once it has been read.
    return update, "learning_rate" in vars(context)


@contextlib.contextmanager
def _lent(model: FlatModel) -> Iterator[None]:
    """In training mode. No mode, flag or gradient of this client's reaches the next."""
    module = model.module
    module.eval()
    model.modes.set_training(True)
    flags = [(each, each.requires_grad) for each in module.parameters()]
    with contextlib.ExitStack() as stack:
        stack.enter_context(_keeping_modes(module))
        # Most loops call `model.train()`, which must not wake a frozen backbone's BatchNorm.
        for layer in (each for each in module.modules() if not each.training):
            stack.enter_context(layer.register_forward_pre_hook(_stay_in_evaluation))
        try:
            yield
        finally:
            for parameter, requires_grad in flags:
                parameter.requires_grad_(requires_grad).grad = None
    _into_the_vector(model)


def _stay_in_evaluation(layer: nn.Module, _: object) -> None:
    layer.training = False


@contextlib.contextmanager
def _keeping_modes(module: nn.Module) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in module.modules()]
    try:
        yield
    finally:
        for layer, training in modes:
            layer.training = training


@torch.no_grad()
def _into_the_vector(model: FlatModel) -> None:
    """Parameters of another precision than float32 do not live in it, so it takes their change."""
    model.rebind()
    if model.is_float32:
        return
    tensors = list(model.trainable.values())
    parts = model.parameters.split_with_sizes([each.numel() for each in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        if tensor.dtype != torch.float32:
            part += tensor.flatten().float() - part.to(tensor.dtype).float()


def _check_tensors(model: FlatModel, name: str) -> None:
    own = set(map(id, model.module.parameters()))
    for parameter, tensor in model.trainable.items():
        if id(tensor) not in own:
            raise FedmooError(f"{name} replaced {parameter}; it must train the model in place")
    try:
        model.check_frozen()
    except FedmooError as error:
        tensor_name = str(error).partition(" is frozen")[0]
        raise FedmooError(
            f"{name} changed {tensor_name}, which is frozen and never reaches the server"
        ) from None


def _place(error: Exception, function: Callable[..., Any]) -> str:
    """The last line of the function's own module that the error passed."""
    module = getattr(function, "__module__", None)
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_globals.get("__name__") == module]
    return f" at line {lines[-1]} of {module}" if lines else ""
