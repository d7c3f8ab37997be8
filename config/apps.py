from importlib import import_module

from django.apps import AppConfig

from config.scratch import claim_scratch_folder


class ProjectConfig(AppConfig):
    name = "config"

    def ready(self) -> None:
        # Not in config/__init__.py, as is usual, because `towpath --help` should not wait for Celery.
        import_module("config.celery")
        # A pool process that is killed is replaced at once, and the new one clears up after it.
        import_module("celery.signals").worker_process_init.connect(claim_scratch_folder)
