"""`towpath verify`."""

import json
import sys
from collections import Counter
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from apps.ops.cli.foreground import Interruption, execute
from apps.ops.cli.lookups import find_workflow
from apps.ops.cli.output import print_table
from apps.ops.cli.runs import parameters_option
from apps.ops.cli.tenants import in_tenant

if TYPE_CHECKING:
    from apps.permissions.models import Member

SAMPLES_SHOWN = 5


@click.command()
@click.argument("name", metavar="WORKFLOW")
@click.option("--repair", is_flag=True, help="Load the differences that are found, and verify again.")
@click.option("--table", "tables", multiple=True, metavar="NAME", help="Verify only this target table.")
@click.option("--step", default="", metavar="STEP", help="Verify only this step.")
@click.option("--to-step", default="", metavar="STEP", help="Go up to this step, from --step or the first.")
@parameters_option
@click.option(
    "--date", "day", type=click.DateTime(["%Y-%m-%d"]), help="The day to verify; by default, the last loaded."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON. Progress goes to standard error.")
@in_tenant
def verify(
    member: "Member",
    name: str,
    repair: bool,
    tables: tuple[str, ...],
    step: str,
    to_step: str,
    parameters: dict[str, str],
    day: datetime | None,
    as_json: bool,
) -> None:
    """Compare a workflow's tables with their sources, with no server. Ctrl-C stops it.

    The exit code is 1 if differences remain, or if a table could not be verified.
    """
    from apps.execution.actions.verify import repair_differences, start_verify, verify_repair
    from apps.verification.api.serializers import serialize_report

    interruption = Interruption()
    started = start_verify(
        member=member,
        workflow=find_workflow(member, name),
        parameters=parameters,
        first_step=step,
        last_step=to_step,
        tables=tables,
        for_date=day.date() if day else None,
        foreground=True,
    )
    found = execute(member, started, interruption, stderr=as_json)
    report = serialize_report(member, found)
    if repair and found.verifications.outstanding().exists() and not interruption.happened:
        started = repair_differences(member=member, run=found, foreground=True)
        repaired = execute(member, started, interruption, stderr=as_json)
        if not interruption.happened:
            started = verify_repair(member=member, repair=repaired, foreground=True)
            after = serialize_report(member, execute(member, started, interruption, stderr=as_json))
            report = _merge_reports(report, after)
        counts = {count: getattr(repaired, count) for count in ("inserted", "updated", "deleted")}
        report["repair"] = {"run": repaired.pk, "status": repaired.status, **counts}
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _print_report(report)
        if repair and report["ok"] and "repair" not in report:
            click.echo("\nThere was nothing to repair.")
    sys.exit(0 if report["ok"] else 1)


def _merge_reports(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """Add the tables that needed no repair to the report on those that were repaired."""
    merged = dict(after)
    for part in "tables", "failed", "skipped":
        again = {one["step"] for one in after[part]}
        merged[part] = after[part] + [one for one in before[part] if one["step"] not in again]
    return merged | {"ok": after["ok"] and not merged["failed"]}


def _name_tables(tables: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Add the step to the names that repeat, as when two steps load the same tables into two targets."""
    uses = Counter(one["table"] for one in tables)
    return [
        one | {"table": f"{one['table']} ({one['step']})"} if uses[one["table"]] > 1 else one
        for one in tables
    ]


def _print_report(report: dict[str, Any]) -> None:
    from apps.core.formats import format_count, show_controls
    from apps.verification.models import COUNTS, DIFFERENCES, EXPLAINED
    from apps.verification.samples import format_sample

    tables = _name_tables(report["tables"])
    shown = [name for name in COUNTS if name not in EXPLAINED or any(table[name] for table in tables)]
    click.echo()
    print_table(
        ["Table", *(name.replace("_", " ").capitalize() for name in shown)],
        ([show_controls(table["table"]), *(format_count(table[name]) for name in shown)] for table in tables),
        empty="No table was verified.",
    )
    for table in tables:
        lines = list(table["notes"])
        lines += [
            f"The column {name} was not compared. {reason}" for name, reason in table["left_out"].items()
        ]
        if table["columns"]:
            lines.append(
                "Columns: " + ", ".join(f"{name} ({rows:,})" for name, rows in table["columns"].items())
            )
        for problem in DIFFERENCES:
            samples = [one for one in table["samples"] if one["problem"] == problem]
            lines += map(format_sample, samples[:SAMPLES_SHOWN])
        if lines:
            click.echo("\n  ".join(map(show_controls, [f"{table['table']}:", *lines])).join(("\n", "")))
    for label, steps in ("Could not verify", report["failed"]), ("Skipped", report["skipped"]):
        for one in steps:
            click.echo(show_controls(f"{label} {one['step']}: {one['reason']}"))
