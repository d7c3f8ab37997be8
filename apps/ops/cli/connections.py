"""`towpath connection`."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from apps.ops.cli.apply import explain_watermarks_option, watermarks_option
from apps.ops.cli.lookups import find_connection
from apps.ops.cli.output import print_table
from apps.ops.cli.slots import release_slots
from apps.ops.cli.tenants import in_tenant
from apps.ops.cli.users import password_option, read_password

if TYPE_CHECKING:
    from apps.permissions.models import Member


def address_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the arguments of `add` and `change`, and pass them on as the services take them."""

    @click.argument("name")
    @click.argument("url")
    @password_option
    @click.option(
        "--part",
        "parts",
        multiple=True,
        metavar="NAME=FILE",
        help="A certificate or key, such as ca_certificate=ca.pem or private_key=id_ed25519.",
    )
    @click.option(
        "--set",
        "texts",
        multiple=True,
        metavar="NAME=TEXT",
        help="A part that is no secret, such as scope=read.",
    )
    @click.option("--via", metavar="URL", help="An SSH bastion: ssh://user@host:22. Empty removes it.")
    @click.option("--agent", metavar="NAME", help="The one agent that can reach it. `default` means none.")
    @click.option("--test", "only_test", is_flag=True, help="Connect with these settings, and save nothing.")
    @watermarks_option
    @in_tenant
    @wraps(command)
    def parse(url: str, password_stdin: bool, parts: tuple[str, ...], watermarks: str, **rest: Any) -> None:
        rest |= {"password": read_password() if password_stdin else "", "watermarks": watermarks or ""}
        texts = _read_texts(rest.pop("texts"))
        if (via := rest.pop("via")) is not None:
            texts["via"] = via
        with explain_watermarks_option():
            command(url=_read_url(url), parts=_read_parts(parts) | texts, **rest)

    return parse


@click.group()
def connection() -> None:
    """Add, change, test, list and remove connections."""


@connection.command()
@address_options
def add(member: "Member", name: str, only_test: bool, watermarks: str, **address: Any) -> None:
    """Add a database, a folder of files or a web service.

    \b
    postgresql://user:password@host:5432/database
    sqlite:////absolute/path/file.db
    file:///absolute/folder, or just the path of a folder
    sftp://user@host/folder --part private_key=FILE --part host_key=FILE
    mysql://user@host/database --via ssh://user@bastion --part via_private_key=FILE --part via_host_key=FILE
    https://host/base --set token_url=URL --set client_id=ID --part client_secret=FILE
    singer://tap-name --part settings=FILE
    """
    from apps.execution.worker.rpc_previews import try_address
    from apps.workflows.connections import add_connection

    if only_test:
        _print_test(try_address(member=member, name=name, **address))
        return
    added = add_connection(member=member, name=name, watermarks=watermarks, **address)
    click.echo(f"Added the connection {name}: {added.address.full_address}")


@connection.command()
@address_options
def change(member: "Member", name: str, only_test: bool, watermarks: str, **address: Any) -> None:
    """Change a connection's address, agent or password."""
    from apps.execution.worker.rpc_previews import try_connection
    from apps.workflows.connections import change_connection, explain_dropped_secrets

    before = find_connection(member, name)
    if only_test:
        _print_test(try_connection(member=member, connection=before, **address))
        return
    changed = change_connection(member=member, connection=before, watermarks=watermarks, **address)
    release_slots(member.tenant_id)
    click.echo(f"Changed the connection {name}: {changed.address.full_address}")
    if note := explain_dropped_secrets(before, changed):
        click.echo(note, err=True)


@connection.command()
@click.argument("name")
@click.option("--log-sql", is_flag=True, help="Print the SQL that change data capture still needs.")
@in_tenant
def test(member: "Member", name: str, log_sql: bool) -> None:
    """Test a connection, and print what answered."""
    from apps.execution.worker.rpc_previews import try_connection

    _print_test(try_connection(member=member, connection=find_connection(member, name)), log_sql)


def _print_test(found: dict[str, Any], log_sql: bool = False) -> None:
    if not (log := found["log"]) and log_sql:
        raise click.ClickException("Only the logs of PostgreSQL and MySQL can be followed.")
    click.echo(log["sql"] if log_sql else found["answer"])
    # Scripts read the one line of standard output.
    if log_sql and log["can_follow"]:
        click.echo("Its log can be followed, so a replicate step may use `changes: log`.", err=True)
    elif log_sql and not log["sql"]:
        click.echo("\n".join(f"{one['problem']} {one['advice']}" for one in log["requirements"]), err=True)


@connection.command()
@click.argument("name")
@click.argument("agent")
@click.option("--withdraw", is_flag=True, help="Stop sending them.")
@in_tenant
def share(member: "Member", name: str, agent: str, withdraw: bool) -> None:
    """Let a remote agent have a connection's password or key."""
    from apps.workflows.agents import set_sharing

    found = find_connection(member, name)
    agents = {*found.shared_with} - {agent} if withdraw else {*found.shared_with, agent}
    set_sharing(member=member, connection=found, agents=agents)
    found.refresh_from_db()
    click.echo(f"The connection {name} is shared with {', '.join(found.shared_with) or 'no agent'}.")
    if withdraw:
        click.echo("An agent may have kept what it was sent, so change the password.", err=True)


@connection.command()
@click.argument("name")
@in_tenant
def remove(member: "Member", name: str) -> None:
    """Remove a connection. Its data stays, and steps that name it fail."""
    from apps.workflows.connections import delete_connection

    delete_connection(member=member, connection=find_connection(member, name))
    release_slots(member.tenant_id)
    click.echo(f"Removed the connection {name}.")


@connection.command("list")
@in_tenant
def list_connections(member: "Member") -> None:
    """List a tenant's connections, without their passwords."""
    from apps.connections.models import Connection

    rows = [(one.name, one.full_address) for one in Connection.objects.restrict(member)]
    print_table(("Name", "URL"), rows, empty="No connections yet. Try `towpath connection add`.")


def _read_url(given: str) -> str:
    with suppress(OSError):  # Its message would quote a mistyped URL, password and all.
        if given and "://" not in given and Path(given).is_dir():
            return Path(given).resolve().as_uri()
    return given


def _read_texts(given: tuple[str, ...]) -> dict[str, str]:
    from apps.connections.credentials import list_parts

    secret, texts = {part.name for part in list_parts() if part.secret}, {}
    for name, equals, text in (one.partition("=") for one in given):
        if not equals:
            raise click.BadParameter("Write NAME=TEXT, such as client_id=towpath.", param_hint="--set")
        if name in secret:
            advice = f"Other users can see a command's arguments. Use --part {name}=FILE."
            raise click.BadParameter(advice, param_hint="--set")
        texts[name] = text
    return texts


def _read_parts(given: tuple[str, ...]) -> dict[str, str]:
    """Read the file of each NAME=FILE. An empty FILE gives an empty text."""
    texts = {}
    for name, equals, file in (one.partition("=") for one in given):
        if not equals:
            raise click.BadParameter("Write NAME=FILE, such as ca_certificate=ca.pem.", param_hint="--part")
        try:
            texts[name] = Path(file).expanduser().read_text(encoding="utf-8-sig") if file else ""
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", "It is not UTF-8 text")
            raise click.ClickException(f"The file for {name} cannot be read: {cause}.") from None
        if file and not texts[name].strip():
            raise click.ClickException(f"The file for {name} is empty.")
    return texts
