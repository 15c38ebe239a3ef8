"""Decodes images of any size, mode and depth into one array."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.content import Picture
from fedmoo_app.data.readers import reading

LARGEST_KEPT_SIDE = 256
RESIZED_SIDE = 64
_REPORTED_FAILURES = 5
_QUARTER_TURNS = (5, 6, 7, 8)

_Result = TypeVar("_Result")


class _Header(NamedTuple):
    height: int
    width: int
    is_colour: bool
    is_deep: bool
    is_unscaled: bool


def stack_for_training(
    pictures: Sequence[Picture],
    is_train: NDArray[np.bool_],
    notes: list[str],
    large: bool = False,
    by_majority: bool = False,
) -> np.ndarray:
    """N x H x W x C, in colour if any image is. The training images alone decide the size.

    Those that need resizing stay `large` for a pretrained model, which learned on such images.
    Under privacy, size and colour go `by_majority`, so that an odd image leaves no trace in them.
    """
    headers = _headers(pictures)
    sizes = np.array([header[:2] for header in headers])
    distinct, counts = np.unique(sizes[is_train], axis=0, return_counts=True)
    size, is_usual = distinct[counts.argmax()], 2 * counts.max() > counts.sum()
    is_small = size.max() <= LARGEST_KEPT_SIDE or pictures[0].is_as_stored
    if not (is_small and (is_usual if by_majority else len(distinct) == 1)):
        median = np.median(sizes[is_train], axis=0)
        median = np.full(2, RESIZED_SIDE) if by_majority and not is_usual else median
        size = np.maximum(np.rint(median * min(1, RESIZED_SIDE / median.max())), 1)
        size = np.full(2, LARGEST_KEPT_SIDE) if large else size
    height, width = map(int, size)
    if resized := int((sizes != size).any(axis=1).sum()):
        notes.append(f"{resized:,} of {len(sizes):,} images were resized to {width}x{height}")
    coloured = sum(header.is_colour for header in headers)
    channels = 3 if coloured > by_majority * len(headers) / 2 else 1
    return _stack(pictures, headers, (channels, height, width))


def as_first_read(pictures: Sequence[Picture]) -> list[Picture]:
    """Takes the images inside a table as they are stored."""
    return [replace(each, is_as_stored=isinstance(each.data, bytes)) for each in pictures]


def stack_as(pictures: Sequence[Picture], input_shape: tuple[int, ...]) -> np.ndarray:
    """N x H x W x C for a model that takes (C, H, W)."""
    return _stack(pictures, _headers(pictures), input_shape)


def fit_arrays(x: np.ndarray, input_shape: tuple[int, ...]) -> np.ndarray:
    """Bring N x H x W x C arrays to (C, H, W) by the same steps as image files."""
    channels, height, width = input_shape
    fitted = np.empty((len(x), height, width, channels), x.dtype)
    for row, pixels in enumerate(x):
        if x.dtype == np.uint8:
            image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
            fitted[row] = _resized(image.convert("L") if channels == 1 else image, height, width)
        else:
            if pixels.shape[2] > channels:
                pixels = pixels @ np.array([[0.299], [0.587], [0.114]], np.float32)
            planes = (Image.fromarray(plane) for plane in np.moveaxis(pixels, 2, 0))
            fitted[row] = np.dstack([_resized(plane, height, width) for plane in planes])
    return fitted


def _headers(pictures: Sequence[Picture]) -> list[_Header]:
    headers = list(_for_each(pictures, _header))
    for picture, header in zip(pictures, headers, strict=True):
        if header.is_unscaled != headers[0].is_unscaled:
            raise FedmooError(
                f"the image in {picture.place} has another bit depth than {pictures[0].place}"
            )
    return headers


def _stack(
    pictures: Sequence[Picture], headers: list[_Header], input_shape: tuple[int, ...]
) -> np.ndarray:
    channels, height, width = input_shape
    dtype = np.dtype(np.float32 if any(header.is_deep for header in headers) else np.uint8)
    size = len(pictures) * height * width * channels * dtype.itemsize
    limits.check_decoded_size(f"{len(pictures):,} images of {width}x{height}", size)
    stack = np.empty((len(pictures), height, width, channels), dtype)
    for row, pixels in enumerate(_for_each(pictures, lambda each: _pixels(each, input_shape))):
        stack[row] = pixels
    return stack


def _for_each(pictures: Sequence[Picture], step: Callable[[Picture], _Result]) -> Iterator[_Result]:
    """Goes on past a failure, so that one message names several bad files."""
    failures = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        for picture in pictures:
            try:
                yield step(picture)
            except FedmooError as error:
                failures.append(str(error))
                if len(failures) == _REPORTED_FAILURES:
                    failures.append("there may be more")
                    break
    if failures:
        raise FedmooError("; ".join(failures))


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    what, data = f"the image in {picture.place}", picture.data
    too_large = FedmooError(f"{what} has more than {limits.IMAGE_PIXELS:,} pixels, the limit")
    if isinstance(data, Image.Image):
        with reading(what):
            copy = data.copy()  # it is rotated in place
            copy.format = data.format
            yield copy
        return
    # Given a file's name, Pillow maps it into memory, which garbles a rotated TIFF.
    with reading(what), io.BytesIO(data) if isinstance(data, bytes) else data.open("rb") as file:
        try:
            image = Image.open(file)
        except UnidentifiedImageError as error:
            raise ValueError("no known image format") from error
        except Image.DecompressionBombError as error:
            raise too_large from error
        with image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise too_large
            yield image


def _header(picture: Picture) -> _Header:
    with _opened(picture) as image:
        width, height = image.size
        # A PNG's getexif decodes the whole image; a TIFF's size is already the upright one.
        has_exif = not picture.is_as_stored and "exif" in image.info and image.format != "TIFF"
        if has_exif and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
            width, height = height, width
        is_deep = image.mode.startswith(("I", "F"))
        is_colour = not is_deep and image.mode not in ("1", "L", "LA")
        is_unscaled = is_deep and (picture.is_as_stored or not _is_16_bit(image))
        return _Header(height, width, is_colour, is_deep, is_unscaled)


def _is_16_bit(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))


def _pixels(picture: Picture, input_shape: tuple[int, ...]) -> np.ndarray:
    channels, height, width = input_shape
    with _opened(picture) as image:
        is_adjusted = not picture.is_as_stored
        scale = 257 if is_adjusted and _is_16_bit(image) else 1
        if is_adjusted:
            # JPEG decodes several times faster at a reduced size.
            image.draft(None, (4 * max(height, width),) * 2)
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):  # converting would clip deep greys at 255
            image = Image.fromarray(np.asarray(image, dtype=np.float32) / scale)
        else:
            if is_adjusted and image.has_transparency_data:
                # A black drawing on a clear background would otherwise be all black.
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            mode = "L" if channels == 1 else "RGB"
            image = image if image.mode == mode else image.convert(mode)
        return _resized(image, height, width)


def _resized(image: Image.Image, height: int, width: int) -> np.ndarray:
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image))
