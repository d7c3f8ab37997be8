"""The registry of periodic tasks, which the scheduler calls on every tick.

An app registers its tasks in its `periodic` module. A task must return quickly (see `time_budget`), must not
depend on the order of the tasks, and must be safe while another scheduler runs it too.
"""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

from django.utils.module_loading import autodiscover_modules

Task = TypeVar("Task", bound=Callable[[], object])
_tasks: list[Callable[[], object]] = []


def register(task: Task) -> Task:
    _tasks.append(task)
    return task


@cache
def load_tasks() -> list[Callable[[], object]]:
    """Import each installed app's `periodic` module, and return the registered tasks."""
    autodiscover_modules("periodic")
    return _tasks
