"""Pretrained models' names, `timm:NAME` and `hf:NAME`, and why one cannot be had."""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from fedmoo_app.base.errors import FedmooError, SettingError, is_out_of_memory
from fedmoo_app.base.locations import expanded
from fedmoo_app.data.extras import import_extra

_EXAMPLES = {"timm": "timm:resnet18.a1_in1k", "hf": "hf:sentence-transformers/all-MiniLM-L6-v2"}
_NO_NETWORK = ("Connect", "Timeout", "OfflineMode", "LocalEntryNotFound", "Proxy")
_UNKNOWN = ("RepositoryNotFound", "GatedRepo", "HFValidation", "RemoteEntryNotFound")
# Transformers patches torch for as long as it loads a model.
_ONE_AT_A_TIME = threading.RLock()


@dataclass(frozen=True)
class ModelName:
    library: str
    name: str

    @classmethod
    def parse(cls, model: str) -> "ModelName | None":
        """None for a built-in model or a factory."""
        library, colon, name = (part.strip() for part in model.partition(":"))
        if not (colon and library.lower() in _EXAMPLES):
            return None
        if not name:
            problem = "needs a model's name or folder after the colon"
            raise SettingError("model", model, problem, _EXAMPLES[library.lower()])
        return cls(library.lower(), name)

    def __str__(self) -> str:
        return f"{self.library}:{self.name}"

    @property
    def folder(self) -> Path | None:
        path = expanded(self.name)
        return path.absolute() if os.path.isdir(path) else None  # noqa: PTH112 - Path's may raise

    @property
    def source(self) -> str:
        """What the library is given."""
        return str(self.folder or self.name)

    @contextlib.contextmanager
    def loading(self) -> Iterator[ModuleType]:
        """Yields the library. Whatever goes wrong becomes a message that names the cause."""
        try:
            is_path = self.name.startswith((".", "~")) or Path(self.name).is_absolute()
            if is_path and not self.folder:
                raise FedmooError(f"there is no folder {expanded(self.name).absolute()}")
            with _ONE_AT_A_TIME, contextlib.ExitStack() as stack:
                if self.library == "timm":
                    yield import_extra("pretrained", "timm")
                else:
                    yield stack.enter_context(quiet_transformers())
        except SettingError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise SettingError(
                "model", str(self), _cause(error), _EXAMPLES[self.library]
            ) from error


@contextlib.contextmanager
def quiet_transformers() -> Iterator[ModuleType]:
    """It would draw a bar, and warn of the new head, in every process of a run."""
    transformers = import_extra("pretrained", "transformers")
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _cause(error: BaseException) -> str:
    if isinstance(error, FedmooError):
        return str(error)
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    kinds = " ".join(type(each).__name__ for each in chain)
    statuses = {getattr(getattr(each, "response", None), "status_code", 0) for each in chain}
    text = " ".join(str(error).split())[:300]
    if statuses & {401, 403, 404} or any(map(kinds.count, _UNKNOWN)) or "Unknown model" in text:
        return "is no folder, and the hub has no such model, or none open to this account"
    if any(map(kinds.count, _NO_NETWORK)):
        return (
            "is not on this machine, and the Hugging Face hub cannot be reached. Check the "
            "network, or copy the model here and name its folder"
        )
    return f"cannot be loaded ({text})"
