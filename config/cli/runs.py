"""`towpath run`, `stop` and `restart`."""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, NoReturn

import click

from config.cli.tenants import in_tenant

if TYPE_CHECKING:
    from apps.permissions.models import Member
    from apps.runs.models import Run
    from apps.workflows.models import Workflow

STOP_PATIENCE_SECONDS = 120

run_argument = click.argument("run_id", metavar="RUN", type=click.IntRange(1, 2**63 - 1))
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the run as JSON. Progress goes to standard error."
)


@click.command()
@click.argument("name", metavar="WORKFLOW")
@click.option("--param", "-p", "pairs", multiple=True, metavar="NAME=VALUE", help="A parameter's value.")
@click.option("--from", "start", metavar="VALUE", help="Load a range of cursor values, from this one on.")
@click.option("--before", "end", metavar="VALUE", help="Load a range that ends just before this value.")
@click.option("--test", is_flag=True, help="Run and report, then roll each step back.")
@click.option("--step", default="", metavar="STEP", help="Run only this step.")
@click.option(
    "--to-step", default="", metavar="STEP", help="With --step, go on up to and including this one."
)
@click.option("--date", "day", type=click.DateTime(["%Y-%m-%d"]), help="The day that the run is for.")
@json_option
@in_tenant
def run(
    member: "Member",
    name: str,
    pairs: tuple[str, ...],
    start: str | None,
    end: str | None,
    test: bool,
    step: str,
    to_step: str,
    day: datetime | None,
    as_json: bool,
) -> None:
    """Run a workflow here and now, with no server. Ctrl-C stops it.

    The exit code is 1 unless the run ends in success, warning or no_work.
    """
    from apps.execution.resetting import list_repeats
    from apps.execution.starting import start_range, start_run
    from apps.runs.models import Scope

    if any("=" not in pair for pair in pairs):
        raise click.BadParameter("Write it as NAME=VALUE.", param_hint="--param")
    parameters = dict(pair.split("=", 1) for pair in pairs)
    workflow = find_workflow(member, name)
    if start is None and end is None:
        started = start_run(
            member=member,
            workflow=workflow,
            parameters=parameters,
            foreground=True,
            scope=Scope.TEST if test else Scope.WORKFLOW,
            first_step=step,
            last_step=to_step,
            for_date=day.date() if day else None,
        )
    elif test or step or to_step or day:
        raise click.UsageError("--from and --before cannot be combined with --test, --step or --date.")
    else:
        started = start_range(
            member=member, workflow=workflow, start=start, end=end, parameters=parameters, foreground=True
        )
        for target in list_repeats(workflow, ranged=True):
            click.echo(f"Rows that were loaded before are appended a second time to {target}.", err=True)
    follow(member, started, as_json=as_json)


@click.command()
@run_argument
@click.option("--wait/--no-wait", default=True, help="Return only once the run has ended.")
@in_tenant
def stop(member: "Member", run_id: int, wait: bool) -> None:
    """Stop a run, wherever it is running. Its running steps are rolled back."""
    from apps.execution.stopping import stop_run

    stopped = stop_run(member=member, run=find_run(member, run_id))
    deadline = time.monotonic() + STOP_PATIENCE_SECONDS
    while wait and stopped.is_active:
        if time.monotonic() > deadline:
            raise click.ClickException(
                f"Run {run_id} is still stopping. Check that a worker and the clock run."
            )
        time.sleep(0.1)
        stopped.refresh_from_db()
    click.echo(f"Run {run_id} of {stopped.workflow}: {stopped.get_status_display()}")


@click.command()
@run_argument
@click.option("--node", "path", metavar="PATH", help="Restart from this node, not from the failures.")
@click.option("--newest", is_flag=True, help="Use the workflow's newest definition, not the run's own.")
@click.option("--yes", is_flag=True, help="Do not ask, even if work may be done twice.")
@json_option
@in_tenant
def restart(member: "Member", run_id: int, path: str | None, newest: bool, yes: bool, as_json: bool) -> None:
    """Carry on with a run that has ended, here and now. The exit code is as for `run`."""
    from apps.execution.foresight import foresee_restart
    from apps.execution.restarting import explain_no_restart, restart_run

    ended = find_run(member, run_id)
    node = ended.nodes.filter(path=path, is_current=True).last() if path else None
    if path and node is None:
        raise click.ClickException(f"Run {run_id} has no node {path}. Give the path that its log shows.")
    if refusal := explain_no_restart(member, ended, node):
        raise click.ClickException(refusal)
    if warnings := foresee_restart(ended, node, member=member).warnings:
        click.echo("\n".join(warnings), err=True)
        if not yes:
            click.confirm("Restart?", abort=True, err=True)
    restarted = restart_run(member=member, run=ended, node=node, newest=newest, foreground=True)
    follow(member, restarted, as_json=as_json, since=ended.finished_at)


def follow(member: "Member", started: "Run", *, as_json: bool, since: datetime | None = None) -> NoReturn:
    """Carry a foreground run out, showing its progress, and exit as it ended."""
    from apps.execution.foreground import run_in_foreground
    from apps.execution.stopping import stop_run
    from apps.runs.status import ENDED_WELL, Status
    from apps.tenants.errors import Refused
    from config.cli.progress import Progress

    interruption = Interruption()

    with Progress(stderr=as_json, since=since) as progress:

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


def find_run(member: "Member", run_id: int) -> "Run":
    from apps.runs.models import Run

    if found := Run.objects.restrict(member).filter(pk=run_id).first():
        return found
    raise click.ClickException(f"There is no run {run_id} in {member.tenant.slug}.")


def find_workflow(member: "Member", name: str) -> "Workflow":
    from apps.engine.definition.base import suggest
    from apps.workflows.models import Workflow

    workflows = Workflow.objects.restrict(member)
    if found := workflows.filter(name=name).first():
        return found
    mend = suggest(name, list(workflows.values_list("name", flat=True))) or "Save it with `towpath apply`."
    raise click.ClickException(f"There is no workflow named {name} in {member.tenant.slug}. {mend}")
