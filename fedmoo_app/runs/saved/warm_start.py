"""`init-from`: start from a saved run, with its schema, or from a file of tensors."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.notes import tell_and_keep
from fedmoo_app.base.text import listed
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.records.run_folder import OWN_MODELS, ModelDescription
from fedmoo_app.records.schema import Schema
from fedmoo_app.runs.saved.model_file import description_in, model_file, restored
from fedmoo_app.runs.saved.own_models import shared_model_of, tensors_of_part, untrained_layers
from fedmoo_app.server.model import ServerModel
from fedmoo_app.server.table_model import TableModel
from fedmoo_app.settings import Settings
from fedmoo_app.strategies.personalisation import parse_personalisation
from fedmoo_app.tabular import EITHER, TABLE_MODELS
from fedmoo_app.tabular.modules import HISTORY
from fedmoo_app.tasks.networks.trainable import merge_adapters, parse_trainable
from fedmoo_app.tasks.pretrained.base import is_within
from fedmoo_app.tasks.regression import Regression


def inherited_schema(settings: Settings) -> Schema | None:
    if not settings.init_from:
        return None
    with _blamed(settings):
        file, part = _files(settings)
        description = description_in(file)
        if description and not part:
            _refuse_untrained(settings, file, description)
    return description and description.changed()


def start_from(settings: Settings, model: ServerModel) -> None:
    """Only the head, and adapters, may be left as they were built."""
    if isinstance(model, TableModel):
        return _go_on_from(settings, model)
    with _blamed(settings):
        description = description_in(model_file(settings.init_from))
        if description and description.model in TABLE_MODELS:
            return _start_afresh(settings, description)
        given = {_plain(name): each for name, each in _tensors(settings, model).items()}
        own, head = model.state_dict(model.initial_weights), model.head_names()
        taken = {
            name: given[_plain(name)]
            for name, tensor in own.items()
            if _plain(name) in given and given[_plain(name)].shape == tensor.shape
        }
        # Of tensors that are tied together, a file has one, under any of their names.
        fresh = [
            names[0]
            for names in model.tensor_names()
            if not (taken.keys() & names or ".lora_" in names[0] or "num_batches" in names[0])
        ]
        if misfits := [name for name in fresh if not (taken and is_within(name, head))]:
            raise FedmooError(
                f"it has nothing of the right name and shape for {misfits[0]} of "
                f"{settings.model!r}. A pretrained model's folder is better named as the model"
            )
        if broken := [name for name, tensor in taken.items() if not tensor.isfinite().all()]:
            raise FedmooError(f"its {broken[0]} is not finite")
    if fresh:
        note = f"init-from has no {listed(fresh)} of the right shape; it starts afresh"
        tell_and_keep(note, quotes_data=False)
    if unused := sorted(given.keys() - set(map(_plain, own))):
        note = f"the model has no use for {listed(unused, 3)} of init-from"
        tell_and_keep(note, quotes_data=False)
    model.initial_weights = model.take_state_dict(taken, strict=False)
    return None


def _start_afresh(settings: Settings, description: ModelDescription) -> None:
    """`model=auto` may have saved trees for a program that expects a network."""
    problem = f"holds model={description.model}, which has no weights for a network"
    remedy = "To go on from a network, set model=cnn in the earlier run"
    if settings.trainable != "all":
        raise FedmooError(f"it {problem}, and trainable would freeze random ones. {remedy}")
    note = f"init-from {problem}, so {settings.model} starts afresh with its columns and classes"
    tell_and_keep(f"{note}. {remedy}", quotes_data=False)


def _go_on_from(settings: Settings, model: TableModel) -> None:
    """Trees are added to the earlier ones, and Newton's method starts at the coefficients."""
    with _blamed(settings):
        description = description_in(file := model_file(settings.init_from))
        if not description or description.model not in TABLE_MODELS:
            raise FedmooError(f"it holds a network, which model={settings.model} cannot go on from")
        if settings.model not in (description.model, EITHER):
            problem = "differs from that of init-from"
            raise SettingError("model", settings.model, problem, description.model)
        try:
            model.start = model.replay(load_file(file)[HISTORY].numpy().tobytes()).history
        except (KeyError, ValueError) as error:
            raise FedmooError(f"{file} is damaged ({error})") from None


def _files(settings: Settings) -> tuple[Path, Path | None]:
    """The model's file, and that of a client's own tensors to lay over it."""
    file = model_file(settings.init_from)
    shared = None if settings.conventions.plain_init_from else shared_model_of(file)
    return (shared, file) if shared else (file, None)


def _refuse_untrained(settings: Settings, file: Path, description: ModelDescription) -> None:
    """Unless the clients of this run train the same layers for themselves again."""
    layers, own = untrained_layers(file, description), parse_personalisation(settings.personalise)
    is_kept_local = own is not None and own.local == layers
    if layers and not (is_kept_local or settings.conventions.plain_init_from):
        raise FedmooError(
            f"its model has untrained layers, since under personalise={layers} each client trains "
            f"its own. Set personalise={layers} again, or start from one client's model: "
            f"{OWN_MODELS}/NUMBER.safetensors in that run's folder, or a site's own folder"
        )


def _tensors(settings: Settings, model: ServerModel) -> dict[str, Tensor]:
    file, part = _files(settings)
    description = description_in(file)
    if description is None:
        tensors = load_file(file)
        if isinstance(model.task, Regression) and ModelName.parse(settings.model):
            # An exported head answers in the targets' units, where a run's are standardised.
            head = list(map(_plain, model.head_names()))
            return {name: each for name, each in tensors.items() if not is_within(name, head)}
        return tensors
    try:
        module = restored(file, description, settings.model, model.task.outputs)
    except FedmooError:
        if description.model == settings.model or description.base_digest:
            raise
        problem = "differs from that of init-from, whose weights do not fit it"
        raise SettingError("model", settings.model, problem, description.model) from None
    if part:
        module.load_state_dict(tensors_of_part(part, file), strict=False)
    if parse_trainable(description.trainable).rank != parse_trainable(settings.trainable).rank:
        merge_adapters(module)
    return module.state_dict()


def _plain(name: str) -> str:
    """Without what a pretrained model's wrapper, `torch.compile` and an adapter add to it."""
    return name.replace("_orig_mod.", "").removeprefix("net.").replace(".base_layer.", ".")


@contextlib.contextmanager
def _blamed(settings: Settings) -> Iterator[None]:
    try:
        yield
    except SettingError:
        raise
    except FedmooError as error:
        problem = str(error).rstrip(".")
        raise SettingError("init-from", settings.init_from, problem, "results/first") from None
