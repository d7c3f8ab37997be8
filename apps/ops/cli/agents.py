"""`towpath agent`."""

from datetime import datetime
from typing import TYPE_CHECKING

import click

from apps.ops.cli.database import open_portal
from apps.ops.cli.output import print_table

if TYPE_CHECKING:
    from apps.workflows.models import Agent


@click.group()
def agent() -> None:
    """Manage the agents that workflows can be pinned to."""


@agent.command("set")
@click.argument("name")
@click.option("--description", help="The description that tenants see.")
@click.option("--tenant", "granted", multiple=True, metavar="SLUG", help="Let this tenant use it too.")
@click.option("--withdraw", "withdrawn", multiple=True, metavar="SLUG", help="Revoke this tenant's access.")
@click.option(
    "--remote/--no-remote",
    default=None,
    help="Whether it calls the portal with a token. --no-remote revokes its tokens.",
)
def set_agent(
    name: str,
    description: str | None,
    granted: tuple[str, ...],
    withdrawn: tuple[str, ...],
    remote: bool | None,
) -> None:
    """Add an agent, or change one."""
    open_portal()
    from apps.agents.tokens import configure_agent
    from apps.execution.agents import write_start_command
    from apps.tenants.models import Tenant
    from apps.workflows.models import DEFAULT_AGENT, Agent

    if unknown := sorted({*granted, *withdrawn} - set(Tenant.objects.values_list("slug", flat=True))):
        raise click.ClickException(f"There is no tenant named {unknown[0]}. See `towpath tenant list`.")
    present = Agent.objects.filter(name=name).values_list("tenants__slug", flat=True)
    tenants = Tenant.objects.filter(slug__in={*present, *granted} - {*withdrawn})
    saved = configure_agent(name=name, description=description, tenants=tenants, is_remote=remote)
    command = write_start_command(saved)
    if saved.is_remote:
        advice = f"Start it with `{command}`, with TOWPATH_AGENT_TOKEN from `towpath agent token {name}`."
    else:
        advice = f"Workers join it with `{command}`."
        if name != DEFAULT_AGENT:
            advice += f" For a machine that you do not control, make it remote: `towpath agent token {name}`."
    click.echo(f"Saved the agent {name}. {advice}")
    _warn_if_shared(saved)


@agent.command()
@click.argument("name")
def remove(name: str) -> None:
    """Remove an agent that has no workers and no unfinished runs."""
    open_portal()
    from apps.execution.agents import remove_agent

    remove_agent(agent=_find_agent(name))
    click.echo(f"Removed the agent {name}.")


@agent.command("list")
def list_agents() -> None:
    """List the agents, with their health and queues."""
    open_portal()
    from apps.execution.agents import check_health, is_scheduler_running, write_start_command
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
            (
                *(one, health.status, health.workers, health.running, health.queued, slugs, one.description),
                *(one.kind, one.version, _format_time(health.seen_at), write_start_command(one)),
            )
        )
    headings = ("Name", "Health", "Workers", "Running", "Queued", "Tenants", "Description")
    print_table((*headings, "Kind", "Version", "Last contact", "Command"), rows)
    if not is_scheduler_running():
        click.echo("The scheduler is not running. Start it with `towpath beat`.", err=True)


@agent.command()
@click.argument("name")
def token(name: str) -> None:
    """Print a new token for an agent, which makes it remote. Its other tokens keep working."""
    open_portal()
    from apps.agents.tokens import create_token

    click.echo(create_token(agent=(found := _find_agent(name)))[1])
    _warn_if_shared(found)


@agent.command("tokens")
@click.argument("name")
def list_tokens(name: str) -> None:
    """List an agent's tokens."""
    open_portal()
    tokens = _find_agent(name).tokens.all()
    rows = [(one.pk, one, _format_time(one.created_at), _format_time(one.used_at)) for one in tokens]
    empty = f"{name} has no token. Make one with `towpath agent token {name}`."
    print_table(("Id", "Begins with", "Made", "Last used"), rows, empty=empty)


@agent.command()
@click.argument("name")
@click.argument("ids", nargs=-1, type=click.IntRange(1, 2**63 - 1))
@click.option("--all", "everything", is_flag=True, help="Revoke all of its tokens.")
def revoke(name: str, ids: tuple[int, ...], everything: bool) -> None:
    """Revoke some of an agent's tokens, by the ids that `towpath agent tokens` lists."""
    if bool(ids) == everything:
        raise click.UsageError(f"Give either --all, or ids from `towpath agent tokens {name}`.")
    open_portal()
    from apps.agents.tokens import revoke_tokens

    tokens = _find_agent(name).tokens.all()
    if unknown := sorted(set(ids) - {one.pk for one in tokens}):
        raise click.ClickException(f"{name} has no token {unknown[0]}. See `towpath agent tokens {name}`.")
    count = revoke_tokens(tokens=tokens.filter(pk__in=ids) if ids else tokens)
    click.echo(f"Revoked {count} {'token' if count == 1 else 'tokens'} of the agent {name}.")


def _warn_if_shared(one: "Agent") -> None:
    if one.is_remote and (count := one.tenants.count()) > 1:
        warning = (
            f"{one} is open to {count} tenants. Whoever runs it sees the work and secrets that each sends it."
        )
        click.echo(warning, err=True)


def _format_time(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S %Z}" if moment else "never"


def _find_agent(name: str) -> "Agent":
    from apps.workflows.agents import find_agents

    if found := find_agents().filter(name=name).first():
        return found
    raise click.ClickException(
        f"There is no agent named {name}. See `towpath agent list`, or add it: `towpath agent set {name}`."
    )
