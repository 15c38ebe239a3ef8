"""Each client's own model. A run's folder has the tensors in which it differs from the saved one.

A real site keeps its whole model itself, so that one is found only on the site's machine.
"""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically, writing
from fedmoo_app.base.text import listed
from fedmoo_app.data.tables.spellings import matched
from fedmoo_app.protocol.exchange import STATE_TAG
from fedmoo_app.records.base import format_number
from fedmoo_app.records.checksum import with_checksum
from fedmoo_app.records.run_folder import (
    CLIENTS,
    MODEL,
    OWN_MODELS,
    SUMMARY,
    ClientList,
    ModelDescription,
    Summary,
    finished_summary,
    summary_in,
)
from fedmoo_app.runs.folder import weights_sha256
from fedmoo_app.runs.saved.model_file import check_undamaged, description_in
from fedmoo_app.server.server import Server
from fedmoo_app.strategies.personalisation import parse_personalisation

_REMAKE = "Resume the run to remake it."


def save_own_models(server: Server, folder: Path, shared_sha256: str) -> None:
    with writing(folder / OWN_MODELS):
        if server.states.staged or not server.states.staged_tags:
            (folder / OWN_MODELS).mkdir()
    for client, state in server.states.staged.items():
        tensors = server.model.own_tensors(server.model_to_save, state)
        metadata = {"format": "2", "round": str(server.rounds + 1)}
        metadata |= {"client": str(client), "shared_sha256": shared_sha256}
        content = with_checksum(save(tensors, metadata))
        write_atomically(folder / OWN_MODELS / f"{client}.safetensors", content)
    server.states.sweep()


def untrained_layers(file: Path, description: ModelDescription) -> str:
    """Those that only the clients trained, or "". Before format 3, only the summary told."""
    if description.format >= 3:
        return description.untrained
    summary = summary_in(file.parent)
    personal = summary and parse_personalisation(str(summary.config.get("personalise", "")))
    return personal.local if personal else ""


def shared_model_of(part: Path) -> Path | None:
    """If `part` is a client's file in a run's folder, the model that it is laid over."""
    folder = part.absolute().parent
    shared = folder.parent / MODEL
    is_part = folder.name == OWN_MODELS and part.stem.isdecimal() and shared.is_file()
    return shared if is_part else None


def own_tensors(file: Path, client: str) -> dict[str, Tensor]:
    """Those to lay over the model in `file`."""
    folder, summary = file.parent, _personal_summary(file)
    assert summary.personal is not None
    roster = ClientList.load(folder / CLIENTS)
    names = [each.name for each in roster.clients]
    (name,) = matched([client], names)
    if name not in names:
        raise FedmooError(f"The run has no client {client!r}; its clients are {listed(names)}.")
    path = folder / OWN_MODELS / f"{names.index(name)}.safetensors"
    if tag := STATE_TAG.fullmatch(summary.personal.kept_in.get(name, "")):
        return _sites_tensors(name, tag[1], summary)
    if not path.exists():
        is_enrolled = roster.clients[names.index(name)].enrolled
        cause = f"it failed at the end, or {path} is gone" if is_enrolled else "it was not enrolled"
        raise FedmooError(f"Client {name!r} has no model of its own: {cause}.")
    return tensors_of_part(path, file)


def tensors_of_part(part: Path, shared: Path) -> dict[str, Tensor]:
    """Of a simulated client's file, once it is known to be whole and to belong to `shared`."""
    metadata = _metadata(part)
    is_marked = format_number(metadata.get("format", 1), 2, part) > 1
    check_undamaged(part, needs_checksum=is_marked, remedy=_REMAKE)
    if not is_marked:
        if metadata.get("round") != str(_personal_summary(shared).rounds + 1):
            raise FedmooError(f"{part} is not of the run's last round. {_REMAKE}")
    elif metadata["client"] != part.stem:
        raise FedmooError(f"{part} is another client's file. {_REMAKE}")
    elif metadata["shared_sha256"] != weights_sha256(load_file(shared)):
        raise FedmooError(f"{part} was made for another model than {shared}. {_REMAKE}")
    return load_file(part)


def _personal_summary(file: Path) -> Summary:
    folder = file.parent
    if not (file.name == MODEL and (folder / SUMMARY).exists()):
        raise FedmooError(
            f"A client's name goes with a run's folder, which {file} is not. A site's own folder "
            "needs none."
        )
    summary = finished_summary(folder) or Summary.load(folder / SUMMARY)
    if not summary.personal:
        cause = "did not finish" if summary.config.get("personalise") else "did not set personalise"
        raise FedmooError(f"The run in {folder} {cause}, so no client has a model of its own.")
    return summary


def _sites_tensors(site: str, run: str, summary: Summary) -> dict[str, Tensor]:
    if not (path := locations.site_runs() / run / MODEL).exists():
        raise FedmooError(
            f"Site {site!r} keeps its own model, in sites/{run} under its FEDMOO_HOME. "
            "Load that folder there."
        )
    # It is a whole model, and reading its description checks it.
    if description_in(path) is None:
        raise FedmooError(f"{path} is damaged. {_REMAKE}")
    if _metadata(path).get("round") != str(summary.rounds + 1):
        raise FedmooError(
            f"{path} is not of the round with which the run finished. Load {path.parent} to use "
            "it as it is, or resume the run to remake it."
        )
    return load_file(path)


def _metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as tensors:
            return tensors.metadata() or {}
    except (OSError, SafetensorError):
        raise FedmooError(f"{path} is damaged. {_REMAKE}") from None
