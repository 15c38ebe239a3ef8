"""What a run says before it trains: its first lines, and the warnings and notes that it stores.

They follow from the job, so every process that builds it has them all: the launcher, Flower's
ServerApp and a resumed run. A real site's own notes never reach the server.
"""

import shlex
from collections.abc import Iterator, Sequence

from fedmoo_app.base.text import counted, listed
from fedmoo_app.data.conforming import text_form
from fedmoo_app.report.settings import has_criteria, model_name
from fedmoo_app.runs.diagnostics.selection import selection_warnings
from fedmoo_app.runs.guarantee import noise_notes
from fedmoo_app.runs.setup import Setup
from fedmoo_app.server.server import Server
from fedmoo_app.tabular import TABLE_MODELS
from fedmoo_app.tasks.base import Task

# In every private simulation, since even whether there is a note would tell of the data.
_ONLY_PRINTED = (
    "Under privacy, any warnings and notes on how the data were read are printed and not stored, "
    "because they quote the data."
)


def opening_lines(setup: Setup) -> Iterator[str]:
    settings, federation, layout = setup.settings, setup.federation, setup.model.layout
    roster, schema = federation.roster, federation.schema
    targets = f"{len(schema.class_names)} classes ({listed(schema.class_names, 10)})"
    if not schema.class_names:
        unnamed = f"targets of shape {schema.target_shape}" if schema.target_shape else "one target"
        targets = f"{settings.task} of {listed(schema.target_names, 10) or unnamed}"
    if schema.tag_names:
        targets = f"{len(schema.tag_names)} tags ({listed(schema.tag_names, 10)})"
    elif schema.has_marks:
        answers = f' in "{schema.target_names[0]}"' if schema.target_names else ""
        targets = f"{text_form(schema)}{answers}"
    source, holders = f"{federation.name}, ", counted(len(roster), "simulated client")
    holders += f" (partition={settings.partition})"
    if not federation.data:
        source, holders = "", counted(len(roster), "site")
    yield (
        f"Data: {source}{targets}, held by {holders} with {roster.sizes.mean():,.0f} training "
        f"samples{' on average' * (len(roster) > 1)}."
    )
    if roster.outside:
        yield f"Test clients, which only score the final model: {listed(roster.outside, 10)}."
    if federation.data and federation.data.dataset.guess:
        yield f"Inputs: {federation.data.dataset.guess}."
    yield from (f"Warning: {warning}" for warning in federation.warnings)
    if not settings.num_server_rounds:
        return
    frozen = f", and {layout.frozen:,} frozen values" if layout.frozen else ""
    criteria = (
        f" Its loss includes the criteria {settings.criteria}, at lambda={settings.lambda_:g}."
    )
    size = "" if settings.model in TABLE_MODELS else f", {layout.parameters:,} parameters{frozen}"
    yield (
        f"Model: {model_name(settings.model, schema.input_kind)}{size}."
        f"{criteria * has_criteria(settings.as_config())}"
    )
    yield from _local_value_notes(setup)


def positive_class_lines(task: Task, given: str) -> Iterator[str]:
    if task.decision:
        names, positive = task.schema.class_names, task.decision.positive
        other = shlex.quote(names[1 - positive])
        advice = "" if given else f" To choose the other class, set positive-class={other}."
        yield f"The positive class is {names[positive]!r}.{advice}"


def opening_warnings(setup: Setup, server: Server) -> list[str]:
    return [*setup.federation.warnings, *map(_sentence, selection_warnings(setup, server))]


def opening_notes(setup: Setup, server: Server, loading_notes: Sequence[str]) -> list[str]:
    others = map(_sentence, (*loading_notes, *noise_notes(server)))
    return list(dict.fromkeys([*_data_notes(setup), *others, *_local_value_notes(setup)]))


def _local_value_notes(setup: Setup) -> Iterator[str]:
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
