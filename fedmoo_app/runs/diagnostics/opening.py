"""The warnings and notes that a run has before it trains, for its summary or its design point.

They follow from the job, so every process that builds it has them all: the launcher, Flower's
ServerApp and a resumed run. A real site's own notes never reach the server.
"""

from collections.abc import Iterator, Sequence

from fedmoo_app.base.text import counted
from fedmoo_app.runs.diagnostics.selection import selection_warnings
from fedmoo_app.runs.guarantee import noise_notes
from fedmoo_app.runs.setup import Setup
from fedmoo_app.server.server import Server

# In every private simulation, since even whether there is a note would tell of the data.
_ONLY_PRINTED = (
    "Under privacy, any warnings and notes on how the data were read are printed and not stored, "
    "because they quote the data."
)


def opening_warnings(setup: Setup, server: Server) -> list[str]:
    return [*setup.federation.warnings, *map(_sentence, selection_warnings(setup, server))]


def opening_notes(setup: Setup, server: Server, loading_notes: Sequence[str]) -> list[str]:
    others = map(_sentence, (*loading_notes, *noise_notes(server)))
    return list(dict.fromkeys([*_data_notes(setup), *others, *local_value_notes(setup)]))


def local_value_notes(setup: Setup) -> Iterator[str]:
    if local := setup.model.layout.local:
        yield (
            f"Each client keeps {local:,} more values local. The shared model has those "
            "untrained, so the result and all scores are of the clients' own models."
        )


def _data_notes(setup: Setup) -> Iterator[str]:
    if not (data := setup.federation.data):
        return
    if setup.settings.privacy:
        yield _ONLY_PRINTED
        return
    dataset = data.dataset
    yield from (f"In {dataset.name}: {note}." for note in dataset.notes)
    if dataset.guess:
        yield f"The inputs are {dataset.guess}."
    if unused := data.rows_of_unknown_classes:
        # Only the terminal names their classes, which may be too rare to disclose.
        yield f"Classes that the model lacks leave {counted(unused, 'row')} unused."


def _sentence(phrase: str) -> str:
    is_key = "-" in phrase.split()[0]
    return f"{phrase if is_key else phrase[0].upper() + phrase[1:]}."
