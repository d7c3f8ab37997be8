"""`towpath migrate` and `towpath manage`, and the database set-up that other commands share."""

import click

from apps.ops.cli.output import announce
from apps.ops.startup import set_up_django


def open_portal() -> None:
    """Make the portal's database ready for a command."""
    require_current_tables()
    from apps.execution.restores.detection import check_for_restore

    check_for_restore()


def require_current_tables() -> None:
    """Migrate an embedded database. Refuse any other that has pending migrations."""
    set_up_django()
    from apps.ops import database

    if database.is_embedded():
        database.migrate()
    elif database.count_pending_migrations():
        raise click.ClickException("The database is not up to date. Run `towpath migrate` first.")


@click.command()
def migrate() -> None:
    """Create or update the portal's tables."""
    set_up_django()
    from apps.ops import database

    count = database.migrate()
    announce(f"Migrations applied: {count}." if count else "The database is up to date.")


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def manage(arguments: tuple[str, ...]) -> None:
    """Run one of Django's own commands, such as changepassword."""
    set_up_django()
    from django.core.management import execute_from_command_line

    from apps.ops import database

    if database.is_embedded():
        database.migrate()
    execute_from_command_line(["towpath manage", *arguments])
