"""`towpath run`."""

import json
import os
import signal
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

import click

from config.cli.tenants import in_tenant

if TYPE_CHECKING:
    from apps.permissions.models import Member
    from apps.runs.models import Run
    from apps.workflows.models import Workflow


json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the run as JSON. Progress goes to standard error."
)


@click.command()
@click.argument("name", metavar="WORKFLOW")
@click.option("--param", "-p", "pairs", multiple=True, metavar="NAME=VALUE", help="A parameter's value.")
@click.option("--from", "start", metavar="VALUE", help="Load a range of cursor values, from this one on.")
@click.option("--before", "end", metavar="VALUE", help="Load a range that ends just before this value.")
@json_option
@in_tenant
def run(
    member: "Member", name: str, pairs: tuple[str, ...], start: str | None, end: str | None, as_json: bool
) -> None:
    """Run a workflow here and now, with no server. Ctrl-C stops it.

    The exit code is 1 unless the run ends in success, warning or no_work.
    """
    from apps.execution.resetting import list_repeats
    from apps.execution.starting import start_range, start_run

    if any("=" not in pair for pair in pairs):
        raise click.BadParameter("Write it as NAME=VALUE.", param_hint="--param")
    parameters = dict(pair.split("=", 1) for pair in pairs)
    workflow = find_workflow(member, name)
    if start is None and end is None:
        started = start_run(member=member, workflow=workflow, parameters=parameters, foreground=True)
    else:
        started = start_range(
            member=member, workflow=workflow, start=start, end=end, parameters=parameters, foreground=True
        )
        for target in list_repeats(workflow, ranged=True):
            click.echo(f"Rows that were loaded before are appended a second time to {target}.", err=True)
    follow(member, started, as_json=as_json)


def follow(member: "Member", started: "Run", *, as_json: bool) -> NoReturn:
    """Carry a foreground run out, showing its progress, and exit as it ended."""
    from apps.execution.foreground import run_in_foreground
    from apps.execution.stopping import stop_run
    from apps.runs.status import ENDED_WELL, Status
    from apps.tenants.errors import Refused
    from config.cli.progress import Progress

    interruption = Interruption()

    with Progress(stderr=as_json) as progress:

        def show(current: "Run") -> None:
            if interruption.happened and current.is_active and current.status != Status.STOPPING:
                progress.say("Stopping and rolling back. Press Ctrl-C again to leave at once.")
                with suppress(Refused):  # It has just ended by itself.
                    stop_run(member=member, run=current)
            progress.show(current)

        ended = run_in_foreground(started, on_progress=show)
    progress.summarise(ended)

    if as_json:
        from apps.runs.serializers import RunSerializer

        click.echo(json.dumps(RunSerializer(ended).data, indent=2))
    sys.exit(0 if ended.status in ENDED_WELL else 1)


class Interruption:
    """Notes Ctrl-C or SIGTERM, where raising could break a transaction. A second one ends the process."""

    def __init__(self) -> None:
        self.happened = False
        signal.signal(signal.SIGINT, self._note)
        signal.signal(signal.SIGTERM, self._note)

    def _note(self, number: int, frame: object) -> None:
        if self.happened:
            # An ordinary exit would wait for the step's thread. Its lease runs out as a dead worker's does.
            os._exit(1)
        self.happened = True


def find_workflow(member: "Member", name: str) -> "Workflow":
    from apps.engine.definition.workflow import suggest
    from apps.workflows.models import Workflow

    workflows = Workflow.objects.restrict(member)
    if found := workflows.filter(name=name).first():
        return found
    mend = suggest(name, list(workflows.values_list("name", flat=True))) or "Save it with `towpath apply`."
    raise click.ClickException(f"There is no workflow named {name} in {member.tenant.slug}. {mend}")
