from collections.abc import Iterable, Sequence

import click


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
