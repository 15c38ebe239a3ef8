"""`model.safetensors`: a model's tensors, with the description that rebuilds it."""

import os
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import nn

from fedmoo_app.backends.roles import state_of
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import reading
from fedmoo_app.base.locations import expanded
from fedmoo_app.base.text import listed
from fedmoo_app.data.model_names import at_commit
from fedmoo_app.data.prediction.preprocessing import PathLike
from fedmoo_app.records.checksum import is_intact
from fedmoo_app.records.run_folder import (
    BEST_MODEL,
    DESCRIPTION,
    MODEL,
    ModelDescription,
    summary_in,
)
from fedmoo_app.runs.folder import weights_sha256
from fedmoo_app.tabular import TABLE_MODELS
from fedmoo_app.tabular.modules import module_of
from fedmoo_app.tasks.networks.blueprint import Blueprint
from fedmoo_app.tasks.pretrained.base import Pretrained, digest_of

_RESTORE = "Restore it from a copy, or resume its run, which writes its models again."


def model_file(run: PathLike) -> Path:
    path = expanded(os.fspath(run))
    with reading(path):
        file = path if path.is_file() else path / MODEL
        if not file.is_file():
            raise FedmooError(f"there is no {file}; give the folder of a run that saved its model")
    return file


def description_in(file: Path) -> ModelDescription | None:
    """None for tensors that something else saved. A damaged file is refused."""
    try:
        with reading(file), file.open("rb"):
            pass
        with safe_open(file, "pt") as tensors:
            metadata = tensors.metadata() or {}
    except (OSError, SafetensorError) as error:
        if file.suffix != ".safetensors":
            raise FedmooError(f"{file} is neither a run's folder nor its model") from error
        raise FedmooError(f"{file} is damaged, or was not saved by fedmoo") from error
    text = metadata.get(DESCRIPTION)
    description = None if text is None else ModelDescription.loads(text, file)
    check_undamaged(file, needs_checksum=description is not None and description.format >= 3)
    if description and description.format < 3:
        _check_by_summary(file)
    return description


def check_undamaged(file: Path, needs_checksum: bool, remedy: str = _RESTORE) -> None:
    if not is_intact(file, needs_checksum):
        raise FedmooError(f"{file} is damaged: it does not match its checksum. {remedy}")


def _check_by_summary(file: Path) -> None:
    """Earlier releases kept the checksums there. A user may have made the best model the last."""
    summary = summary_in(file.parent) if file.name in (MODEL, BEST_MODEL) else None
    if not summary:
        return
    last, best = summary.weights_sha256, summary.best.weights_sha256 if summary.best else ""
    is_known = last if file.name == MODEL else best
    if is_known and weights_sha256(load_file(file)) not in (last, best):
        raise FedmooError(
            f"{file} is damaged or was replaced: its weights do not match the summary beside it. "
            f"{_RESTORE}"
        )


def blueprint_in(file: Path, description: ModelDescription, model: str, outputs: int) -> Blueprint:
    """Of the model as it was trained, whatever the hub has under its name by now."""
    if model == description.model:
        model = at_commit(model, description.base_revision, bool(description.base_digest))
    with safe_open(file, "pt") as tensors:
        may_pool = "classifier.weight" in tensors.keys()  # noqa: SIM118 - no dict
    rest = description.changed(), outputs, description.conventions, may_pool
    return Blueprint(model, description.trainable, description.seed, *rest, trains=False)


def restored(file: Path, description: ModelDescription, model: str, outputs: int) -> nn.Module:
    if description.model in TABLE_MODELS or model in TABLE_MODELS:
        if model != description.model:
            raise FedmooError(f"{file} holds the model {description.model!r}, and not {model!r}")
        try:
            return module_of(model, load_file(file))
        except KeyError as error:
            raise FedmooError(f"{file} is damaged: it lacks the tensor {error}") from None
    module = blueprint_in(file, description, model, outputs).build()
    is_partial = bool(description.base_digest)
    if is_partial and _base_digest(module, file) != description.base_digest:
        remedy = "Name a folder with the same ones as the model"
        if not isinstance(module, Pretrained):
            remedy = "Its factory must load the same pretrained base as it did for the run"
        raise FedmooError(
            f"{file} holds only what was trained on top of {description.model!r}, and {model!r} "
            f"has other weights or preprocessing. {remedy}"
        )
    try:
        absent, unknown = module.load_state_dict(load_file(file), strict=not is_partial)
        trained = {name for name, each in module.named_parameters() if each.requires_grad}
        if misfits := [*unknown, *trained.intersection(absent)]:
            raise RuntimeError(f"only one of them has {listed(misfits, 3)}")
    except (RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300]
        raise FedmooError(
            f"the weights in {file} do not fit the model {model!r}: {cause}"
        ) from error
    return module.eval()


def _base_digest(module: nn.Module, file: Path) -> str:
    """A factory's base is whatever the file leaves out."""
    if isinstance(module, Pretrained):
        return module.base_digest()
    with safe_open(file, "pt") as tensors:
        saved = set(tensors.keys())
    return digest_of(each for name, each in state_of(module).items() if name not in saved)
