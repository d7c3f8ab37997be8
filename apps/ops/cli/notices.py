"""What the commands that a service manager runs have to say. It is part of their log."""

import click

from config import logs

SERVICES = ("up", "web", "worker", "beat", "migrate")


def announce(message: str, *, bold: bool = False) -> None:
    if logs.is_json():
        logs.write_json(message.strip())
    else:
        click.secho(message, bold=bold or None)
