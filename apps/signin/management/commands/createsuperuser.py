from typing import Any

from django.contrib.auth.management.commands import createsuperuser
from django.contrib.auth.models import User
from django.core.management import CommandError
from django.db.models.signals import pre_save

from apps.core.errors import Invalid
from apps.permissions.unique_accounts import refuse_duplicate


def _check(instance: User, **signal: Any) -> None:
    try:
        refuse_duplicate(instance)
    except Invalid as error:
        raise CommandError(str(error)) from None


class Command(createsuperuser.Command):
    """Django's createsuperuser, which refuses another account's username or address."""

    def handle(self, *args: Any, **options: Any) -> Any:
        # The command has no hook between its prompts and the save.
        pre_save.connect(_check, sender=User)
        try:
            return super().handle(*args, **options)
        finally:
            pre_save.disconnect(_check, sender=User)
