"""Prepares new samples exactly as a finished run's training data were prepared."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.locations import expanded
from fedmoo_app.base.text import listed
from fedmoo_app.data import pictures
from fedmoo_app.data.content import Inputs, Picture, Table
from fedmoo_app.data.dataset import Scaling
from fedmoo_app.data.encoding import Encoder
from fedmoo_app.data.inputs import UNIT_RATIO, pixel_level, untracked
from fedmoo_app.data.lazy import LazySamples, NamedArrays, Raw
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.prediction.dataset_shift import ShiftCheck
from fedmoo_app.data.readers import image_folder, parquet, table_files, text_records
from fedmoo_app.data.readers.cells import columns_with_gaps
from fedmoo_app.data.readers.header import Sought
from fedmoo_app.data.readers.named_images import ImageFiles
from fedmoo_app.data.readers.own_batches import Fields, as_batch
from fedmoo_app.data.readers.tables import Columns, names_among
from fedmoo_app.data.tables import features
from fedmoo_app.data.tables.gap_codes import codes_of
from fedmoo_app.data.tables.typed_table import TypedTable
from fedmoo_app.data.text import is_text
from fedmoo_app.records.conventions import USUAL_CONVENTIONS, Conventions
from fedmoo_app.records.schema import Schema
from fedmoo_app.records.table_keys import USUAL_KEYS, TableKeys

PathLike = str | os.PathLike[str]
NewSamples = (
    PathLike | Image.Image | Iterable[PathLike | Image.Image] | Mapping[str, ArrayLike] | ArrayLike
)

# For a model whose texts came without a table.
USUAL_TEXT_COLUMN = "text"
# Pixels this far from the training data's are in another unit, such as 0..1 against 0..255.
LARGEST_DEVIATIONS = 15
# Skewed columns, such as capital gains, reach about 15.
FAR_DEVIATIONS = 20


class Preprocessing:
    """`pretrained` names the model, if its tokenizer reads the texts.

    The flags are those of `ReadOptions`, as the model's description has them.
    """

    def __init__(
        self,
        schema: Schema,
        pretrained: str = "",
        keys: TableKeys = USUAL_KEYS,
        label_column: str = "label",
        conventions: Conventions = USUAL_CONVENTIONS,
        masks_labels: bool = False,
        has_noised_schema: bool = False,
        dropped_keys: str = "",
    ) -> None:
        # Noise may have hidden a column's range or categories, so a shift then only gets a note.
        self._refuses_shifts = not (has_noised_schema or conventions.lenient)
        self.conventions, self.masks_labels = conventions, masks_labels
        self._gap_codes = codes_of(schema)
        self.keys, self.label_column = keys, label_column
        self.schema, self.pretrained, self.standardised = schema, pretrained, Scaling(schema)
        self.input_shape, self.feature_names = schema.input_shape, schema.feature_names
        self.mean, self.std = np.array(schema.mean, np.float32), np.array(schema.std, np.float32)
        self.encoder = Encoder.of(schema, pretrained, keys.missing == "refuse")
        self._dropped_keys = dropped_keys

    @property
    def sought(self) -> Sought:
        """What a table of new samples must have."""
        has_text, columns = self.schema.input_kind == "text", self._text_columns
        expected = columns.text_names if has_text else map(features.column_of, self.feature_names)
        labels, plain_layout = columns.label_names, self.conventions.plain_layout
        sought = Sought(set(expected), self.keys, labels, has_text, plain_layout=plain_layout)
        if self.schema.has_marks:
            return replace(sought, takes_lists=True, line_column=self._usual_columns.text_names[-1])
        return replace(sought, sparse=columns_with_gaps(self.feature_names))

    @property
    def _text_columns(self) -> Columns:
        text = self.schema.text_column or USUAL_TEXT_COLUMN
        return Columns(self.label_column, "", ReadOptions("auto", self.schema.target_kind, text))

    @property
    def _usual_columns(self) -> Columns:
        return Columns(options=ReadOptions(target_kind=self.schema.target_kind))

    def for_items(self, columns: Columns) -> Columns:
        """A Dataset's items lose the keys that they lost in training."""
        return replace(columns, options=replace(columns.options, drop_columns=self._dropped_keys))

    def inputs_of(self, samples: NewSamples) -> Inputs:
        """Tell tables, images, texts and arrays apart, of many samples or one."""
        if self.schema.input_kind == "text":
            return self._texts(samples)
        if known := self.schema.inputs:
            fields = Fields(Columns(self.label_column), tuple(each.name for each in known))
            return as_batch(fields.arrays(fields.split(samples, is_batch=True)[0]), known)
        if isinstance(samples, str | os.PathLike):
            path = Path(samples).expanduser()
            is_table = self.feature_names and path.is_file() and not image_folder.is_image(path)
            if not (is_table or table_files.is_table(path, loosely=True)):
                return [_picture(path)]
            table = table_files.read_table(path, self.sought)
            return self.inputs_in(table, ImageFiles(path.parent.resolve(), takes_ids=True))
        # As arrays, a data frame would lose its column names and an image its palette.
        if isinstance(samples, Mapping) or (self.feature_names and hasattr(samples, "columns")):
            return _table(samples)
        if isinstance(samples, Image.Image):
            return [_picture(samples)]
        if isinstance(samples, Iterator):
            samples = list(samples)
        if isinstance(samples, Sequence):
            images = [each for each in samples if isinstance(each, str | os.PathLike | Image.Image)]
            if images and len(images) == len(samples):
                return [_picture(image) for image in images]
        try:
            array = np.asarray(untracked(samples))
        except ValueError as error:
            raise FedmooError("the samples differ in shape") from error
        return array[np.newaxis] if self._is_one_sample(array.shape) else array

    def inputs_in(self, table: Table, files: ImageFiles) -> Inputs:
        """Its rows, or the texts or the images that they hold."""
        if self.feature_names:
            return table
        if self.schema.input_kind == "text":
            return self._texts_of(table)
        found = table.pictures() if isinstance(table, parquet.ArrowTable) else None
        if self.schema.input_kind == "image" and not found:
            found = files.of_new_rows(table, self.keys.image_column)
        return found or table

    def raw(self, inputs: Inputs, notes: list[str]) -> Raw:
        """Unscaled samples of the run's shape."""
        reading = Reading(self, notes)
        raw = reading.add(inputs)
        reading.finish()
        return raw

    def transformed(self, inputs: Inputs, counts: features.Encoder, notes: list[str]) -> Raw:
        """Every row gets an answer, so its gaps are filled even where training dropped them."""
        if isinstance(inputs, list):
            if self.conventions.unadjusted_images:
                inputs = pictures.as_first_read(inputs)
        elif self.feature_names and _is_table(inputs):
            return self.encoder.rows([self.typed(cast(Table, inputs))], counts)
        return self.encoder.transform(inputs, notes)

    def shift_check(self) -> ShiftCheck:
        return ShiftCheck(self.schema, self.keys.accept_differences, self._refuses_shifts)

    def typed(self, table: Table) -> TypedTable:
        """The model decides which codes are gaps, so a single row is read like a whole file."""
        if isinstance(table, TypedTable):
            return table
        given, codes = self.keys.missing_values, self._gap_codes
        is_literal = self.conventions.literal_values
        return TypedTable(table, given, is_literal, lambda name: codes.get(name, ()))

    def _texts_of(self, table: Table) -> np.ndarray:
        schema, columns = self.schema, self._text_columns
        # A model that learned from chats also answers prompts, and the other way round.
        if schema.has_marks and not names_among(table, columns.options.text_column):
            usual = self._usual_columns
            columns = usual if {*usual.text_names} & {*table.header} else columns
        try:
            names = columns.texts_in(table)
        except FedmooError:
            text = columns.options.text_column
            raise FedmooError(f'{table.path} lacks the text column "{text}"') from None
        if schema.has_marks:
            return text_records.new_records(table, names, *self._record_form)
        texts = list(map(table.column, names))
        return np.column_stack(texts) if schema.is_pair else texts[0]

    @property
    def _record_form(self) -> tuple[bool, bool]:
        """Whether the samples are words to tag, and whether they are plain text to continue."""
        return bool(self.schema.tag_names), not self.schema.target_names

    def _texts(self, samples: NewSamples) -> np.ndarray:
        """A string is a text, unless it names a table that exists."""
        table: Table | None = None
        if isinstance(samples, os.PathLike) or _names_table(samples):
            table = table_files.read_table(Path(cast(PathLike, samples)).expanduser(), self.sought)
        elif isinstance(samples, Mapping) or hasattr(samples, "columns"):
            table = _table(samples)
        if table is not None:
            return self._texts_of(table)
        is_one = isinstance(samples, str) or not isinstance(samples, Iterable)
        texts = [samples] if is_one else list(cast(Iterable[object], samples))
        if texts and self.schema.has_marks:
            # A list of words, or of messages, is one sample.
            is_one = isinstance(texts[0], str if self.schema.tag_names else Mapping) and not is_one
            is_one = is_one and not (self.schema.tag_names and any(" " in str(t) for t in texts))
            rows = [[texts]] if is_one else [[each] for each in texts]
            return text_records.new_samples(rows, *self._record_form, "sample {}".format)
        array = np.array(texts, dtype=object)
        if self.schema.is_pair and isinstance(samples, tuple) and array.ndim == 1:
            array = array[np.newaxis]
        if not (is_text(array) and array.ndim == 1 + self.schema.is_pair):
            what = "pairs of texts, as tuples" if self.schema.is_pair else "texts"
            raise FedmooError(f"the model takes one or more {what}")
        return array

    def _is_one_sample(self, shape: tuple[int, ...]) -> bool:
        if self.schema.input_kind != "image":
            bare = self.input_shape[1:] if self.input_shape[0] == 1 else None
            return shape == self.input_shape or (bool(bare) and shape == bare)
        channels, height, width = self.input_shape
        is_colour = len(shape) == 3 and shape[2] == 3 != width
        return (
            len(shape) == 2 or is_colour or shape in (self.input_shape, (height, width, channels))
        )

    def check_pixel_range(self, x: np.ndarray) -> None:
        peak = max(abs(float(x.min())), abs(float(x.max())))
        level = pixel_level(self.mean, self.std)
        deviations = np.sqrt(np.square(self.standardised(x[:: len(x) // 256 + 1])).mean())
        # Whole bytes that are merely dark are in the right unit.
        is_dark = 0 < peak < level / UNIT_RATIO and (x.dtype != np.uint8 or level > 510)
        if is_dark or deviations > LARGEST_DEVIATIONS:
            raise FedmooError(
                f"the pixels run from {x.min():g} to {x.max():g}, but those of the training data "
                f"had mean {self.mean.mean():.3g} and deviation {self.std.mean():.3g}; "
                "give them in the same unit"
            )


class Reading:
    """Takes new samples a part at a time, and judges a table's parts as a whole."""

    def __init__(self, preprocessing: Preprocessing, notes: list[str]) -> None:
        self._preprocessing, self._notes = preprocessing, notes
        self._counts = features.Encoder(preprocessing.feature_names)
        self._totals, self._shifts = _Totals(preprocessing), preprocessing.shift_check()
        self._far: Counter[str] = Counter()

    def add(self, inputs: Inputs) -> Raw:
        preprocessing = self._preprocessing
        x = preprocessing.transformed(inputs, self._counts, self._notes)
        if isinstance(x, NamedArrays):
            return x
        if preprocessing.schema.input_kind == "image":
            preprocessing.check_pixel_range(x)
        self._shifts.add(x)
        if _is_table(inputs):
            table = cast(Table, inputs)
            self._notes += [note for note in table.notes if note not in self._notes]
            self._far += _far_values(x, preprocessing)
            self._totals.add(table, x)
        return x

    def finish(self) -> None:
        self._totals.refuse()
        self._notes += [*self._shifts.judge(self._counts.unknown_columns()), *self._counts.notes()]
        if far := [f"{count:,} in {name}" for name, count in self._far.items()]:
            self._notes.append(
                f"values lie over {FAR_DEVIATIONS} standard deviations from the training mean: "
                f"{listed(far)}. Check their units and the order of the columns"
            )


class _Totals:
    """Finds a last row that is the sum of the others and dwarfs each, as training does."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self._names = () if preprocessing.conventions.lenient else preprocessing.feature_names
        self._sums, self._largest, self._last = np.zeros((3, len(self._names)))
        self._place = ""

    def add(self, table: Table, raw: np.ndarray) -> None:
        if self._names:
            rows = np.nan_to_num(np.vstack([self._last, raw.reshape(len(raw), -1)]))
            self._sums += rows[:-1].sum(axis=0)
            self._largest = np.maximum(self._largest, abs(rows[:-1]).max(axis=0))
            self._last, self._place = rows[-1], table.place(len(table) - 1)

    def refuse(self) -> None:
        is_total = (abs(self._last) > 5 * self._largest) & np.isclose(
            self._last, self._sums, 1e-3, 0
        )
        if is_total.any():
            raise FedmooError(
                f'column "{self._names[is_total.argmax()]}" in {self._place} is the sum of the '
                "cells above; remove the totals row"
            )


def _far_values(raw: np.ndarray, preprocessing: Preprocessing) -> Counter[str]:
    """By feature. The 1 of a rare flag is far from its mean too, and does not count."""
    if preprocessing.schema.input_kind != "table":
        return Counter()
    is_far = np.abs(raw - preprocessing.mean) / FAR_DEVIATIONS > preprocessing.std
    counts = (is_far & (raw != 0) & (raw != 1)).sum(axis=0)
    return Counter({preprocessing.feature_names[n]: int(counts[n]) for n in np.flatnonzero(counts)})


def _is_table(inputs: Inputs) -> bool:
    return not isinstance(inputs, list | np.ndarray | NamedArrays | LazySamples)


def _names_table(samples: object) -> bool:
    # A text may be too long for a file's name, on which Path's checks raise.
    is_file = isinstance(samples, str) and os.path.isfile(expanded(samples))  # noqa: PTH113
    return is_file and table_files.is_table(expanded(str(samples)), loosely=True)


def _table(columns: object) -> parquet.ArrowTable:
    import pyarrow as pa

    try:
        table = pa.table(columns)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise FedmooError(f"the columns do not make a table ({error})") from error
    if not len(table):
        raise FedmooError("the table has no rows")
    return parquet.ArrowTable("the table", table)


def _picture(image: PathLike | Image.Image) -> Picture:
    if isinstance(image, Image.Image):
        return Picture(getattr(image, "filename", "") or "memory", image)
    path = Path(image).expanduser()
    if path.is_dir():
        raise FedmooError(f"{path} is a folder; give a list of its images, in the order you want")
    if not path.is_file():
        raise FedmooError(f"there is no file {path}")
    if not image_folder.is_image(path):
        raise FedmooError(f"{path} is neither an image nor a table")
    return Picture(str(path), path)
