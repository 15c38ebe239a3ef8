"""The one place where a run's task is chosen."""

from collections.abc import Sequence

from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.classification import Classification


def build_task(class_names: Sequence[str]) -> Task:
    return Classification(len(class_names))
