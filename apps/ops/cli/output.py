"""Print tables, and the messages of long-running commands."""

from collections.abc import Iterable, Sequence

import click

from config import logs

# The commands that a service manager runs. Their output is part of their log.
SERVICES = ("up", "web", "worker", "beat", "migrate", "agent")


def announce(message: str, *, bold: bool = False) -> None:
    if logs.is_json():
        logs.write_json(message.strip())
    else:
        click.secho(message, bold=bold or None)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, empty: str = "") -> None:
    """Print one row a line, never wrapped or cut, so that grep and copying work."""
    lines = [[str(cell) for cell in row] for row in (headings, *rows)]
    if len(lines) == 1:
        click.echo(empty, err=True)
        return
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        text = "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        click.secho(text.rstrip(), bold=number == 0)
