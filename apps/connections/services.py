from collections.abc import Collection
from dataclasses import replace

from django.db import transaction

from apps.connections.encryption import encrypt
from apps.connections.endpoints import find_access
from apps.connections.models import Allowance, Connection
from apps.engine import guard
from apps.engine.endpoints import Endpoint, parse_url
from apps.engine.errors import StepError
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.permissions.roles import find_role
from apps.tenants.errors import Invalid
from apps.tenants.validation import validate_and_save

ADDRESS_FIELDS = ("scheme", "host", "port", "database", "username", "path", "options")


@transaction.atomic
def add_connection(
    *, member: Member, name: str, url: str, password: str = "", description: str = ""
) -> Connection:
    """`password` is for those who would rather not put it in the URL."""
    if not member.may(Action.EDIT):
        member.deny("edit")
    connection = Connection(tenant=member.tenant, name=name, description=description)
    _point(connection, member, _parse(name, url, password))
    validate_and_save(connection)
    audit.record(member, "connection.add", name, url=connection.display_url)
    return connection


@transaction.atomic
def change_connection(
    *, member: Member, connection: Connection, url: str, password: str = "", description: str | None = None
) -> Connection:
    """Without a password the stored one stays, but only while the address stays as it is."""
    member.require(Action.EDIT, connection)
    connection = Connection.objects.select_for_update().get(pk=connection.pk)
    endpoint = _parse(connection.name, url, password)
    if replace(endpoint, secrets={}) != connection.address:
        if connection.sealed_secrets and not endpoint.secrets:
            raise Invalid("The address has changed, so enter the password again.")
        _point(connection, member, endpoint)
    elif endpoint.secrets:
        connection.sealed_secrets = encrypt(endpoint.secrets)
    if description is not None:
        connection.description = description
    validate_and_save(connection)
    audit.record(member, "connection.change", connection, url=connection.display_url)
    return connection


@transaction.atomic
def limit_connection(*, member: Member, connection: Connection, roles: Collection[str] | None) -> None:
    """Keep it for admins and the named roles. None opens it to every role."""
    member.require_admin()
    member.require(Action.EDIT, connection)
    connection = Connection.objects.select_for_update().get(pk=connection.pk)
    chosen = {find_role(member.tenant, name) for name in roles or ()}
    if (connection.is_limited, set(connection.roles.all())) == (roles is not None, chosen):
        return
    connection.is_limited = roles is not None
    connection.save(update_fields=["is_limited", "updated_at"])
    connection.roles.set(chosen)
    audit.record(member, "connection.limit", connection, roles=None if roles is None else sorted(roles))


@transaction.atomic
def delete_connection(*, member: Member, connection: Connection) -> None:
    member.require(Action.DELETE, connection)
    audit.record(member, "connection.delete", connection)
    connection.delete()


@transaction.atomic
def add_allowance(*, member: Member, kind: str, value: str) -> Allowance:
    if not member.is_trusted:
        member.deny("site admin")
    allowance = Allowance(tenant=member.tenant, kind=kind, value=value)
    validate_and_save(allowance)
    audit.record(member, "allowance.add", allowance)
    return allowance


@transaction.atomic
def remove_allowance(*, member: Member, allowance: Allowance) -> None:
    if not member.is_trusted:
        member.deny("site admin")
    audit.record(member, "allowance.remove", allowance)
    allowance.delete()


def _parse(name: str, url: str, password: str) -> Endpoint:
    try:
        endpoint = parse_url(name, url)
    except StepError as error:
        raise Invalid(error.message) from None
    return replace(endpoint, secrets={**endpoint.secrets, "password": password}) if password else endpoint


def _point(connection: Connection, member: Member, endpoint: Endpoint) -> None:
    access = replace(find_access(member.tenant_id), trusted=member.is_trusted)
    resolve = guard.resolve_path if endpoint.path else guard.resolve_server
    try:
        resolve(replace(endpoint, access=access))
    except StepError as error:
        # A host that cannot be found now may exist later. The guard is asked again at every dial.
        if not error.transient:
            raise Invalid(error.message) from None
    for field in ADDRESS_FIELDS:
        setattr(connection, field, getattr(endpoint, field))
    connection.sealed_secrets = encrypt(endpoint.secrets)
    connection.is_trusted = member.is_trusted
