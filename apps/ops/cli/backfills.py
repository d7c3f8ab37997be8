"""`towpath backfill` and `towpath calendar`."""

import json
import re
import sys
import time
from collections import Counter
from contextlib import suppress
from datetime import date, datetime
from typing import TYPE_CHECKING, Any

import click

from apps.ops.cli.foreground import Interruption
from apps.ops.cli.lookups import find_workflow
from apps.ops.cli.output import print_table
from apps.ops.cli.runs import STOP_TIMEOUT_SECONDS, parameters_option
from apps.ops.cli.tenants import in_tenant

if TYPE_CHECKING:
    from apps.execution.backfills.progress import Day
    from apps.permissions.models import Member
    from apps.runs.backfills import Backfill
    from apps.workflows.models import Workflow

REPORT_SECONDS = 0.5
ACTIONS = ("retry", "resume", "stop", "show")


def _keep_date(context: click.Context, option: click.Parameter, given: datetime | None) -> date | None:
    return given.date() if given else None


DATE: dict[str, Any] = {"type": click.DateTime(["%Y-%m-%d"]), "metavar": "DATE", "callback": _keep_date}
from_option = click.option("--from", "first", help="The first day, such as 2024-03-01.", **DATE)
to_option = click.option("--to", "last", help="The last day, which is included.", **DATE)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.command()
@click.argument("name", metavar="WORKFLOW")
@from_option
@to_option
@click.option("--parallel", default=1, metavar="N", help="How many days may run at once.")
@parameters_option
@click.option("--missing", is_flag=True, help="Skip loaded days, even if loading them again is harmless.")
@click.option("--reload", is_flag=True, help="Run loaded days again, even if that doubles their rows.")
@click.option("--every-day", is_flag=True, help="Include the days on which the schedule does not run.")
@click.option("--stop-on-error", is_flag=True, help="Begin no day after one has failed.")
@click.option("--dry-run", is_flag=True, help="Only say what it would do.")
@click.option("--queue", is_flag=True, help="Leave the days to the workers, and return at once.")
@click.option("--retry", is_flag=True, help="Try a back-fill's failed days again.")
@click.option("--resume", is_flag=True, help="Run a back-fill's failed and stopped days.")
@click.option("--stop", is_flag=True, help="Stop a back-fill, wherever it is running.")
@click.option("--show", is_flag=True, help="Show a back-fill's days.")
@click.option(
    "--id",
    "number",
    type=click.IntRange(1, 2**63 - 1),
    metavar="ID",
    help="The back-fill to retry, resume, stop or show. By default, the workflow's newest.",
)
@json_option
@in_tenant
def backfill(member: "Member", name: str, *, queue: bool, as_json: bool, **given: Any) -> None:
    """Run a workflow once for each day of a range, in the foreground, with no server. Ctrl-C stops it.

    The exit code is 1 if a day failed or was stopped.
    """
    from apps.execution.backfills.service import retry_backfill

    workflow, interruption = find_workflow(member, name), Interruption()
    match [action for action in ACTIONS if given[action]]:
        case []:
            chosen = _start(member, workflow, given, foreground=not queue, as_json=as_json)
        case ["retry" | "resume"]:
            chosen = _find(member, workflow, given)
            chosen = retry_backfill(
                member=member, backfill=chosen, resume=given["resume"], foreground=not queue
            )
        case ["stop"]:
            _stop(member, _find(member, workflow, given), interruption, as_json=as_json)
            return
        case ["show"]:
            _report(member, _find(member, workflow, given), as_json=as_json, with_days=True)
            return
        case _:
            raise click.UsageError("Give only one of --retry, --resume, --stop and --show.")
    if not queue:
        _follow(member, chosen, interruption, stderr=as_json)
    status = _report(member, chosen, as_json=as_json)
    sys.exit(0 if status in ("success", "warning") or chosen.is_active else 1)


@click.command()
@click.argument("name", metavar="WORKFLOW")
@from_option
@to_option
@json_option
@in_tenant
def calendar(member: "Member", name: str, first: date | None, last: date | None, as_json: bool) -> None:
    """Show which days a workflow has loaded, and which failed or are missing. By default, the last 31."""
    from apps.execution.backfills.calendar import read_calendar
    from apps.execution.backfills.progress import summarise
    from apps.runs.api.backfills import CalendarSerializer

    days = read_calendar(member, find_workflow(member, name), first, last)
    if as_json:
        click.echo(json.dumps(CalendarSerializer({"days": days}).data, indent=2))
    else:
        _print_days(days)
        click.echo(summarise(Counter(day.status for day in days)) or "No day was due.")


