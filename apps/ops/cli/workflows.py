"""`towpath workflow`."""

from typing import TYPE_CHECKING

import click

from apps.ops.cli.apply import explain_watermarks_option, watermarks_option
from apps.ops.cli.lookups import find_workflow
from apps.ops.cli.output import print_table
from apps.ops.cli.slots import release_slots
from apps.ops.cli.tenants import in_tenant

if TYPE_CHECKING:
    from apps.permissions.models import Member


@click.group()
def workflow() -> None:
    """List, archive and restore workflows, and compare their versions."""


@workflow.command("list")
@in_tenant
def list_workflows(member: "Member") -> None:
    """List a tenant's workflows, each with the status of its last run."""
    from apps.runs.latest import find_latest_runs
    from apps.workflows.models import Workflow

    workflows = list(Workflow.objects.restrict(member).select_related("version"))
    latest = find_latest_runs(member, workflows)
    rows = [
        (
            one.name,
            one.type_id,
            one.version or "-",
            "archived"
            if one.archived_at
            else run.display_status
            if (run := latest[one.pk].run)
            else "never run",
        )
        for one in workflows
    ]
    print_table(
        ("Name", "Type", "Version", "Last status"), rows, empty="No workflows yet. Try `towpath apply`."
    )


@workflow.command()
@click.argument("name")
@in_tenant
def links(member: "Member", name: str) -> None:
    """Show what a workflow waits for, and which workflows wait for it."""
    from apps.execution.triggers.after.links import Links

    found, known = find_workflow(member, name), Links(member)
    inputs = known.list_inputs(found)
    rows = [(one.label, one.state.label, one.run or "", ", ".join(one.written_by)) for one in inputs]
    print_table(("Starts after", "State", "Run", "Written by"), rows, empty=f"{name} waits for nothing.")
    if inputs:
        click.echo(known.summarise(found, inputs))
    if started := [(one.workflow, one.table or "") for one in known.list_started(found)]:
        click.echo()
        print_table(("Starts", "Through"), started)
    for warning in filter(None, (one.warning for one in inputs)):
        click.echo(warning, err=True)


@workflow.command()
@click.argument("name")
@in_tenant
def archive(member: "Member", name: str) -> None:
    """Take a workflow out of use. It keeps its history and watermarks."""
    from apps.cdc.services import describe_release
    from apps.workflows.archive import archive_workflow

    found = find_workflow(member, name)
    for sentence in describe_release(found):
        click.echo(sentence, err=True)
    archive_workflow(member=member, workflow=found)
    release_slots(member.tenant_id)
    click.echo(f"Archived {name}.")


@workflow.command()
@click.argument("name")
@click.option(
    "--version", "number", type=click.IntRange(1, 2**31 - 1), help="Save this version as the newest."
)
@watermarks_option
@in_tenant
def restore(member: "Member", name: str, number: int | None, watermarks: str | None) -> None:
    """Restore an archived workflow, or an earlier version."""
    from apps.workflows.archive import restore_workflow
    from apps.workflows.services import apply_workflow

    found = find_workflow(member, name)
    if number is None:
        restore_workflow(member=member, workflow=found)
    elif version := found.versions.filter(number=number).first():
        with explain_watermarks_option():
            apply_workflow(member=member, source=version.source, workflow=found, watermarks=watermarks or "")
    else:
        raise click.ClickException(f"{name} has no version {number}. See `towpath workflow versions`.")
    release_slots(member.tenant_id)
    click.echo(f"Restored {name}.")


@workflow.command()
@click.argument("name")
@click.option("--limit", default=10, type=click.IntRange(1, 1000), help="How many to show.")
@in_tenant
def versions(member: "Member", name: str, limit: int) -> None:
    """Show what each version changed, newest first."""
    from apps.workflows.diff import list_changes

    for new, difference in list_changes(list(find_workflow(member, name).saved_versions[:limit])):
        click.echo(f"{new}, {new.created_at:%Y-%m-%d %H:%M} UTC, {new.created_by}\n{difference}\n")
