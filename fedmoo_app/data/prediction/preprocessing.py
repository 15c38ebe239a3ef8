"""Prepares new samples exactly as a finished run's training data were prepared."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.locations import expanded
from fedmoo_app.data import pictures, text
from fedmoo_app.data.content import Inputs, Picture, Table
from fedmoo_app.data.dataset import Scaling
from fedmoo_app.data.inputs import UNIT_RATIO, pixel_level, sample_array, torch_shape, untracked
from fedmoo_app.data.lazy import LazySamples
from fedmoo_app.data.prediction.dataset_shift import ShiftCheck
from fedmoo_app.data.readers import image_folder, parquet, table_files
from fedmoo_app.data.readers.cells import columns_with_gaps
from fedmoo_app.data.readers.header import Sought
from fedmoo_app.data.readers.named_images import ImageFiles
from fedmoo_app.data.readers.tables import Columns
from fedmoo_app.data.tables import features, gaps
from fedmoo_app.data.tables.gap_codes import codes_of
from fedmoo_app.data.tables.typed_table import TypedTable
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
_LARGEST_DEVIATIONS = 15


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
    ) -> None:
        # Noise may have hidden a column's range or categories, so a shift then only gets a note.
        self._refuses_shifts = not (has_noised_schema or conventions.lenient)
        self.conventions, self.masks_labels = conventions, masks_labels
        self._gap_codes = codes_of(schema)
        self.keys, self.label_column = keys, label_column
        self.schema, self.pretrained, self.standardised = schema, pretrained, Scaling(schema)
        self.input_shape, self.feature_names = schema.input_shape, schema.feature_names
        self.mean, self.std = np.array(schema.mean, np.float32), np.array(schema.std, np.float32)

    @property
    def sought(self) -> Sought:
        """What a table of new samples must have."""
        is_text = self.schema.input_kind == "text"
        text = self.schema.text_column or USUAL_TEXT_COLUMN
        expected = {text} if is_text else set(map(features.column_of, self.feature_names))
        labels = Columns(self.label_column).label_names
        sought = Sought(
            expected, self.keys, labels, is_text, plain_layout=self.conventions.plain_layout
        )
        return replace(sought, sparse=columns_with_gaps(self.feature_names))

    def inputs_of(self, samples: NewSamples) -> Inputs:
        """Tell tables, images, texts and arrays apart, of many samples or one."""
        if self.schema.input_kind == "text":
            return self._texts(samples)
        if isinstance(samples, str | os.PathLike):
            path = Path(samples).expanduser()
            is_table = self.feature_names and path.is_file() and not image_folder.is_image(path)
            if not (is_table or table_files.is_table(path, loosely=True)):
                return [_picture(path)]
            table = table_files.read_table(path, self.sought)
            found = table.pictures() if isinstance(table, parquet.ArrowTable) else None
            if self.schema.input_kind == "image" and not found:
                files = ImageFiles(path.parent.resolve(), takes_ids=True)
                found = files.of_new_rows(table, self.keys.image_column)
            return found or table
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

    def raw(self, inputs: Inputs, notes: list[str]) -> np.ndarray:
        """Unscaled samples of the run's shape, channels last."""
        kind, encoder = self.schema.input_kind, features.Encoder(self.feature_names)
        if isinstance(inputs, LazySamples):
            raise FedmooError("give a Dataset's samples as arrays")
        if kind == "text" and isinstance(inputs, np.ndarray) and text.is_text(inputs):
            return text.token_ids(inputs.ravel().tolist(), self.pretrained, notes)
        if isinstance(inputs, np.ndarray) and kind != "text":
            x = self.fitted(sample_array("the input", inputs, self._kind_of(inputs)), notes)
        elif isinstance(inputs, list) and kind == "raw":
            raise FedmooError(
                f"the model takes {self._described()}, as its data gave them; apply their "
                "transform to the images first"
            )
        elif isinstance(inputs, list) and kind == "image":
            is_unadjusted = self.conventions.unadjusted_images
            images = pictures.as_first_read(inputs) if is_unadjusted else inputs
            x = pictures.stack_as(images, self.input_shape)
        elif not isinstance(inputs, list | np.ndarray) and self.feature_names:
            x = self.encoded(inputs, encoder)
            notes += [*inputs.notes, *encoder.notes()]
        else:
            given = {list: "images", np.ndarray: "numbers"}.get(type(inputs), "a table")
            raise FedmooError(f"the model takes {self._described()}, not {given}")
        if kind == "image":
            self._check_pixel_range(x)
        elif kind == "table":
            check = self.shift_check()
            check.add(x)
            notes += check.judge(encoder.unknown_columns())
        return x

    def shift_check(self) -> ShiftCheck:
        return ShiftCheck(self.schema, self.keys.accept_differences, self._refuses_shifts)

    def encoded(self, table: Table, encoder: features.Encoder) -> np.ndarray:
        """Every row gets an answer, so its gaps are filled even where training dropped them."""
        table = self.typed(table)
        is_refused = self.keys.missing == "refuse"
        if is_refused or self.schema.input_kind != "table":
            why = gaps.REFUSED if is_refused else gaps.UNSCALED
            gaps.refuse_gaps(table, self.feature_names, why)
        return encoder.encode([table])

    def typed(self, table: Table) -> TypedTable:
        """The model decides which codes are gaps, so a single row is read like a whole file."""
        if isinstance(table, TypedTable):
            return table
        given, codes = self.keys.missing_values, self._gap_codes
        is_literal = self.conventions.literal_values
        return TypedTable(table, given, is_literal, lambda name: codes.get(name, ()))

    def _kind_of(self, x: np.ndarray) -> str:
        """An array that cannot be the model's kind is left to `fitted`, which says so."""
        kind = self.schema.input_kind
        return "raw" if kind == "image" and x.ndim not in (3, 4) else kind

    def texts_of(self, table: Table) -> np.ndarray:
        (column,) = self.sought.expected
        if column not in table.header:
            raise FedmooError(f'{table.path} lacks the text column "{column}"')
        return table.column(column)

    def _texts(self, samples: NewSamples) -> np.ndarray:
        """A string is a text, unless it names a table that exists."""
        table: Table | None = None
        if isinstance(samples, os.PathLike) or _names_table(samples):
            table = table_files.read_table(Path(cast(PathLike, samples)).expanduser(), self.sought)
        elif isinstance(samples, Mapping) or hasattr(samples, "columns"):
            table = _table(samples)
        if table is not None:
            return self.texts_of(table)
        is_one = isinstance(samples, str) or not isinstance(samples, Iterable)
        texts = [samples] if is_one else list(cast(Iterable[object], samples))
        if not (texts and all(isinstance(each, str) for each in texts)):
            raise FedmooError("the model takes one or more texts")
        return np.array(texts, dtype=object)

    def _is_one_sample(self, shape: tuple[int, ...]) -> bool:
        if self.schema.input_kind != "image":
            bare = self.input_shape[1:] if self.input_shape[0] == 1 else None
            return shape == self.input_shape or (bool(bare) and shape == bare)
        channels, height, width = self.input_shape
        is_colour = len(shape) == 3 and shape[2] == 3 != width
        return (
            len(shape) == 2 or is_colour or shape in (self.input_shape, (height, width, channels))
        )

    def fitted(self, x: np.ndarray, notes: list[str]) -> np.ndarray:
        """Stored samples in the run's shape; only images can be converted."""
        shape, kind = torch_shape(x), self.schema.input_kind
        if shape == self.input_shape:
            return x
        if not (kind == "image" and len(shape) == 3 and {shape[0], self.input_shape[0]} <= {1, 3}):
            given = x.shape[1:] if kind == "image" else shape
            raise FedmooError(f"the model takes {self._described()}, not samples of shape {given}")
        notes.append(f"samples of shape {x.shape[1:]} were converted to {self._described()}")
        return pictures.fit_arrays(x, self.input_shape)

    def _described(self) -> str:
        kind = self.schema.input_kind
        if kind == "table" or self.feature_names:
            form = "table rows" if self.feature_names else "arrays"
            return f"{form} of {self.input_shape[0]} features"
        if kind != "image":
            return "texts" if kind == "text" else f"{kind} inputs of shape {self.input_shape}"
        channels, height, width = self.input_shape
        return f"images of shape {(height, width, channels)}"

    def _check_pixel_range(self, x: np.ndarray) -> None:
        peak = max(abs(float(x.min())), abs(float(x.max())))
        level = pixel_level(self.mean, self.std)
        deviations = np.sqrt(np.square(self.standardised(x[:: len(x) // 256 + 1])).mean())
        # Whole bytes that are merely dark are in the right unit.
        is_dark = 0 < peak < level / UNIT_RATIO and (x.dtype != np.uint8 or level > 510)
        if is_dark or deviations > _LARGEST_DEVIATIONS:
            raise FedmooError(
                f"the pixels run from {x.min():g} to {x.max():g}, but those of the training data "
                f"had mean {self.mean.mean():.3g} and deviation {self.std.mean():.3g}; "
                "give them in the same unit"
            )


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
