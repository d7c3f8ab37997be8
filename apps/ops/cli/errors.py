"""Report errors that a user can fix as a message and exit code 1. A bug keeps its traceback."""

import logging
from typing import Any

import click

from apps.ops.cli.output import SERVICES
from config import logs


class PlainErrors(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return self._invoke_plainly(ctx)
        except click.ClickException as error:
            if not (logs.is_json() and ctx.invoked_subcommand in SERVICES):
                raise
            logs.write_json(error.format_message(), logging.ERROR)
            ctx.exit(error.exit_code)

    def _invoke_plainly(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except Exception as error:
            if message := _explain(error):
                raise click.ClickException(message) from error
            raise


def _explain(error: Exception) -> str | None:
    from django.core.exceptions import ImproperlyConfigured, PermissionDenied, ValidationError
    from django.db import OperationalError

    from apps.core.errors import Refused
    from apps.ops.supervisor.supervisor import ChildEnded

    match error:
        case Refused() | PermissionDenied() | ImproperlyConfigured() | ChildEnded():
            return str(error)
        case ValidationError():
            return " ".join(error.messages)
        case OperationalError():
            return f"Towpath cannot use its database. Check DATABASE_URL and TOWPATH_HOME.\n{error}"
        case OSError(filename=str() as path):
            return f"Cannot use {path}: {error.strerror}."
    return None
