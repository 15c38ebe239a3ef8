"""Arrays of each input kind, brought into the stored form.

Torch has channels on a sample's first axis. Every kind is stored with that axis last.
"""

from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.text import is_text
from fedmoo_app.records.schema import InputKind

# Typical values further apart than this are in different units, such as 0..1 and 0..255.
UNIT_RATIO = 50
_VALUES_PER_BLOCK = 1 << 18
_MOST_CHANNELS = 4
# The axes that an array of each kind may have, N among them.
_FORMS = {
    "image": ((3, 4), "N x H x W or N x H x W x C"),
    "signal": ((2, 3), "N x T or N x C x T"),
    "volume": ((4, 5), "N x D x H x W or N x C x D x H x W"),
}


def untracked(values: Any) -> Any:
    """A torch tensor as an array, whatever its device, precision or graph; all else as it is."""
    if not hasattr(values, "detach"):
        return values
    is_short = values.is_floating_point() and values.itemsize < 4
    return (values.float() if is_short else values).detach().cpu().numpy()


def as_array(role: str, values: ArrayLike) -> np.ndarray:
    try:
        x = np.asarray(untracked(values))
    except ValueError as error:
        raise FedmooError(f"the samples of {role} differ in shape") from error
    if x.size == 0 or x.ndim == 0:
        raise FedmooError(f"{role} is empty: its shape is {x.shape}")
    return x


def kind_of(x: np.ndarray, setting: str) -> tuple[InputKind, str]:
    """The kind, and what the user should know where it was a guess."""
    if is_text(x) and x.size == len(x):
        if setting != "auto":
            raise FedmooError(f"its samples are text, which input-kind={setting} does not take")
        return "text", ""
    shape = " x ".join(map(str, x.shape[1:]))
    if setting == "signal" and x.ndim == 3 and x.shape[1] > x.shape[2]:
        doubt = f"signals of {x.shape[1]} channels and only {x.shape[2]} steps"
        return "signal", f"{doubt}; input-kind=signal takes N x C x T, with time last"
    if setting != "auto":
        return cast(InputKind, setting), ""
    if x.ndim <= 2:
        may_be_ids = x.dtype.kind in "iu" and x.ndim == 2 and x.min() >= 0
        doubt = "a table, each column scaled; for token ids set input-kind=tokens"
        return "table", f"guessed to be {doubt}" if may_be_ids else ""
    if x.ndim == 3 and (x.dtype != np.uint8 or x.shape[2] >= 4 * x.shape[1]):
        doubt = f"grey images of {shape}; for channels over time set input-kind=signal"
        return "image", f"guessed to be {doubt}"
    if x.ndim == 4 and min(x.shape[1], x.shape[3]) > _MOST_CHANNELS:
        doubt = f"images of many channels, {shape}; for scans in depth set input-kind=volume"
        return "image", f"guessed to be {doubt}"
    if x.ndim <= 4:
        return "image", ""
    if x.ndim == 5:
        return "volume", f"guessed to be volumes of {shape}; input-kind=raw leaves them unscaled"
    raise FedmooError(
        f"its samples have shape {x.shape[1:]}, not that of a table, an image, a signal or a "
        "volume; input-kind=raw passes them on as they are"
    )


def sample_array(role: str, values: ArrayLike, kind: str) -> np.ndarray:
    """Finite uint8 or float32 samples, or int64 tokens."""
    x = as_array(role, values)
    if x.dtype.kind not in "buif":
        raise FedmooError(f"{role} must hold real numbers, not {x.dtype}")
    x = _channels_last(role, x, kind)
    if kind == "tokens":
        if x.dtype.kind == "f" and not (whole := (x == np.floor(x)) & (abs(x) < 2.0**53)).all():
            raise FedmooError(f"{role} holds {x[~whole][0]}, but tokens are whole numbers")
        return np.ascontiguousarray(x, np.int64)
    if x.dtype == np.uint8:
        return np.ascontiguousarray(x)
    return finite_floats(role, x)


