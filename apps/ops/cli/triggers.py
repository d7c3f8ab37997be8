"""`towpath schedule`."""

from typing import TYPE_CHECKING

import click

from apps.ops.cli.lookups import find_workflow
from apps.ops.cli.output import print_table
from apps.ops.cli.tenants import in_tenant

if TYPE_CHECKING:
    from apps.permissions.models import Member
    from apps.workflows.models import Schedule

workflows_argument = click.argument("names", metavar="WORKFLOW...", nargs=-1, required=True)


@click.group()
def schedule() -> None:
    """List schedules, and switch them on or off."""


@schedule.command("list")
@in_tenant
def list_schedules(member: "Member") -> None:
    """List a tenant's schedules, the next to fire first."""
    from django.db.models import F

    from apps.workflows.models import Schedule

    schedules = Schedule.objects.restrict(member).select_related("workflow")
    _print_schedules(member, list(schedules.order_by(F("next_slot").asc(nulls_last=True), "workflow__name")))


@schedule.command()
@workflows_argument
@in_tenant
def enable(member: "Member", names: tuple[str, ...]) -> None:
    """Switch schedules on."""
    _switch(member, names, enabled=True)


@schedule.command()
@workflows_argument
@in_tenant
def disable(member: "Member", names: tuple[str, ...]) -> None:
    """Switch schedules off. Runs that have started continue."""
    _switch(member, names, enabled=False)


def _switch(member: "Member", names: tuple[str, ...], *, enabled: bool) -> None:
    from django.db import transaction

    from apps.workflows.schedules import switch_schedule

    workflows = [find_workflow(member, name) for name in dict.fromkeys(names)]
    with transaction.atomic():
        switched = [switch_schedule(member=member, workflow=one, enabled=enabled) for one in workflows]
    _print_schedules(member, switched)


def _print_schedules(member: "Member", schedules: "list[Schedule]") -> None:
    zone = member.tenant.zone
    rows = [
        (
            one.workflow,
            one.words,
            "yes" if one.is_enabled else "no",
            one.next_slot.astimezone(zone) if one.next_slot else "",
        )
        for one in schedules
    ]
    print_table(("Workflow", "Schedule", "Enabled", "Next"), rows, empty="No workflow has a schedule.")
