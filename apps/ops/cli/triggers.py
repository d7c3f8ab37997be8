"""`towpath schedule` and `towpath agent`."""

from typing import TYPE_CHECKING

import click

from apps.ops.cli.database import open_portal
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


@click.group()
def agent() -> None:
    """Manage the groups of workers that workflows can be pinned to."""


@agent.command("set")
@click.argument("name")
@click.option("--description", help="The description that tenants see.")
@click.option("--tenant", "granted", multiple=True, metavar="SLUG", help="Let this tenant use it too.")
@click.option("--withdraw", "withdrawn", multiple=True, metavar="SLUG", help="Revoke this tenant's access.")
def set_agent(
    name: str, description: str | None, granted: tuple[str, ...], withdrawn: tuple[str, ...]
) -> None:
    """Add an agent, or change one."""
    open_portal()
    from apps.tenants.models import Tenant
    from apps.workflows.agents import save_agent
    from apps.workflows.models import Agent

    if unknown := sorted({*granted, *withdrawn} - set(Tenant.objects.values_list("slug", flat=True))):
        raise click.ClickException(f"There is no tenant named {unknown[0]}. See `towpath tenant list`.")
    present = Agent.objects.filter(name=name).values_list("tenants__slug", flat=True)
    tenants = Tenant.objects.filter(slug__in={*present, *granted} - {*withdrawn})
    save_agent(name=name, description=description, tenants=tenants)
    click.echo(f"Saved the agent {name}. Workers join it with `towpath worker --agent {name}`.")


@agent.command()
@click.argument("name")
def remove(name: str) -> None:
    """Remove an agent that has no workers and no unfinished runs."""
    open_portal()
    from apps.execution.agents import remove_agent
    from apps.workflows.agents import find_agents

    if (found := find_agents().filter(name=name).first()) is None:
        raise click.ClickException(f"There is no agent named {name}. See `towpath agent list`.")
    remove_agent(agent=found)
    click.echo(f"Removed the agent {name}.")


@agent.command("list")
def list_agents() -> None:
    """List the agents, with their health and queues."""
    open_portal()
    from apps.execution.agents import check_health, is_scheduler_running
    from apps.workflows.agents import find_agents
    from apps.workflows.models import DEFAULT_AGENT

    agents = list(find_agents().prefetch_related("tenants"))
    healths, rows = check_health(agents, None), []
    for one in agents:
        health = healths[one.name]
        slugs = (
            "(all)" if one.name == DEFAULT_AGENT else ",".join(tenant.slug for tenant in one.tenants.all())
        )
        rows.append(
            (one, health.status, health.workers, health.running, health.queued, slugs, one.description)
        )
    print_table(("Name", "Health", "Workers", "Running", "Queued", "Tenants", "Description"), rows)
    if not is_scheduler_running():
        click.echo("The scheduler is not running. Start it with `towpath beat`.", err=True)
