from importlib import import_module

from django.apps import AppConfig
from django.db.models.signals import post_migrate


class SignInConfig(AppConfig):
    name = "apps.signin"

    def ready(self) -> None:
        import_module("apps.signin.receivers")
        post_migrate.connect(import_module("apps.permissions.append_only").install, sender=self)
