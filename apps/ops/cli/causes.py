"""`towpath cause`: failures grouped by cause across all tenants, and restarting a group."""

import json
from typing import TYPE_CHECKING

import click

from apps.ops.cli.database import open_portal
from apps.ops.cli.output import print_table

if TYPE_CHECKING:
    from apps.health.causes import Cause

cause_argument = click.argument("cause_id", metavar="CAUSE")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group()
def cause() -> None:
    """Group all tenants' failures by cause, and restart them together."""


@cause.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the causes of the failing workflows, the most widespread first."""
    open_portal()
    from apps.core.formats import show_controls
    from apps.health.causes import list_causes

    causes = list_causes()
    if as_json:
        click.echo(json.dumps([one.describe() for one in causes], indent=2))
        return
    rows = [(one.id, one.tenant_count, len(one.failures), show_controls(one.summary)) for one in causes]
    print_table(("Cause", "Tenants", "Runs", "What failed"), rows, empty="No run is failing.")


@cause.command()
@cause_argument
def show(cause_id: str) -> None:
    """List the runs that failed for one cause, each with its own error."""
    found = _find(cause_id)
    from apps.core.formats import show_controls

    rows = [
        (one.tenant_slug, one.workflow_name, one.run_id or "", show_controls(one.error.partition("\n")[0]))
        for one in found.failures
    ]
    print_table(("Tenant", "Workflow", "Run", "Error"), rows)


@cause.command()
@cause_argument
@click.option("--newest", is_flag=True, help="Use each workflow's newest definition, not each run's own.")
@click.option("--yes", is_flag=True, help="Do not ask.")
@json_option
def restart(cause_id: str, newest: bool, yes: bool, as_json: bool) -> None:
    """Restart the runs that failed for one cause, on the workers. The exit code is 1 if any is refused."""
    found = _find(cause_id)
    from apps.core.formats import show_controls
    from apps.health.restart_cause import make_confirmation, restart_batch
    from apps.permissions.members import command_line_member

    if not found.is_restartable:
        raise click.ClickException(found.refusal)
    if not yes:
        click.echo(show_controls(found), err=True)
        click.confirm(f"Restart {_count(len(found.failures))}?", abort=True, err=True)
    confirmation, outcomes = make_confirmation(found), []
    while confirmation:
        batch = restart_batch(confirmation=confirmation, find_actor=command_line_member, newest=newest)
        confirmation = batch.confirmation
        outcomes += batch.outcomes
    refused = [one for one in outcomes if one.refusal]
    if as_json:
        click.echo(json.dumps({"results": [one.describe("id") for one in outcomes]}, indent=2))
    else:
        click.echo(f"Restarted {_count(len(outcomes) - len(refused))}. The workers take them from here.")
        for one in refused:
            place = f" in {one.record.tenant.slug}" if one.record else ""
            click.echo(show_controls(f"Run {one.key}{place} was left as it is. {one.refusal}"), err=True)
    if refused:
        raise SystemExit(1)


def _find(cause_id: str) -> "Cause":
    open_portal()
    from apps.health.causes import find_cause

    if found := find_cause(cause_id):
        return found
    raise click.ClickException(f"No workflow is failing for the cause {cause_id}. See `towpath cause list`.")


def _count(runs: int) -> str:
    return f"{runs:,} run{'s' * (runs != 1)}"
