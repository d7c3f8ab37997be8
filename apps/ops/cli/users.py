"""`towpath user` and `towpath token`."""

import getpass
import sys
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from apps.ops.cli.database import open_portal
from apps.ops.cli.lookups import find_member
from apps.ops.cli.output import print_table
from apps.ops.cli.tenants import in_tenant

if TYPE_CHECKING:
    from django.db.models import QuerySet

    from apps.permissions.models import Member, Token

# A password is never an argument, because other users of a machine can read a command's arguments.
password_option = click.option(
    "--password-stdin", is_flag=True, help="Read the password from standard input."
)


def read_password() -> str:
    password = getpass.getpass() if sys.stdin.isatty() else sys.stdin.readline().rstrip("\r\n")
    if not password:
        raise click.ClickException("--password-stdin was given, but standard input holds no password.")
    return password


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

    from apps.permissions.last_admin import report_lost_admins
    from apps.permissions.members import set_member
    from apps.permissions.provision import create_user, generate_password

    password = read_password() if password_stdin else generate_password()
    existing = User.objects.filter(username=name).first()
    # Changing it would lock out a user of that name in another tenant, and ignoring it would mislead.
    if existing and password_stdin and not existing.check_password(password):
        raise click.ClickException(
            f"{name} already exists, with another password. Leave out --password-stdin to give that user "
            f"the role, or change the password with `towpath manage changepassword {name}`."
        )
    with report_lost_admins([member.tenant]) as warnings, transaction.atomic():
        set_member(member=member, user=existing or create_user(username=name, password=password), role=role)
    click.echo(f"{name} now has the role {role} in {member.tenant.slug}.")
    for warning in warnings:
        click.echo(f"Warning: {warning}", err=True)
    # An invitation lets anyone choose a username, so the existing account may be someone else's.
    if existing and (others := existing.memberships.exclude(tenant=member.tenant)):
        slugs = ", ".join(others.values_list("tenant__slug", flat=True))
        click.echo(f"This is the existing account, which is also in: {slugs}.")
    if not existing and not password_stdin:
        click.echo(f"Password (shown only this once): {password}")


@user.command("reset-two-step")
@click.argument("name")
def reset_two_step(name: str) -> None:
    """Turn off two-step sign-in for someone who has lost their phone and their recovery codes."""
    open_portal()
    from allauth.mfa.models import Authenticator
    from django.contrib.auth.models import User
    from django.db import transaction

    from apps.permissions import audit

    with transaction.atomic():
        if not Authenticator.objects.filter(user__username=name).delete()[0]:
            raise click.ClickException(f"No user named {name} has two-step sign-in.")
        audit.record_on_account(None, "totp.remove", User.objects.get(username=name))
    click.echo(f"{name} now signs in without a code.")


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
    """Add, list and revoke API tokens."""


def in_tenant_or_site(command: Callable[..., None]) -> Callable[..., None]:
    """Add --tenant and --site to a command, and pass it the tenant's `member`, or None for the site."""

    @click.option("--tenant", "slug", metavar="SLUG", help="The tenant to act in.")
    @click.option("--site", is_flag=True, help="Site tokens, which act on the whole site.")
    @wraps(command)
    def with_member(slug: str | None, site: bool, **options: Any) -> None:
        if site == (slug is not None):
            raise click.UsageError("Give either --tenant SLUG or --site.")
        open_portal()
        command(member=None if slug is None else find_member(slug), **options)

    return with_member


@token.command("add")
@click.argument("username", metavar="USER")
@click.option("--name", default="API token", help="What the token is for.")
@click.option("--read-only", is_flag=True, help="The token cannot start or change anything.")
@click.option("--days", type=click.IntRange(1, 3650), help="The token expires after this many days.")
@in_tenant_or_site
def add_token(member: "Member | None", username: str, days: int | None, **options: Any) -> None:
    """Print a new token for a user. It cannot be shown again."""
    from django.contrib.auth.models import User

    from apps.permissions.tokens import create_site_token, create_token

    owner = User.objects.filter(username=username).first()
    if owner is None:
        advice = "Add them with `towpath user add`." if member else "Name a site admin."
        raise click.ClickException(f"There is no user named {username}. {advice}")
    options |= {"user": owner, "expires_at": datetime.now(UTC) + timedelta(days=days) if days else None}
    _, text = create_token(member=member, **options) if member else create_site_token(**options)
    click.echo(text)


@token.command("revoke")
@click.argument("prefix")
@in_tenant_or_site
def revoke(member: "Member | None", prefix: str) -> None:
    """Revoke the token that starts with PREFIX, as `token list` shows it."""
    from apps.permissions.tokens import revoke_site_token, revoke_token

    found = _find_tokens(member).filter(prefix=prefix).first()
    if found is None:
        raise click.ClickException("No token starts like that. See `towpath token list`.")
    if member:
        revoke_token(member=member, token=found)
    else:
        revoke_site_token(token=found)
    click.echo(f"Revoked: {found}.")


@token.command("list")
@in_tenant_or_site
def list_tokens(member: "Member | None") -> None:
    """List a tenant's tokens, or the site's."""
    rows = [
        (token.prefix, token.user, token.name, "read-only" if token.read_only else "full")
        for token in _find_tokens(member)
    ]
    print_table(
        ("Starts with", "User", "Name", "Access"), rows, empty="No tokens yet. Try `towpath token add`."
    )


def _find_tokens(member: "Member | None") -> "QuerySet[Token]":
    from apps.permissions.models import Token
    from apps.permissions.tokens import list_site_tokens

    return Token.objects.restrict(member).select_related("user") if member else list_site_tokens()
