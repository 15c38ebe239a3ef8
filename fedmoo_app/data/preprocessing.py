"""Prepares new samples exactly as a finished run's training data were prepared."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data import features, pictures
from fedmoo_app.data.content import Inputs, Picture
from fedmoo_app.data.dataset import UNIT_RATIO, pixel_level, sample_array
from fedmoo_app.data.readers import image_folder, parquet, table_files

PathLike = str | os.PathLike[str]
NewSamples = (
    PathLike | Image.Image | Iterable[PathLike | Image.Image] | Mapping[str, ArrayLike] | ArrayLike
)

# Pixels this far from the training data's are in another unit, such as 0..1 against 0..255.
_LARGEST_DEVIATIONS = 15


@dataclass(frozen=True, eq=False)
class Preprocessing:
    input_shape: tuple[int, ...]
    mean: np.ndarray
    std: np.ndarray
    feature_names: tuple[str, ...]

    def inputs_of(self, samples: NewSamples) -> Inputs:
        """Tell tables, images and arrays apart, of many samples or one."""
        if isinstance(samples, str | os.PathLike):
            path = Path(samples).expanduser()
            if not table_files.is_table(path, named_by_user=True):
                return [_picture(path)]
            columns = tuple({name.partition("=")[0] for name in self.feature_names})
            table = table_files.read_table(path, columns)
            return (table.pictures() if isinstance(table, parquet.ArrowTable) else None) or table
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
            array = np.asarray(samples)
        except ValueError as error:
            raise FedmooError("the samples differ in shape") from error
        return array[np.newaxis] if self._is_one_sample(array.shape) else array

    def raw(self, inputs: Inputs, notes: list[str]) -> np.ndarray:
        """Unscaled samples of the run's shape, channels last."""
        takes_images = len(self.input_shape) == 3
        if isinstance(inputs, np.ndarray):
            x = self._fitted(sample_array("the input", inputs), notes)
        elif isinstance(inputs, list) and takes_images:
            x = pictures.stack_as(inputs, self.input_shape)
        elif not isinstance(inputs, list) and self.feature_names:
            x = features.encode([inputs], self.feature_names, notes)
        else:
            given = "images" if isinstance(inputs, list) else "a table"
            raise FedmooError(f"the model takes {self._described()}, not {given}")
        if takes_images:
            self._check_pixel_range(x)
        return x

    def standardised(self, raw: np.ndarray) -> np.ndarray:
        values: np.ndarray = (raw.astype(np.float32) - self.mean) / self.std
        return values

    def _is_one_sample(self, shape: tuple[int, ...]) -> bool:
        if len(self.input_shape) == 1:
            return shape == self.input_shape
        channels, height, width = self.input_shape
        is_colour = len(shape) == 3 and shape[2] == 3 != width
        return (
            len(shape) == 2 or is_colour or shape in (self.input_shape, (height, width, channels))
        )

    def _fitted(self, x: np.ndarray, notes: list[str]) -> np.ndarray:
        shape = (x.shape[-1], *x.shape[1:-1])
        if shape == self.input_shape:
            return x
        if not (
            len(shape) == len(self.input_shape) == 3 and {shape[0], self.input_shape[0]} <= {1, 3}
        ):
            raise FedmooError(
                f"the model takes {self._described()}, not samples of shape {x.shape[1:]}"
            )
        notes.append(f"samples of shape {x.shape[1:]} were converted to {self._described()}")
        return pictures.fit_arrays(x, self.input_shape)

    def _described(self) -> str:
        if len(self.input_shape) == 1:
            kind = "table rows" if self.feature_names else "arrays"
            return f"{kind} of {self.input_shape[0]} features"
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
