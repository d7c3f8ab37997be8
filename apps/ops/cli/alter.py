"""`towpath alter`."""

import json
from typing import TYPE_CHECKING

import click

from apps.ops.cli.foreground import follow, json_option
from apps.ops.cli.lookups import find_workflow
from apps.ops.cli.tenants import in_tenant

if TYPE_CHECKING:
    from apps.permissions.models import Member


@click.command()
@click.argument("name", metavar="WORKFLOW")
@click.argument("table")
@click.argument("operation", type=click.Choice(["add", "rename", "retype", "drop-not-null", "drop"]))
@click.argument("column")
@click.option("--new-name", metavar="NAME", help="For rename.")
@click.option("--type", "type_", metavar="TYPE", help="For add and retype, such as text or decimal(12,2).")
@click.option("--connection", default="", metavar="NAME", help="The table's, if several have such a table.")
@click.option("--when-free", is_flag=True, help="If the table is busy, wait for it.")
@click.option("--dry-run", is_flag=True, help="Only say which steps need the column.")
@click.option("--yes", is_flag=True, help="Do not ask before a drop, or if steps need the column.")
@json_option
@in_tenant
def alter(
    member: "Member",
    name: str,
    table: str,
    operation: str,
    column: str,
    new_name: str | None,
    type_: str | None,
    connection: str,
    when_free: bool,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Change a column of a table that a workflow writes."""
    from apps.execution.actions.alter_table import (
        TableBusy,
        alter_table,
        find_table,
        list_warnings,
        read_change,
    )
    from apps.workflows.confirmations import fingerprint_workflow

    workflow = find_workflow(member, name)
    shown = fingerprint_workflow(workflow)
    connection, table = find_table(workflow, table, connection)
    given = {"operation": operation.replace("-", "_"), "column": column, "new_name": new_name, "type": type_}
    change = read_change({"connection": connection, "table": table, **given})
    warnings = list_warnings(member=member, workflow=workflow, change=change)
    if dry_run:
        click.echo(
            json.dumps({"warnings": warnings}) if as_json else "\n".join(warnings) or "No step needs it."
        )
        return
    loss = (
        [f"{connection}: {table} will lose the values of {column} for good."] if operation == "drop" else []
    )
    for line in warnings + loss:
        click.echo(line, err=True)
    if (warnings or loss) and not yes:
        click.confirm("Continue?", abort=True, err=True)
    try:
        run = alter_table(
            member=member,
            workflow=workflow,
            change=change,
            agree=lambda found: yes or found == warnings,
            when_free=when_free,
            foreground=True,
            confirmation=shown,
        )
    except TableBusy as busy:
        raise click.ClickException(f"{busy} Add --when-free to wait for it.") from None
    follow(member, run, as_json=as_json)
