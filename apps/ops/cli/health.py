"""`towpath health`, for a container's or a service manager's health check."""

import socket
from http.client import HTTPConnection, HTTPException

import click

from apps.ops.startup import set_up_django

TIMEOUT_SECONDS = 5


@click.command()
@click.argument("process", type=click.Choice(["web", "worker", "beat"]))
@click.option("--port", default=8000, type=click.IntRange(1, 65535), help="The port that `web` listens on.")
def health(process: str, port: int) -> None:
    """Exit with 0 if this machine runs the named process, and that process reaches the database."""
    if process == "web":
        _check_web(port)
    else:
        _check_heartbeat(process)
    click.echo("Healthy.")


def _check_web(port: int) -> None:
    site = HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)
    try:
        site.request("GET", "/healthz")
        status = site.getresponse().status
    except (OSError, HTTPException) as error:
        raise click.ClickException(f"The web site does not answer on port {port}: {error}.") from None
    if status != 200:
        raise click.ClickException(f"/healthz answered with status {status}.")


def _check_heartbeat(process: str) -> None:
    set_up_django()
    from apps.execution.agents import LOST_AFTER, find_living
    from apps.execution.models import ProcessHeartbeat
    from apps.ops import database

    kind = ProcessHeartbeat.Kind.WORKER if process == "worker" else ProcessHeartbeat.Kind.SCHEDULER
    if (
        not database.has_table(ProcessHeartbeat)
        or not find_living(kind).filter(host=socket.gethostname()).exists()
    ):
        raise click.ClickException(
            f"No {kind.label.lower()} on this machine has reported for {LOST_AFTER.seconds} seconds."
        )
