"""`model.safetensors`: a model's tensors, with the description that rebuilds it."""

import os
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import nn

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import reading
from fedmoo_app.base.locations import expanded
from fedmoo_app.base.text import listed
from fedmoo_app.data.preprocessing import PathLike
from fedmoo_app.records.run_folder import DESCRIPTION, MODEL, ModelDescription
from fedmoo_app.tasks.blueprint import Blueprint
from fedmoo_app.tasks.pretrained.base import Pretrained


def model_file(run: PathLike) -> Path:
    path = expanded(os.fspath(run))
    with reading(path):
        file = path if path.is_file() else path / MODEL
        if not file.is_file():
            raise FedmooError(f"there is no {file}; give the folder of a run that saved its model")
    return file


def description_in(file: Path) -> ModelDescription | None:
    """None for tensors that something else saved."""
    try:
        with reading(file), file.open("rb"):
            pass
        with safe_open(file, "pt") as tensors:
            text = (tensors.metadata() or {}).get(DESCRIPTION)
    except (OSError, SafetensorError) as error:
        if file.suffix != ".safetensors":
            raise FedmooError(f"{file} is neither a run's folder nor its model") from error
        raise FedmooError(f"{file} is damaged, or was not saved by fedmoo") from error
    return None if text is None else ModelDescription.loads(text, file)


def restored(file: Path, description: ModelDescription, model: str, outputs: int) -> nn.Module:
    module = Blueprint(model, description.trainable, 0, description.changed(), outputs).build()
    is_partial = bool(description.base_digest)
    if is_partial and not (
        isinstance(module, Pretrained) and module.base_digest() == description.base_digest
    ):
        raise FedmooError(
            f"{file} holds only what was trained on top of {description.model!r}, and {model!r} "
            "has other weights or preprocessing. Name a folder with the same ones as the model"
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
