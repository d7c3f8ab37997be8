"""`towpath backup`, `restore` and `reconcile`."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import click

from apps.ops.cli.database import open_portal, require_current_tables
from apps.ops.startup import set_up_django


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
def backup(file: Path) -> None:
    """Write the whole site to FILE, or with - to standard output. The site may keep running."""
    is_piped = str(file) == "-"
    if is_piped and sys.stdout.isatty():
        raise click.UsageError("A backup is not text. Name a file, or redirect the output.")
    if not is_piped and file.exists():
        raise click.ClickException(f"{file} exists already. Choose another name.")
    open_portal()
    from apps.ops.backup.create import back_up

    if is_piped:
        manifest = back_up(sys.stdout.buffer)
    else:
        # The file is readable only by its owner, and gets its name once it is complete.
        with tempfile.NamedTemporaryFile(dir=file.parent, prefix=f".{file.name}.") as temporary:
            manifest = back_up(temporary)
            temporary.flush()
            os.fsync(temporary.fileno())
            os.link(temporary.name, file)
    keys = (
        "It holds the keys to the stored secrets, so keep it as safe as they are."
        if manifest.keys
        else "It does not hold TOWPATH_ENCRYPTION_KEYS, which restoring it needs. Keep them too."
    )
    click.echo(f"Backed up {manifest.describe()}. {keys}", err=True)


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option("--moving", is_flag=True, help="The old site was stopped before the backup, for good.")
@click.option("--lose-secrets", is_flag=True, help="Continue even if some secrets cannot be decrypted.")
def restore(file: BinaryIO, moving: bool, lose_secrets: bool) -> None:
    """Restore a backup into an empty site, on SQLite or PostgreSQL. With - it reads standard input."""
    set_up_django()
    from apps.ops import database
    from apps.ops.backup.restore import restore

    with ExitStack() as stack:
        if not file.seekable():
            piped, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(piped, file)
        stack.enter_context(database.migration_lock())
        _print_lines(restore(file, moving=moving, lose_secrets=lose_secrets))
    if not moving:
        _refresh_watermarks()


@click.command()
@click.option("--moving", is_flag=True, help="The old site was stopped before the copy, for good.")
def reconcile(moving: bool) -> None:
    """Make the portal's database safe to start on, after another tool has copied or restored it."""
    require_current_tables()
    from apps.execution.restores.reconcile import accept_move, reconcile

    if moving:
        accept_move()
        click.echo("The site continues from where it stopped. Never start the old one again.")
    else:
        _print_lines(reconcile())
        _refresh_watermarks()


def _refresh_watermarks() -> None:
    from apps.execution.restores.reconcile import ADVICE
    from apps.execution.restores.strays import adopt_strays
    from apps.execution.restores.watermarks import refresh_watermarks

    _print_lines(adopt_strays())
    _print_lines(refresh_watermarks())
    click.echo(ADVICE)


def _print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        click.echo(line)
