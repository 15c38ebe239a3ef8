"""Each client's own model. A run's folder has the tensors in which it differs from the saved one.

A real site keeps its whole model itself, so that one is found only on the site's machine.
"""

import contextlib
import shutil
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically
from fedmoo_app.base.notes import tell_once
from fedmoo_app.base.text import listed
from fedmoo_app.protocol.exchange import STATE_TAG
from fedmoo_app.records.base import format_number
from fedmoo_app.records.run_folder import CLIENTS, MODEL, OWN_MODELS, SUMMARY, ClientList, Summary
from fedmoo_app.server.server import Server
from fedmoo_app.strategies.personalisation import parse_personalisation


def save_own_models(server: Server, folder: Path) -> None:
    shutil.rmtree(folder / OWN_MODELS, ignore_errors=True)
    for client, state in server.states.staged.items():
        tensors = server.model.own_tensors(server.model_to_save, state)
        metadata = {"format": "1", "round": str(server.rounds + 1)}
        write_atomically(folder / OWN_MODELS / f"{client}.safetensors", save(tensors, metadata))
    server.states.sweep()


def note_missing_layers(file: Path) -> None:
    """For one who loads the shared model."""
    with contextlib.suppress(FedmooError):
        spec = str(Summary.load(file.with_name(SUMMARY)).config.get("personalise", ""))
        if (personal := parse_personalisation(spec)) and personal.local:
            tell_once(
                f"Warning: under personalise={spec}, this shared model's local layers are "
                "untrained. Name a client, as in --client NAME."
            )


def own_tensors(file: Path, client: str) -> dict[str, Tensor]:
    """Those to lay over the model in `file`."""
    folder = file.parent
    if not (file.name == MODEL and (folder / SUMMARY).exists()):
        raise FedmooError(
            f"A client's name goes with a run's folder, which {file} is not. A site's own folder "
            "needs none."
        )
    summary = Summary.load(folder / SUMMARY)
    if not summary.personal:
        cause = "did not finish" if summary.config.get("personalise") else "did not set personalise"
        raise FedmooError(f"The run in {folder} {cause}, so no client has a model of its own.")
    roster = ClientList.load(folder / CLIENTS)
    names = [each.name for each in roster.clients]
    alike = [name for name in names if name.casefold() == client.strip().casefold()]
    if client not in names and len(alike) != 1:
        raise FedmooError(f"The run has no client {client!r}; its clients are {listed(names)}.")
    name = client if client in names else alike[0]
    path = folder / OWN_MODELS / f"{names.index(name)}.safetensors"
    if tag := STATE_TAG.fullmatch(summary.personal.kept_in.get(name, "")):
        if not (path := locations.site_runs() / tag[1] / MODEL).exists():
            raise FedmooError(
                f"Site {name!r} keeps its own model, in sites/{tag[1]} under its FEDMOO_HOME. "
                "Load that folder there."
            )
    elif not path.exists():
        is_enrolled = roster.clients[names.index(name)].enrolled
        cause = f"it failed at the end, or {path} is gone" if is_enrolled else "it was not enrolled"
        raise FedmooError(f"Client {name!r} has no model of its own: {cause}.")
    try:
        with safe_open(path, "pt") as tensors:
            metadata = tensors.metadata() or {}
        format_number(metadata.get("format", 1), 1, path)
        if metadata.get("round") != str(summary.rounds + 1):
            raise FedmooError(
                f"{path} is not of the run's last round. Resume the run to remake it."
            )
        return load_file(path)
    except (OSError, SafetensorError):
        raise FedmooError(f"{path} is damaged.") from None
