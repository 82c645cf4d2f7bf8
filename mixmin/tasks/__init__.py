"""The kinds of task. Outside this package nothing asks which one it is."""

from mixmin.errors import InputError
from mixmin.tasks.protocol import Task

__all__ = ["Task", "task_class"]


def task_class(name: str) -> type[Task]:
    if name in ("binary", "multiclass", "multilabel"):
        from mixmin.tasks.images.task import ImageTask

        return ImageTask
    if name == "causal_lm":
        from mixmin.tasks.text.task import TextTask

        return TextTask
    raise InputError(f"there is no task {name!r}; a newer mixmin may have it")
