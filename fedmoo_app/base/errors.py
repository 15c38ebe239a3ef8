"""The errors that fedmoo reports to users, without a traceback."""

import contextlib
import errno
import importlib.util
from collections.abc import Iterator

# Torch reports both kinds of allocation as a RuntimeError.
_TORCH_OUT_OF_MEMORY = ("can't allocate memory", "out of memory")


class FedmooError(Exception):
    """Bad input or a failed run; the message names the cause."""


class DivergenceError(FedmooError):
    """Training produced weights or losses that are not finite."""


class NoSamplesError(FedmooError):
    """A file is empty. Unlike other faults of its data, a site may tell the server so."""


class SettingError(FedmooError):
    """A run-config value that cannot work, shown with one that would."""

    def __init__(self, key: str, value: object, problem: str, example: object) -> None:
        super().__init__(key, value, problem, example)

    def __str__(self) -> str:
        key, value, problem, example = self.args
        return f"{key}={_spelled(value)}: {problem}. Example: {key}={_spelled(example)}"


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return any(words in str(error) for words in _TORCH_OUT_OF_MEMORY)
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


@contextlib.contextmanager
def machine_limits_explained() -> Iterator[None]:
    """Around every entry point: a lack of memory or a path that the system refuses is no bug."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        if is_out_of_memory(error):
            detail = f" ({error})" if str(error) else ""
            raise FedmooError(
                f"This machine ran out of memory{detail}. Use less data or a smaller model."
            ) from error
        if isinstance(error, OSError) and error.filename:
            raise FedmooError(f"Cannot use {error.filename}: {error.strerror}.") from error
        raise


def _spelled(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f'"{value}"' if isinstance(value, str) else str(value)


@contextlib.contextmanager
def light_install_explained() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if importlib.util.find_spec("torch"):
            raise
        raise FedmooError(
            f"This needs {error.name}, which a light installation lacks. "
            "For all of fedmoo, use: pip install ."
        ) from None