def finite_floats(role: str, x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        x = np.ascontiguousarray(x, dtype=np.float32)
    for start, rows in _blocks(x):
        bad_rows = np.flatnonzero(~np.isfinite(rows).all(axis=1))
        if len(bad_rows):
            raise FedmooError(
                f"row {start + bad_rows[0]} of {role} holds NaN, infinity "
                "or a number too large for float32"
            )
    return x


def torch_shape(x: np.ndarray) -> tuple[int, ...]:
    """Of one of the stored samples."""
    return (x.shape[-1], *x.shape[1:-1])


def moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation along the last axis, in float64, of all but a table's gaps."""
    mean, std = _moments(x)
    for column in np.flatnonzero(np.isnan(mean)):
        values = x[..., column][~np.isnan(x[..., column])].reshape(-1, 1)
        (mean[column],), (std[column],) = _moments(values) if len(values) else ([0], [0])
    return mean, std


def _moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    channels, width = x.shape[-1], x[0].size
    # Sums taken about a value of the data do not cancel, and are exactly 0 for a constant.
    origin = x.reshape(-1, channels)[0].astype(np.float64)
    tiled_origin = np.tile(origin, width // channels)
    sums = np.zeros((2, width))
    for _, rows in _blocks(x):
        shifted = rows - tiled_origin
        sums[0] += shifted.sum(axis=0)
        sums[1] += np.square(shifted, out=shifted).sum(axis=0)
    first, second = sums.reshape(2, -1, channels).sum(axis=1) / (x.size // channels)
    return origin + first, np.sqrt(np.maximum(second - first**2, 0))


def full_brightness(x: np.ndarray) -> float:
    """The value of white, for a model that scales pixels from 0..1 by itself."""
    if x.dtype == np.uint8:
        return 255
    low, high = float(x.min()), float(x.max())
    # Resampling overshoots a little.
    for white in (1, 255, 65535):
        if -0.1 * white <= low and high <= 1.5 * white and (white == 1 or high > 0.02 * white):
            return white
    raise FedmooError(
        f"its pixels run from {low:g} to {high:g}, but a pretrained model's preprocessing takes "
        "0 to 1 or 0 to 255. For N x C x H x W that are prepared already, set input-kind=raw"
    )


def pixel_level(mean: ArrayLike, std: ArrayLike) -> float:
    """How large the pixels typically get, in the brightest channel."""
    return float((np.abs(mean) + np.asarray(std)).max())


def check_pixel_levels(levels: Mapping[str, float]) -> None:
    """`levels` are by whose pixels they are."""
    low, high = (pick(levels, key=levels.__getitem__) for pick in (min, max))
    if levels[high] > UNIT_RATIO * levels[low]:
        raise FedmooError(
            f"The pixels of {low} are around {levels[low]:.3g}, but those of {high} "
            f"around {levels[high]:.3g}. All need the same unit, such as 0 to 255."
        )


def check_images_share_a_unit(arrays: Mapping[str, np.ndarray]) -> None:
    """Whole bytes that are merely dark are in the right unit, and black is in any."""
    if all(x.dtype == np.uint8 for x in arrays.values()):
        return
    probes = {name: x[:: len(x) // 256 + 1].astype(np.float64) for name, x in arrays.items()}
    axes = (0, 1, 2)
    levels = {name: pixel_level(x.mean(axes), x.std(axes)) for name, x in probes.items() if x.any()}
    if levels:
        check_pixel_levels(levels)


def _channels_last(role: str, x: np.ndarray, kind: str) -> np.ndarray:
    if kind == "table" or (x.ndim == 1 and kind not in _FORMS):
        return x.reshape(len(x), -1)
    if kind in _FORMS:
        (without_channels, with_channels), form = _FORMS[kind]
        if x.ndim == without_channels:
            return x[..., np.newaxis]
        if x.ndim != with_channels:
            raise FedmooError(f"{role} has shape {x.shape}, but input-kind={kind} takes {form}")
        if kind == "image" and not _channels_come_first(*x.shape[1:]):
            return x
        if kind == "volume" and x.shape[-1] <= _MOST_CHANNELS < x.shape[1]:
            return x
    return np.moveaxis(x, 1, -1)


def _channels_come_first(first: int, middle: int, last: int) -> bool:
    """Channels are the end axis of length 1 or 3, or else the one beside a square."""
    return last not in (1, 3) and (first in (1, 3) or first != middle == last)


def _blocks(x: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Flattened samples, a few at a time, so that temporaries stay small."""
    rows = x.reshape(len(x), -1)
    step = max(1, _VALUES_PER_BLOCK // rows.shape[1])
    for start in range(0, len(rows), step):
        yield start, rows[start : start + step]
