import getpass
from typing import Any

from django.contrib.auth.management.commands import changepassword
from django.contrib.auth.models import User

from apps.permissions.users import finish_password_change


class Command(changepassword.Command):
    """Django's changepassword, which also lifts a lockout and goes into the audit trail."""

    def handle(self, *args: Any, **options: Any) -> Any:
        result = super().handle(*args, **options)
        user = User.objects.get(username=options["username"] or getpass.getuser())
        finish_password_change(by=None, user=user)
        return result
