"""Commands that keep running: everything at once, or one kind of process."""

import errno
import os
import re
import socket
from collections.abc import Callable, Sequence

import click

from apps.ops.cli.database import open_portal
from apps.ops.cli.output import announce, print_table
from apps.ops.startup import set_up_django
from apps.ops.supervisor import roles, supervisor
from apps.ops.supervisor.child import run_apart

EVERY_ADDRESS = ("0.0.0.0", "::")

host_option = click.option("--host", default="127.0.0.1", help="The address to listen on.")
port_option = click.option("--port", default=8000, type=click.IntRange(0, 65535), help="0 picks a free port.")
concurrency_option = click.option(
    "--concurrency", default=4, type=click.IntRange(1, 256), help="How many nodes run at once."
)
spares_option = click.option(
    "--spares",
    default=4,
    type=click.IntRange(0, 256),
    help="How many more may run when that limit is reached, for tenants that have none running.",
)


@click.command()
@click.option("--demo", is_flag=True, help="Add tenants with sample data and workflows.")
@host_option
@port_option
@concurrency_option
@spares_option
def up(demo: bool, host: str, port: int, concurrency: int, spares: int) -> None:
    """Start the web site, a worker and the scheduler. Ctrl-C stops them all."""
    listener = _listen(host, port)
    # Passwords are shown at once, because they would be lost if a process then failed to start.
    _prepare(_migrate, open_portal, _install_demo if demo else _create_first_admin)
    every = [
        *roles.web(listener, processes=2),
        *roles.workers(agent="default", concurrency=concurrency, spares=spares, has_scheduler=True),
        *roles.scheduler(),
    ]
    ready = f"Towpath is ready at {_format_url(host, listener)} (Ctrl-C stops it)"
    _supervise(every, ready=ready, restart=True)


@click.command()
@host_option
@port_option
@click.option("--processes", default=2, type=click.IntRange(1, 256), help="How many server processes to run.")
def web(host: str, port: int, processes: int) -> None:
    """Serve the pages and the API."""
    listener = _listen(host, port)
    _prepare(open_portal, _check_shared_keys_and_storage)
    ready = f"The web site is ready at {_format_url(host, listener)}"
    _supervise(roles.web(listener, processes=processes), ready=ready)


@click.command()
@click.option("--agent", default="default", help="The group of workers to join.")
@concurrency_option
@spares_option
def worker(agent: str, concurrency: int, spares: int) -> None:
    """Run the steps of workflows."""
    if not re.fullmatch(r"\w[\w-]{0,99}", agent, flags=re.ASCII):
        raise click.BadParameter("use up to 100 letters, digits, - and _.", param_hint="--agent")
    _prepare(open_portal, lambda: _join_agent(agent))
    ready = f"The worker is ready (agent {agent}, concurrency {concurrency})"
    _supervise(roles.workers(agent=agent, concurrency=concurrency, spares=spares), ready=ready)


def _join_agent(agent: str) -> None:
    from apps.workflows.agents import find_agents, save_agent

    if agent == "default":
        _check_shared_keys_and_storage()
    if find_agents().filter(name=agent, is_remote=True).exists():
        raise click.ClickException(
            f"The agent {agent} is remote, so no worker may join it. Start it with `towpath agent run`, "
            f"or turn it into a group of workers with `towpath agent set {agent} --no-remote`."
        )
    if not find_agents().filter(name=agent).exists():
        save_agent(name=agent)
        announce(
            f"Added the agent {agent}. Open it to a tenant with `towpath agent set {agent} --tenant SLUG`."
        )


@click.command()
def beat() -> None:
    """Run the scheduler, which fires schedules, wakes workers and detects lost workers."""
    _prepare(open_portal)
    _supervise(roles.scheduler(), ready="The scheduler is ready")


def _listen(host: str, port: int) -> socket.socket:
    """Take the port before anything else starts, and add its host name to the allowed hosts."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = (
                f"Port {port} is already in use. Stop the program that has it, or choose another with --port."
            )
        else:
            message = f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and --port."
        raise click.ClickException(message) from error
    name = socket.gethostname() if host in EVERY_ADDRESS else _bracket(host)
    os.environ["TOWPATH_ALLOWED_HOSTS"] = f"{os.environ.get('TOWPATH_ALLOWED_HOSTS', '')},{name}"
    return listener


def _check_shared_keys_and_storage() -> None:
    from apps.ops import database, site_checks

    if not database.is_embedded():
        site_checks.check_keys()
        site_checks.check_file_storage()


def _bracket(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _format_url(host: str, listener: socket.socket) -> str:
    return f"http://{'localhost' if host in EVERY_ADDRESS else _bracket(host)}:{listener.getsockname()[1]}/"


def _prepare(*steps: Callable[[], object]) -> None:
    set_up_django()
    run_apart(lambda: [step() for step in steps])


def _migrate() -> None:
    from apps.ops import database

    database.migrate()


def _supervise(every: Sequence[roles.Role], *, ready: str, restart: bool = False) -> None:
    from django.conf import settings

    from apps.ops.supervisor.heartbeat import WorkerHeartbeat

    grace = settings.TOWPATH_SHUTDOWN_SECONDS
    with WorkerHeartbeat() as heartbeat:
        supervisor.supervise(
            every,
            grace_seconds=grace,
            restart=restart,
            fork_lock=heartbeat.reporting,
            on_ready=lambda: announce(ready, bold=True),
            on_poll=heartbeat.update,
            on_stop=lambda: announce(f"\nStopping. Work in progress has {grace:g} seconds to finish."),
        )


def _install_demo() -> None:
    from apps.portal import demo

    click.echo("Preparing the demo...\n")
    rows = [(login.username, login.password, login.role, login.tenant or "") for login in demo.install()]
    print_table(("Username", "Password", "Role", "Tenant"), rows)
    click.echo()


def _create_first_admin() -> None:
    from django.contrib.auth.models import User

    from apps.permissions.provision import create_user, generate_password

    if User.objects.filter(is_superuser=True).exists():
        return
    # An ordinary user who is called admin is never promoted.
    name = "site-admin" if User.objects.filter(username__iexact="admin").exists() else "admin"
    password = generate_password()
    create_user(username=name, password=password, site_admin=True)
    click.echo("Created a site admin. The password is shown only this once.\n")
    print_table(("Username", "Password"), [(name, password)])
    click.echo()
