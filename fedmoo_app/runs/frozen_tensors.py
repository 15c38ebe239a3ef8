"""Frozen tensors never change, so checkpoints name them, and a folder holds them at most once."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.files import write_atomically
from fedmoo_app.records.checkpoint import FROZEN, State
from fedmoo_app.server.model import ServerModel


def keep_frozen(folder: Path, model: ServerModel) -> None:
    """A pretrained model's can be had again. A factory may not build the same ones next time."""
    is_needed = model.frozen_digest and not model.keeps_published_base
    if is_needed and not _file(folder, model.frozen_digest).exists():
        content = save({"values": model.frozen}, {"format": "1"})
        write_atomically(_file(folder, model.frozen_digest), content)


def without_frozen(state: State, model: ServerModel) -> State:
    return state | {"frozen": {"digest": model.frozen_digest, "paid": state["frozen"]["paid"]}}


def with_frozen(state: State, folder: Path, model: ServerModel) -> State:
    """Checkpoints of format 2 hold the values themselves."""
    frozen = state["frozen"]
    if "values" in frozen:
        return state
    values, file = model.frozen, _file(folder, frozen["digest"])
    if model.frozen_digest != frozen["digest"]:
        try:
            values = load_file(file)["values"]
        except (OSError, SafetensorError, KeyError):
            values = values[:0]
        if model.layout.frozen_digest(values) != frozen["digest"]:
            problem = "has other tensors, or other frozen values, than that of the run to resume"
            problem += f", or {file} is damaged" * file.exists()
            name = model.blueprint.model
            raise SettingError("model", name, problem, name)
    return state | {"frozen": frozen | {"values": values}}


def _file(folder: Path, digest: str) -> Path:
    return folder / FROZEN.format(digest[:12])
