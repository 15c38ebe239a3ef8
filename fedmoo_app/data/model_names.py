"""Pretrained models' names, `timm:NAME` and `hf:NAME`, their revisions, and why one is missing."""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError, SettingError, is_out_of_memory
from fedmoo_app.base.locations import expanded
from fedmoo_app.data.extras import import_extra

_EXAMPLES = {"timm": "timm:resnet18.a1_in1k", "hf": "hf:sentence-transformers/all-MiniLM-L6-v2"}
_NO_NETWORK = ("Connect", "Timeout", "OfflineMode", "LocalEntryNotFound", "Proxy")
_UNKNOWN = ("RepositoryNotFound", "GatedRepo", "HFValidation", "RemoteEntryNotFound")
_CONFIG = "config.json"
# Timm downloads only the weights of a model that its registry knows.
_USUAL_FILES = (_CONFIG, "model.safetensors", "pytorch_model.bin")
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
        """The name, with a folder's path made absolute."""
        return str(self.folder or self.name)

    @property
    def repository(self) -> str:
        """The folder, or the name without its `@REVISION`."""
        return str(self.folder or self.name.partition("@")[0])

    @property
    def revision(self) -> str | None:
        return None if self.folder else self.name.partition("@")[2] or None

    def at(self, revision: str) -> "ModelName":
        return self if self.folder else replace(self, name=f"{self.repository}@{revision}")

    def loaded_by(self, auto_class: Any, **options: Any) -> Any:
        """`from_pretrained` of a class of transformers. No code of the repository is run."""
        return auto_class.from_pretrained(
            self.repository, revision=self.revision, trust_remote_code=False, **options
        )

    @property
    def hub_id(self) -> str:
        """Empty for a folder, and for a model that timm has from elsewhere."""
        if self.folder:
            return ""
        if self.library == "hf" or "/" in self.repository:
            return self.repository.removeprefix("hf-hub:").removeprefix("hf_hub:")
        config = import_extra("pretrained", "timm").get_pretrained_cfg(self.repository)
        return str(getattr(config, "hf_hub_id", None) or "").partition("@")[0]

    def commit(self, asks_hub: bool = False) -> str:
        """The one that the name stands for; empty for a folder, or if it is not on this machine."""
        file = self.cached_file(asks_hub)
        return file.parent.name if file else ""

    def cached_file(self, asks_hub: bool = False) -> Path | None:
        """One of the model's in the hub's cache, where each commit has a folder."""
        if not self.hub_id:
            return None
        hub = import_extra("pretrained", "huggingface_hub")
        if asks_hub:
            # Without an answer the cache decides, as it does for the libraries.
            with contextlib.suppress(Exception):
                hub.hf_hub_download(self.hub_id, _CONFIG, revision=self.revision)
        for file in _USUAL_FILES:
            path = hub.try_to_load_from_cache(self.hub_id, file, revision=self.revision)
            if isinstance(path, str):
                return Path(path)
        return None

    def optional_file(self, file: str, must_know: bool = True) -> Path | None:
        """None if the model has none. A file that is merely not in the cache may well exist."""
        if self.folder:
            return self.folder / file if (self.folder / file).exists() else None
        hub = import_extra("pretrained", "huggingface_hub")
        # The hub's own cache notes an absent file too, but not behind every mirror.
        commit = self.commit()
        note = locations.cache() / "absent-files" / commit / file
        try:
            return Path(hub.hf_hub_download(self.hub_id, file, revision=commit or self.revision))
        except hub.errors.EntryNotFoundError as error:
            if 404 in _statuses(error):
                with contextlib.suppress(OSError):
                    note.parent.mkdir(parents=True, exist_ok=True)
                    note.touch()
            elif must_know and not (commit and note.exists()) and not self._lacks(hub, file):
                folder = cached.parent if (cached := self.cached_file()) else "the cache's"
                raise FedmooError(
                    f"the Hugging Face hub cannot be reached, and this machine's cache does not "
                    f"show whether the model has a {file}, which decides its architecture. Run "
                    "once with the hub in reach, or name a folder with all the model's files. If "
                    f"it is no model of sentence-transformers, {folder} will do"
                ) from None
        return None

    def _lacks(self, hub: Any, file: str) -> bool:
        """By the cache's note on that file, or by its list of all files, if this hub keeps one."""
        noted = hub.try_to_load_from_cache(self.hub_id, file, revision=self.revision)
        with contextlib.suppress(Exception):
            files = hub.get_cached_repo_tree(self.hub_id, revision=self.revision)
            return all(each.path != file for each in files)
        return noted is not None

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


def at_commit(model: str, commit: str, or_newest: bool = False) -> str:
    """`model` as it was when a run loaded it. With `or_newest`, only if that can still be had."""
    name = ModelName.parse(model)
    if not (name and commit):
        return model
    with name.loading():
        is_lost = or_newest and not name.at(commit).commit(asks_hub=True)
    return model if is_lost else str(name.at(commit))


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


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    return chain


def _statuses(error: BaseException) -> set[int]:
    return {getattr(getattr(each, "response", None), "status_code", 0) for each in _chain(error)}


def _cause(error: BaseException) -> str:
    if isinstance(error, FedmooError):
        return str(error)
    kinds, statuses = " ".join(type(each).__name__ for each in _chain(error)), _statuses(error)
    text = " ".join(str(error).split())[:300]
    if statuses & {401, 403, 404} or any(map(kinds.count, _UNKNOWN)) or "Unknown model" in text:
        return (
            "is no folder, and the hub has no such model or revision, or none open to this account"
        )
    if any(map(kinds.count, _NO_NETWORK)):
        return (
            "is not on this machine, and the Hugging Face hub cannot be reached. Check the "
            "network, or copy the model here and name its folder"
        )
    return f"cannot be loaded ({text})"
