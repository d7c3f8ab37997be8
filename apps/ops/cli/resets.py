"""`towpath reset`, `towpath undo` and `towpath watermark`."""

from typing import TYPE_CHECKING

import click

from apps.ops.cli.foreground import follow, json_option
from apps.ops.cli.lookups import find_run, find_workflow
from apps.ops.cli.output import print_table
from apps.ops.cli.runs import run_argument
from apps.ops.cli.tenants import in_tenant

if TYPE_CHECKING:
    from apps.permissions.models import Member


@click.command()
@click.argument("name", metavar="WORKFLOW")
@click.option("--truncate", is_flag=True, help="Also empty the target tables.")
@click.option("--table", metavar="NAME", help="Reset only this table, by its source's or its target's name.")
@click.option("--yes", is_flag=True, help="Do not ask before deleting or repeating rows.")
@json_option
@in_tenant
def reset(member: "Member", name: str, truncate: bool, table: str | None, yes: bool, as_json: bool) -> None:
    """Forget a workflow's watermarks, so that its next run reads every row again."""
    from apps.cdc.services import describe_release
    from apps.execution.actions.reset import (
        explain_no_reset,
        list_repeats,
        list_truncate_targets,
        reset_workflow,
    )
    from apps.workflows.confirmations import fingerprint_loads

    if table is not None and not table.strip():  # An unset shell variable must not reset every table.
        raise click.UsageError("--table is empty. Name a table, or leave the option out to reset them all.")
    workflow, table = find_workflow(member, name), table or ""
    shown = "" if yes else fingerprint_loads(workflow)
    if refusal := explain_no_reset(member, workflow, truncate=truncate, table=table):
        raise click.ClickException(refusal)
    effects = [
        f"The next run will append every row a second time to {target}."
        for target in list_repeats(workflow, truncate=truncate, table=table)
    ]
    for one in list_truncate_targets(member=member, workflow=workflow, table=table) if truncate else ():
        rows = (
            f"its rows, which could not be counted. {one.problem}"
            if one.problem
            else f"{one.rows or 0:,} rows."
        )
        effects.append(
            f"{one.connection}: {one.table}{f', {one.share},' if one.share else ''} will lose {rows}"
        )
    for effect in [*effects, *([] if table else describe_release(workflow))]:
        click.echo(effect, err=True)
    if effects and not yes:
        click.confirm("Continue?", abort=True, err=True)
    run = reset_workflow(
        member=member, workflow=workflow, truncate=truncate, table=table, foreground=True, confirmation=shown
    )
    follow(member, run, as_json=as_json)


@click.command()
@run_argument
@click.option("--yes", is_flag=True, help="Do not ask first.")
@json_option
@in_tenant
def undo(member: "Member", run_id: int, yes: bool, as_json: bool) -> None:
    """Revert the rows that a run loaded, and its watermarks. The workflow needs `undo`."""
    from apps.execution.actions.undo import UNDO, preview_undo, undo_run

    run = find_run(member, run_id)
    shown = "" if yes else UNDO.fingerprint(run)
    preview = preview_undo(member=member, run=run)
    if preview.refusal:
        raise click.ClickException(preview.refusal)
    template = "{connection}: {table}: remove {deleted:,}, change back {updated:,}, bring back {inserted:,}."
    lines = [template.format(**table) for table in preview.tables]
    lines += [f"What {step} did cannot be undone, and stays." for step in preview.staying]
    click.echo("\n".join(lines + preview.warnings), err=True)
    if not yes:
        click.confirm("Undo?", abort=True, err=True)
    follow(member, undo_run(member=member, run=run, foreground=True, confirmation=shown), as_json=as_json)


@click.group()
def watermark() -> None:
    """List and set watermarks, which record how far each incremental step has read."""


@watermark.command("list")
@click.argument("name", metavar="WORKFLOW")
@in_tenant
def list_watermarks(member: "Member", name: str) -> None:
    """List a workflow's watermarks."""
    rows = [(one.stream, one.column, one.value) for one in find_workflow(member, name).watermarks.all()]
    print_table(("Step", "Cursor", "Watermark"), rows, empty="No watermarks.")


@watermark.command("set")
@click.argument("name", metavar="WORKFLOW")
@click.argument("step")
@click.argument("value")
@json_option
@in_tenant
def set_(member: "Member", name: str, step: str, value: str, as_json: bool) -> None:
    """Set a step's watermark, so that its next run loads the rows after VALUE."""
    from apps.execution.actions.reset import set_watermark

    workflow = find_workflow(member, name)
    run = set_watermark(member=member, workflow=workflow, step=step, value=value, foreground=True)
    follow(member, run, as_json=as_json)
