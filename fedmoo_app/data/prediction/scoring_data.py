"""Labelled data of any supported form, as a saved model scores them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Piece, Table
from fedmoo_app.data.encoding import holds_tables
from fedmoo_app.data.label_map import with_label_map
from fedmoo_app.data.labels import label_names, matching_hint
from fedmoo_app.data.lazy import LazySamples, Raw, in_order_of
from fedmoo_app.data.loading import find_source, names_function
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.prediction.preprocessing import USUAL_TEXT_COLUMN, Preprocessing
from fedmoo_app.data.readers.tables import Columns
from fedmoo_app.data.readers.text_records import as_records
from fedmoo_app.data.tables.gaps import complete_rows
from fedmoo_app.data.tables.spellings import matched
from fedmoo_app.data.tags import tag_numbers
from fedmoo_app.data.targets import check_same_order, target_array


@dataclass(frozen=True)
class ScoringData:
    """The pieces to score, each with its labels; `notes` grow as they are read."""

    name: str
    pieces: list[tuple[Piece, np.ndarray]]
    has_test: bool
    preprocessing: Preprocessing
    notes: list[str]
    # Whether the pieces' arrays are stored samples already.
    is_prepared: bool

    def batches(self, size: int) -> Iterator[tuple[Raw, np.ndarray]]:
        """Unscaled samples, and targets as the task takes them."""
        if self.preprocessing.schema.class_names:
            # All at once, so that one message names every class that is unknown.
            self._targets(np.concatenate([labels for _, labels in self.pieces]))
        return ((raw, self._targets(labels)) for raw, labels in self._labelled(size))

    def samples(self, size: int) -> Iterator[Raw]:
        return (raw for raw, _ in self._labelled(size))

    def _labelled(self, size: int) -> Iterator[tuple[Raw, np.ndarray]]:
        has_classes, encoder = (
            bool(self.preprocessing.schema.class_names),
            self.preprocessing.encoder,
        )
        for piece, labels in self.pieces:
            starts = range(0, len(labels), size)
            if isinstance(piece.inputs, LazySamples):
                for rows in np.split(np.arange(len(labels)), starts[1:]):
                    x, y = piece.inputs.read(rows)
                    y = in_order_of(x, labels[rows]) if has_classes else y
                    yield encoder.conform(x, self.notes), y
                continue
            if self.is_prepared and isinstance(piece.inputs, np.ndarray):
                raw = encoder.conform(piece.inputs, self.notes)
            else:
                raw = self.preprocessing.raw(piece.inputs, self.notes)
            assert isinstance(raw, np.ndarray)
            if len(raw) != len(labels):
                raise FedmooError(f"{self.name} has {len(raw)} samples, but {len(labels)} labels")
            yield from ((raw[i : i + size], labels[i : i + size]) for i in starts)

    def _targets(self, labels: np.ndarray) -> np.ndarray:
        schema = self.preprocessing.schema
        if schema.has_marks:
            return tag_numbers(labels.tolist(), schema.tag_names) if schema.tag_names else labels
        if not schema.class_names:
            y = target_array(
                "the targets", labels, schema.target_kind, self.preprocessing.masks_labels
            )
            if schema.padded_target_shape:
                return y
            if y[0].size != schema.target_size:
                raise FedmooError(
                    f"{self.name} has targets of shape {y.shape[1:]}, but the model's have "
                    f"{schema.target_shape}"
                )
            return y.reshape(len(y), *schema.target_shape)
        numbers = {name: number for number, name in enumerate(schema.class_names)}
        own = sorted(set(labels.tolist()))
        pairs = zip(own, matched(own, schema.class_names), strict=True)
        numbers |= {name: numbers[known] for name, known in pairs if known in numbers}
        if unknown := [name for name in own if name not in numbers]:
            raise FedmooError(
                f"{self.name} has classes that the model does not know: {listed(unknown)}. "
                f"It knows {listed(schema.class_names)}. "
                + matching_hint(unknown, schema.class_names)
            )
        return np.array([numbers[name] for name in labels.tolist()], dtype=np.int64)


def own_samples(
    given: object, preprocessing: Preprocessing, size: int, notes: list[str]
) -> Iterator[Raw]:
    """Of a Dataset or a DataLoader, whose items need no targets. A `size` of 0 takes all."""
    # Imported only here, as it needs torch.
    from fedmoo_app.data.readers import own

    columns = preprocessing.for_items(
        Columns(preprocessing.label_column, "", _options(preprocessing))
    )
    for x in own.unlabelled(given, columns, preprocessing.schema, size, notes):
        yield preprocessing.encoder.conform(x, notes)


def _options(preprocessing: Preprocessing) -> ReadOptions:
    schema = preprocessing.schema
    kind = "auto" if schema.input_kind == "text" else schema.input_kind
    return ReadOptions(
        kind,
        schema.target_kind,
        schema.text_column,
        pretrained=preprocessing.pretrained,
        subject_column="none",
        table=preprocessing.keys,
        features=schema.feature_names,
        conventions=preprocessing.conventions,
        masks_labels=preprocessing.masks_labels,
    )


def scoring_data(
    name: str,
    data_dir: str,
    label_column: str,
    by_site: bool,
    preprocessing: Preprocessing,
    given: object = None,
) -> ScoringData:
    """`given` is a Dataset or a DataLoader, which `name` then only describes."""
    schema, options = preprocessing.schema, _options(preprocessing)
    columns = Columns(label_column, "", options)
    try:
        if given is not None or names_function(name, data_dir):
            from fedmoo_app.data.readers import own

            given = own.called(name, data_dir) if given is None else given
            content = own.read(
                given, preprocessing.for_items(columns), by_site, known=schema.inputs
            )
        else:
            if schema.input_kind == "text" and not (schema.text_column or schema.has_marks):
                columns = replace(columns, options=replace(options, text_column=USUAL_TEXT_COLUMN))
            content = find_source(name, data_dir, columns, by_site).read()
    except OSError as error:
        raise FedmooError(f"{name} cannot be read ({error})") from error
    content = with_label_map(as_records(content, columns) if schema.has_marks else content, options)
    check_same_order(schema.target_names, content.target_names, name)
    has_test = any(piece.is_test for piece in content.pieces)
    notes = list(content.notes)
    if options.table.missing == "drop" and schema.feature_names and holds_tables(content):
        typed = [
            replace(p, inputs=preprocessing.typed(cast(Table, p.inputs))) for p in content.pieces
        ]
        kept = [p.only(complete_rows(p, schema.feature_names, notes)) for p in typed]
        content = replace(content, pieces=kept)
    if by_site and has_test:
        notes += _note_untested_sites(content.pieces)
    labels = label_names(content) if schema.class_names else [p.labels for p in content.pieces]
    pairs = zip(content.pieces, labels, strict=True)
    scored = [(piece, own_labels) for piece, own_labels in pairs if piece.is_test == has_test]
    if not any(len(own_labels) for _, own_labels in scored):
        raise FedmooError(f"{name} holds no samples to score")
    return ScoringData(name, scored, has_test, preprocessing, notes, content.prepared is not None)


def _note_untested_sites(pieces: list[Piece]) -> list[str]:
    sites = [(piece.owner, piece.is_test) for piece in pieces if piece.owner]
    untested = {site for site, _ in sites} - {site for site, is_test in sites if is_test}
    if not untested:
        return []
    return [f"sites without a test split are not scored: {listed(sorted(untested))}"]
