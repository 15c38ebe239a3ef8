"""The one place where a run's task is chosen."""

from typing import get_args

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.plugins import load_callable
from fedmoo_app.records.schema import MARKED_KINDS, Schema, TargetKind
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.classification import Classification
from fedmoo_app.tasks.multilabel import Multilabel
from fedmoo_app.tasks.regression import Regression
from fedmoo_app.tasks.token_tasks import LanguageModelling, TokenClassification

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "regression": Regression,
    "multilabel": Multilabel,
    "language-model": LanguageModelling,
    "token-classification": TokenClassification,
}
_EXAMPLE = "my_tasks:Segmentation"


def task_class(spec: str) -> type[Task]:
    if spec in TASKS:
        return TASKS[spec]
    if ":" not in spec:
        problem = f"is not one of {', '.join(TASKS)} or module:Name"
        raise SettingError("task", spec, problem, "regression")
    found = load_callable("task", spec, _EXAMPLE)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise SettingError("task", spec, "is no subclass of fedmoo_app.Task", _EXAMPLE)
    kinds = [kind for kind in get_args(TargetKind) if kind not in MARKED_KINDS]
    if found.target_kind not in kinds:
        problem = f"its target_kind is not one of {', '.join(kinds)}"
        raise SettingError("task", spec, problem, _EXAMPLE)
    return found


def build_task(spec: str, schema: Schema) -> Task:
    kind = task_class(spec)
    if schema.padded_target_shape and spec in TASKS:
        problem = "needs targets of one shape, but those of the data vary in length"
        raise SettingError("task", spec, problem, _EXAMPLE)
    try:
        task = kind(schema)
        outputs = task.outputs
    except Exception as error:
        raise SettingError("task", spec, f"cannot be built ({error!r})", _EXAMPLE) from error
    if not (isinstance(outputs, int) and outputs > 0):
        raise SettingError("task", spec, f"its outputs is {outputs!r}, not 1 or more", _EXAMPLE)
    return task
