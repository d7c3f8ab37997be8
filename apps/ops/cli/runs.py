"""`towpath run`, `runs`, `stop` and `restart`."""

import time
from datetime import datetime
from typing import TYPE_CHECKING

import click

from apps.ops.cli.foreground import follow, json_option
from apps.ops.cli.lookups import find_run, find_workflow
from apps.ops.cli.output import print_table
from apps.ops.cli.tenants import in_tenant

if TYPE_CHECKING:
    from apps.permissions.models import Member

STOP_TIMEOUT_SECONDS = 120

run_argument = click.argument("run_id", metavar="RUN", type=click.IntRange(1, 2**63 - 1))


def _read_pairs(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    if any("=" not in pair for pair in pairs):
        raise click.BadParameter("Write it as NAME=VALUE.", param_hint="--param")
    return dict(pair.split("=", 1) for pair in pairs)


parameters_option = click.option(
    "--param",
    "-p",
    "parameters",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_read_pairs,
    help="A parameter's value.",
)


@click.command()
@click.argument("name", metavar="WORKFLOW")
@parameters_option
@click.option("--from", "start", metavar="VALUE", help="Load a range of cursor values, from this one on.")
@click.option("--before", "end", metavar="VALUE", help="Load a range that ends just before this value.")
@click.option("--yes", is_flag=True, help="Do not ask before a range repeats rows.")
@click.option("--test", is_flag=True, help="Run and report, then roll each step back.")
@click.option("--step", default="", metavar="STEP", help="Run only this step.")
@click.option("--to-step", default="", metavar="STEP", help="Run up to this step, from --step or the first.")
@click.option("--date", "day", type=click.DateTime(["%Y-%m-%d"]), help="The day that the run is for.")
@json_option
@in_tenant
def run(
    member: "Member",
    name: str,
    parameters: dict[str, str],
    start: str | None,
    end: str | None,
    yes: bool,
    test: bool,
    step: str,
    to_step: str,
    day: datetime | None,
    as_json: bool,
) -> None:
    """Run a workflow in the foreground, with no server. Ctrl-C stops it.

    The exit code is 1 unless the run ends in success, warning or no_work.
    """
    from apps.execution.actions.set_range import check_range, start_range, warn_of_repeats
    from apps.execution.actions.start import start_run
    from apps.runs.models import Scope
    from apps.workflows.confirmations import fingerprint_workflow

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
        shown = "" if yes else fingerprint_workflow(workflow)
        check_range(member, workflow, parameters, start=start, end=end)
        if warning := warn_of_repeats(member, workflow):
            click.echo(warning, err=True)
            if not yes:
                click.confirm("Continue?", abort=True, err=True)
        started = start_range(
            member=member,
            workflow=workflow,
            start=start,
            end=end,
            parameters=parameters,
            foreground=True,
            confirmation=shown,
            is_checked=True,
        )
    follow(member, started, as_json=as_json)


@click.command("runs")
@click.option("--workflow", "name", metavar="NAME", help="Only runs of this workflow, routine ones included.")
@click.option("--status", help="Only runs with this status, such as failed or running.")
@click.option("--limit", default=20, type=click.IntRange(1, 1000), help="How many to show.")
@in_tenant
def list_runs(member: "Member", name: str | None, status: str | None, limit: int) -> None:
    """List a tenant's runs, newest first."""
    from apps.execution.wait_reasons import attach_waits
    from apps.nodes.nested_workflows import reveal_errors
    from apps.runs.figures import match_display_status
    from apps.runs.models import Run
    from apps.runs.status import LABELS

    runs = Run.objects.restrict(member).history()
    runs = runs.filter(workflow=find_workflow(member, name)) if name else runs.filter(is_routine=False)
    if status:
        if status.lower() not in LABELS:
            raise click.BadParameter(f"Give one of {', '.join(LABELS)}.", param_hint="--status")
        runs = runs.filter(match_display_status([status.lower()]))
    reveal_errors(member, listed := list(runs[:limit]))
    attach_waits(member, listed)
    rows = [
        (
            one.pk,
            one.workflow_name,
            one.scope,
            one.display_status,
            f"{(one.started_at or one.queued_at).astimezone(member.tenant.zone):%Y-%m-%d %H:%M:%S}",
            one.records.loaded,
            one.error.partition("\n")[0] or "".join(map(str, one.wait_reasons[:1])),
        )
        for one in listed
    ]
    print_table(
        ("Run", "Workflow", "Scope", "Status", "Started", "Loaded", "Error or wait"),
        rows,
        empty="No runs found.",
    )


@click.command()
@run_argument
@click.option("--wait/--no-wait", default=True, help="Return only once the run has ended.")
@in_tenant
def stop(member: "Member", run_id: int, wait: bool) -> None:
    """Stop a run, wherever it is running. Its running steps are rolled back."""
    from apps.execution.actions.stop import stop_run

    stopped = stop_run(member=member, run=find_run(member, run_id))
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    while wait and stopped.is_active:
        if time.monotonic() > deadline:
            raise click.ClickException(
                f"Run {run_id} is still stopping. Check that a worker and the scheduler are running."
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
    """Restart a run that has ended, in the foreground. The exit code is as for `run`."""
    from apps.execution.actions.restart.preview import preview_restart
    from apps.execution.actions.restart.service import RESTART, restart_run

    ended = find_run(member, run_id)
    shown = "" if yes else RESTART.fingerprint(ended)
    node = ended.nodes.filter(path=path, is_current=True).last() if path else None
    if path and node is None:
        raise click.ClickException(f"Run {run_id} has no node {path}. Give the path that its log shows.")
    if refusal := RESTART.explain_refusal(member, ended, node=node):
        raise click.ClickException(refusal)
    if not newest and not ended.system_steps and ended.version != (present := ended.workflow.version):
        click.echo(f"This restarts {ended.version}. Add --newest to use {present}, the newest.", err=True)
    if warnings := preview_restart(ended, node, member=member).warnings:
        click.echo("\n".join(warnings), err=True)
        if not yes:
            click.confirm("Restart?", abort=True, err=True)
    restarted = restart_run(
        member=member, run=ended, node=node, newest=newest, foreground=True, confirmation=shown
    )
    follow(member, restarted, as_json=as_json, since=ended.finished_at)
