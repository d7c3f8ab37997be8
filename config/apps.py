from importlib import import_module

from django.apps import AppConfig


class ProjectConfig(AppConfig):
    name = "config"

    def ready(self) -> None:
        # Not in config/__init__.py, as is usual, because `towpath --help` should not wait for Celery.
        import_module("config.celery")
