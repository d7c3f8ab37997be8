"""`towpath user` and `towpath token`."""

from typing import TYPE_CHECKING

import click

from config.cli.passwords import password_option, read_password
from config.cli.tables import print_table
from config.cli.tenants import in_tenant

if TYPE_CHECKING:
    from apps.permissions.models import Member


@click.group()
def user() -> None:
    """Add and list a tenant's members."""


@user.command("add")
@click.argument("name")
@click.option("--role", required=True, help="viewer, operator, editor, admin, or one that the tenant made.")
@password_option
@in_tenant
def add_user(member: "Member", name: str, role: str, password_stdin: bool) -> None:
    """Give a user a role in a tenant.

    A new user gets a generated password, unless one is given.
    """
    from django.contrib.auth.models import User
    from django.db import transaction

    from apps.permissions.members import set_member
    from apps.permissions.provisioning import create_user, generate_password

    password = read_password() if password_stdin else generate_password()
    existing = User.objects.filter(username=name).first()
    # Changing it would lock out a namesake in another tenant, and ignoring it would mislead.
    if existing and password_stdin and not existing.check_password(password):
        raise click.ClickException(
            f"{name} already exists, with another password. Leave out --password-stdin to give that user "
            f"the role, or change the password with `towpath manage changepassword {name}`."
        )
    with transaction.atomic():
        set_member(member=member, user=existing or create_user(username=name, password=password), role=role)
    click.echo(f"{name} now has the role {role} in {member.tenant.slug}.")
    if not existing and not password_stdin:
        click.echo(f"Password (shown only this once): {password}")


@user.command("list")
@in_tenant
def list_users(member: "Member") -> None:
    """List a tenant's members."""
    from apps.permissions.models import Member

    rows = (
        Member.objects.restrict(member).order_by("user__username").values_list("user__username", "role__name")
    )
    print_table(("Username", "Role"), rows, empty="No members yet. Try `towpath user add`.")


@click.group()
def token() -> None:
    """Add and list API tokens."""


@token.command("add")
@click.argument("username", metavar="USER")
@click.option("--name", default="API token", help="What it is for.")
@click.option("--read-only", is_flag=True, help="It can look, but not start or change anything.")
@in_tenant
def add_token(member: "Member", username: str, name: str, read_only: bool) -> None:
    """Print a new token for a user. It cannot be shown again."""
    from django.contrib.auth.models import User

    from apps.permissions.tokens import create_token

    owner = User.objects.filter(username=username).first()
    if owner is None:
        raise click.ClickException(f"There is no user named {username}. Add them with `towpath user add`.")
    _, text = create_token(member=member, user=owner, name=name, read_only=read_only)
    click.echo(text)


@token.command("list")
@in_tenant
def list_tokens(member: "Member") -> None:
    """List a tenant's tokens."""
    from apps.permissions.models import Token

    rows = [
        (token.prefix, token.user, token.name, "read-only" if token.read_only else "full")
        for token in Token.objects.restrict(member).select_related("user")
    ]
    print_table(
        ("Starts with", "User", "Name", "Access"), rows, empty="No tokens yet. Try `towpath token add`."
    )