def _start(
    member: "Member", workflow: "Workflow", given: dict[str, Any], *, foreground: bool, as_json: bool
) -> "Backfill":
    from apps.execution.backfills.service import Options, count_days, plan_backfill, start_backfill
    from apps.runs.api.backfills import BackfillPlanSerializer

    if given["number"]:
        raise click.UsageError("--id goes with --retry, --resume, --stop or --show.")
    if not (given["first"] and given["last"]):
        raise click.UsageError("Give the range with --from and --to. Both days are included.")
    if given["missing"] and given["reload"]:
        raise click.UsageError("Give either --missing or --reload.")
    options = Options(
        first_day=given["first"],
        last_day=given["last"],
        reload=True if given["reload"] else False if given["missing"] else None,
        **{key: given[key] for key in ("parallel", "stop_on_error", "every_day", "parameters")},
    )
    plan = plan_backfill(member=member, workflow=workflow, options=options)
    for line in (
        f"{count_days(plan.to_run)} to run.",
        *plan.notes,
        *(f"Warning: {one}" for one in plan.warnings),
    ):
        click.echo(line, err=as_json)
    if given["dry_run"]:
        if as_json:
            click.echo(json.dumps(BackfillPlanSerializer(plan).data, indent=2))
        sys.exit(0)
    return start_backfill(member=member, workflow=workflow, options=options, foreground=foreground)


def _find(member: "Member", workflow: "Workflow", given: dict[str, Any]) -> "Backfill":
    from apps.execution.backfills.progress import find_backfills

    changes = ("parameters", "missing", "reload", "every_day", "stop_on_error", "dry_run")
    if given["parallel"] != 1 or any(given[key] for key in changes):
        raise click.UsageError(
            "A back-fill keeps the options that it began with. To change them, start another."
        )
    wanted = {"pk": given["number"], "first_day": given["first"], "last_day": given["last"]}
    backfills = find_backfills(member).filter(workflow=workflow)
    if found := backfills.filter(**{key: value for key, value in wanted.items() if value}).first():
        return found
    raise click.ClickException(f"{workflow} has no {'such ' * any(wanted.values())}back-fill.")


def _stop(member: "Member", chosen: "Backfill", interruption: Interruption, *, as_json: bool) -> None:
    from apps.execution.backfills.advance import try_to_advance
    from apps.execution.backfills.service import stop_backfill

    chosen, deadline = stop_backfill(member=member, backfill=chosen), time.monotonic() + STOP_TIMEOUT_SECONDS
    while chosen.is_active:
        if time.monotonic() > deadline or interruption.happened:
            raise click.ClickException(
                f"{chosen} is still stopping. Check that a worker and the scheduler are running."
            )
        time.sleep(REPORT_SECONDS)
        try_to_advance(chosen.tenant_id, chosen.workflow_id)
        chosen.refresh_from_db()
    _report(member, chosen, as_json=as_json)


def _follow(member: "Member", chosen: "Backfill", interruption: Interruption, *, stderr: bool) -> None:
    """Execute the back-fill, and print a line for each day that ends."""
    from apps.core.errors import Refused
    from apps.execution.backfills.foreground import attend
    from apps.execution.backfills.progress import DayStatus, explain_wait, list_days
    from apps.execution.backfills.service import stop_backfill

    unended = (DayStatus.PENDING, DayStatus.RUNNING)
    awaited = {day.date for day in list_days(member, chosen) if day.status in unended}
    reported_at, cause, is_stopping = 0.0, "", False

    def report(current: "Backfill") -> None:
        nonlocal reported_at, cause, is_stopping
        if interruption.happened and not is_stopping:
            is_stopping = True
            click.echo("Stopping and rolling back. Press Ctrl-C again to leave at once.", err=stderr)
            with suppress(Refused):  # It has just ended by itself.
                stop_backfill(member=member, backfill=current)
        if current.is_active and time.monotonic() - reported_at < REPORT_SECONDS:
            return
        reported_at = time.monotonic()
        for day in list_days(member, current):
            has_news = day.run_id or day.status != DayStatus.STOPPED
            if day.date in awaited and day.status not in unended and has_news:
                awaited.remove(day.date)
                click.echo("  ".join(filter(None, _describe(day, "run "))), err=stderr)
        wait = explain_wait(member, current)
        # Day after day may wait for the same thing.
        if wait and (now_cause := re.sub(r"^Run \d+: ", "", wait)) != cause:
            cause = now_cause
            click.echo(wait, err=stderr)

    attend(chosen, on_progress=report)


def _report(member: "Member", chosen: "Backfill", *, as_json: bool, with_days: bool = False) -> str:
    """Print how the back-fill stands, and return its status."""
    from apps.execution.backfills.progress import DayStatus, list_days, read_progress
    from apps.runs.api.backfills import serialize_backfill

    [progress] = read_progress([chosen])
    if as_json:
        click.echo(json.dumps(serialize_backfill(member, chosen), indent=2))
        return progress.status
    if with_days:
        _print_days(list_days(member, chosen))
    click.echo(
        f"{chosen} of {chosen.workflow}: {progress.status.label}. {progress.summary}. {chosen.error}".strip()
    )
    if not chosen.is_active and progress.status in ("failed", "cancelled", "error"):
        flag = "--resume" if progress.counts[DayStatus.STOPPED] else "--retry"
        command = f"towpath backfill {chosen.workflow} --tenant {member.tenant.slug} {flag} --id {chosen.pk}"
        click.echo(f"To finish it: {command}")
    return progress.status


def _print_days(days: list["Day"]) -> None:
    print_table(("Date", "Status", "Run", "Note"), map(_describe, days))


def _describe(day: "Day", prefix: str = "") -> tuple[str, ...]:
    run = f"{prefix}{day.run_id}" if day.run_id else ""
    return str(day.date), day.status.value, run, day.note.partition("\n")[0]
