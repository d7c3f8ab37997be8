from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from django.conf import settings
from django.db import transaction

from apps.connections.audit_details import describe_connection, name_changed_secrets
from apps.connections.credentials import attach
from apps.connections.encryption import decrypt, encrypt
from apps.connections.endpoints import find_access, locate_site_database
from apps.connections.models import UPLOADS, Allowance, Connection
from apps.connections.token_store import reset_unreadable_tokens
from apps.core.errors import Invalid, Refused
from apps.core.validation import validate_and_save
from apps.engine import guard
from apps.engine.definition.schedule import REQUEST
from apps.engine.endpoints import BASTION_PREFIX, Endpoint, parse_url
from apps.engine.errors import StepError
from apps.engine.programs.tap_settings import check_secrets, make_config
from apps.engine.ssh import tunnel
from apps.engine.web_credentials import OAUTH_PARTS, read_oauth, read_secret_headers
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.permissions.roles import find_role

ADDRESS_FIELDS = ("scheme", "host", "port", "database", "username", "path", "options")
# The texts that are given beside the URL, such as a certificate or a private key, by their names.
Parts = Mapping[str, str] | None


@transaction.atomic
def add_connection(
    *,
    member: Member,
    name: str,
    url: str,
    password: str = "",
    parts: Parts = None,
    description: str = "",
    agent: str = "",
    is_remote: bool = False,
) -> Connection:
    """Add a connection. The password can be given in `password` or in the URL.

    Here and below, the caller has checked that the tenant may use `agent`, and says whether it `is_remote`.
    """
    connection = draft_connection(
        member=member, name=name, url=url, password=password, parts=parts, agent=agent, is_remote=is_remote
    )
    connection.description = description
    validate_and_save(connection)
    secrets = name_changed_secrets({}, _read_secrets(connection))
    audit.record(member, "connection.add", name, **describe_connection(connection), **secrets)
    return connection


def draft_connection(
    *,
    member: Member,
    name: str,
    url: str,
    password: str = "",
    parts: Parts = None,
    agent: str = "",
    is_remote: bool = False,
) -> Connection:
    """Return an unsaved connection whose address the guard allows."""
    member.require_any(Action.EDIT)
    if name == REQUEST:
        raise Invalid(f"In a workflow, “{REQUEST}” is the body of a call to a listener. Choose another name.")
    connection = Connection(tenant=member.tenant, name=name)
    endpoint = replace(attach(_parse(name, url, password), parts or {}), pinned_to=agent)
    _set_address(connection, member, endpoint, is_remote)
    return connection


def may_keep_databases() -> bool:
    """Return whether the portal is on SQLite. Only then are all processes sure to share a disk."""
    return "sqlite" in str(settings.DATABASES["default"]["ENGINE"])


@transaction.atomic
def add_site_database(*, member: Member) -> Connection:
    """Return the connection to the SQLite file that the site keeps for this tenant, adding it if needed."""
    member.require_any(Action.EDIT)
    if not may_keep_databases():
        raise Refused(
            "This site keeps no databases for tenants. Ask a site admin to add a connection to one."
        )
    path = locate_site_database(member.tenant_id)
    if found := Connection.objects.filter(tenant=member.tenant, path=str(path)).first():
        member.require(Action.EDIT, found)
        return found
    # The file outlives its connection, which may have been limited to other roles.
    if path.exists():
        member.require_admin()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return add_built_in(member, "warehouse", scheme="sqlite", path=str(path), description="Kept by this site")


def add_built_in(member: Member, name: str, **fields: str) -> Connection:
    """Add a connection whose address Towpath chose. The caller checks the permission."""
    taken = set(Connection.objects.filter(tenant=member.tenant).values_list("name", flat=True))
    names = (name, *(f"{name}-{number}" for number in range(2, len(taken) + 2)))
    free = next(one for one in names if one not in taken)
    connection = Connection.objects.create(tenant=member.tenant, name=free, is_trusted=True, **fields)
    audit.record(member, "connection.add", free, url=connection.display_url)
    return connection


@transaction.atomic
def change_connection(
    *,
    member: Member,
    connection: Connection,
    url: str,
    password: str = "",
    parts: Parts = None,
    description: str | None = None,
    agent: str | None = None,
    is_remote: bool = False,
) -> Connection:
    """Change a connection. An omitted secret is kept only if the address is unchanged.

    A certificate, host key, bastion or agent is part of the address. A part that is given empty is removed.
    """
    member.require(Action.EDIT, connection)
    connection = Connection.objects.select_for_update().get(pk=connection.pk)
    before, secrets = describe_connection(connection), _read_secrets(connection)
    endpoint = revise_endpoint(
        connection, url=url, password=password, parts=parts, agent=agent, is_remote=is_remote
    )
    _apply(connection, member, endpoint, is_remote)
    if description is not None:
        connection.description = description
    validate_and_save(connection)
    reset_unreadable_tokens(connection.tenant_id, endpoint)
    details = audit.compare(before, describe_connection(connection))
    details |= name_changed_secrets(secrets, _read_secrets(connection))
    audit.record(member, "connection.change", connection, **details)
    return connection


def draft_change(*, member: Member, connection: Connection, is_remote: bool, **address: Any) -> Connection:
    """Return an unsaved connection as `change_connection` would leave it, or else the stored one."""
    member.require(Action.EDIT, connection)
    stored = Connection.objects.get(pk=connection.pk)
    address.setdefault("url", stored.display_url)
    endpoint = revise_endpoint(stored, is_remote=is_remote, **address)
    if endpoint != read_endpoint(stored):
        _apply(stored, member, endpoint, is_remote)
        stored.pk = None
    return stored


def _apply(connection: Connection, member: Member, endpoint: Endpoint, is_remote: bool) -> None:
    # A tap's settings hold its addresses, so whoever changes them must not inherit a site admin's trust.
    has_new_settings = endpoint.kind.address == "tap" and endpoint.secrets != _read_secrets(connection)
    if has_new_settings or replace(endpoint, secrets={}) != connection.address:
        _set_address(connection, member, endpoint, is_remote)
    elif endpoint.secrets != _read_secrets(connection):
        _set_secrets(connection, endpoint, is_remote)


def read_endpoint(connection: Connection) -> Endpoint:
    """Return a connection's address and secrets, without permission to connect."""
    return replace(connection.address, secrets=_read_secrets(connection))


def revise_endpoint(
    connection: Connection,
    *,
    url: str,
    password: str = "",
    parts: Parts = None,
    agent: str | None = None,
    is_remote: bool = False,
) -> Endpoint:
    """Return the address and secrets that `change_connection` would store."""
    if connection.scheme == UPLOADS and (url != connection.display_url or password):
        raise Invalid(f"Connection {connection} holds the uploaded files, so its address cannot change.")
    endpoint = connection.address if connection.scheme == UPLOADS else _parse(connection.name, url, password)
    parts = parts or {}
    public = [part.name for part in endpoint.kind.parts if part.name not in endpoint.kind.options]
    kept = {name: text for name, text in connection.options.items() if name in public}
    if "via" in connection.options and "via" in parts and not parts["via"].strip():
        parts = {**parts, "via_host_key": ""}  # It goes with its bastion, though a form still holds it.
    endpoint = replace(
        attach(endpoint, {**kept, **parts}), pinned_to=connection.agent if agent is None else agent
    )
    if replace(endpoint, secrets={}) == connection.address:
        stored = {name: text for name, text in _read_secrets(connection).items() if name not in parts}
        return replace(endpoint, secrets={**stored, **endpoint.secrets})
    # A remote agent can hold the password itself, so a move to one may leave the portal without any.
    may_drop = endpoint.pinned_to != connection.agent and is_remote
    if not may_drop and (missing := _name_missing_secrets(connection, endpoint)):
        raise Invalid(f"The address has changed, so enter the {missing} again.")
    # Without its refresh token or a header, the connection could silently read another account's data.
    lost = _read_secrets(connection).keys() - parts.keys()
    if "token_url" not in endpoint.options:
        lost -= set(OAUTH_PARTS)
    titles = " and ".join(part.title.lower() for part in endpoint.kind.parts if part.name in lost)
    if endpoint.is_web and endpoint.secrets and titles:
        raise Invalid(f"The address has changed, so also enter the {titles} again, or remove what is unused.")
    return endpoint


@transaction.atomic
def limit_connection(*, member: Member, connection: Connection, roles: Collection[str] | None) -> None:
    """Limit a connection to admins and the named roles. None opens it to every role."""
    member.require_admin()
    member.require(Action.EDIT, connection)
    connection = Connection.objects.select_for_update().get(pk=connection.pk)
    chosen = {find_role(member.tenant, name) for name in roles or ()}
    held = set(connection.roles.all())
    if (connection.is_limited, held) == (roles is not None, chosen):
        return
    before = {"roles": sorted(role.name for role in held) if connection.is_limited else None}
    connection.is_limited = roles is not None
    connection.save(update_fields=["is_limited", "updated_at"])
    connection.roles.set(chosen)
    names = None if roles is None else sorted(roles)
    audit.record(member, "connection.limit", connection, roles=names, before=before)


@transaction.atomic
def share_connection(*, member: Member, connection: Connection, agents: Collection[str]) -> None:
    """Let just these remote agents have a connection's secrets. Whoever runs one can read them."""
    member.require_site_admin()
    connection = Connection.objects.select_for_update().get(pk=connection.pk)
    if (chosen := sorted(set(agents))) != connection.shared_with:
        before, connection.shared_with = {"agents": connection.shared_with}, chosen
        connection.save(update_fields=["shared_with", "updated_at"])
        audit.record(member, "connection.share", connection, agents=chosen, before=before)


@transaction.atomic
def delete_connection(*, member: Member, connection: Connection) -> None:
    member.require(Action.DELETE, connection)
    if connection.uploads.exists():
        raise Refused(f"Connection {connection} holds uploaded files. Delete those first.")
    audit.record(member, "connection.delete", connection, **describe_connection(connection))
    connection.delete()


@transaction.atomic
def add_allowance(*, member: Member, kind: str, value: str) -> Allowance:
    member.require_site_admin()
    allowance = Allowance(tenant=member.tenant, kind=kind, value=value)
    validate_and_save(allowance)
    audit.record(member, "allowance.add", allowance, kind=kind)
    return allowance


@transaction.atomic
def remove_allowance(*, member: Member, allowance: Allowance) -> None:
    member.require_site_admin()
    audit.record(member, "allowance.remove", allowance, kind=allowance.kind)
    allowance.delete()


def _read_secrets(connection: Connection) -> Mapping[str, str]:
    try:
        return decrypt(connection.sealed_secrets, owner=connection.name)
    except StepError:
        return {}  # Their key is lost, and the fix is to enter them again.


def _name_missing_secrets(connection: Connection, endpoint: Endpoint) -> str:
    """Name the stored secrets of the server, and of its bastion, unless that one is given another."""
    if not (stored := _read_secrets(connection)):
        return "secrets" if connection.sealed_secrets and not endpoint.secrets else ""

    def name_hop(secret: str) -> str:
        return "bastion" if secret.startswith(BASTION_PREFIX) else "server"

    hops = {"server", "bastion"} if endpoint.bastion else {"server"}
    missing = [name for name in stored if name_hop(name) in hops - set(map(name_hop, endpoint.secrets))]
    titles = {"password": "password"} | {part.name: part.title.lower() for part in endpoint.kind.parts}
    return " and ".join(dict.fromkeys(titles.get(name, "secrets") for name in missing))


def _parse(name: str, url: str, password: str) -> Endpoint:
    try:
        endpoint = parse_url(name, url)
    except StepError as error:
        raise Invalid(error.message) from None
    return replace(endpoint, secrets={**endpoint.secrets, "password": password}) if password else endpoint


def _set_address(connection: Connection, member: Member, endpoint: Endpoint, is_remote: bool) -> None:
    if endpoint.kind.site_admins_only and not member.is_trusted:
        raise Invalid(
            f"Only a site admin can add a connection to {endpoint.kind.title}, or change its address."
        )
    if endpoint.pinned_to:
        _check_agent(member, endpoint)
    else:
        _check_reachable(member, endpoint)
    connection.agent = endpoint.pinned_to
    for field in ADDRESS_FIELDS:
        setattr(connection, field, getattr(endpoint, field))
    _set_secrets(connection, endpoint, is_remote)
    connection.is_trusted = member.is_trusted


def _check_token_server(server: Endpoint) -> None:
    try:
        guard.resolve_server(server)
    except StepError as error:
        if not error.transient:
            raise Invalid(f"Check token_url. {error.message}") from None


def _set_secrets(connection: Connection, endpoint: Endpoint, is_remote: bool) -> None:
    try:
        # A remote agent may hold some of them itself, and checks them when it connects.
        if endpoint.is_web and not is_remote:
            read_oauth(endpoint)
            read_secret_headers(endpoint)
        if endpoint.kind.address == "tap":
            check_secrets(endpoint)
    except StepError as error:
        raise Invalid(error.message) from None
    connection.sealed_secrets = encrypt(endpoint.secrets)


def _check_agent(member: Member, endpoint: Endpoint) -> None:
    """The host or folder is not judged here. It may exist only on the agent, whose guard does that."""
    if endpoint.scheme == UPLOADS or endpoint.path == str(locate_site_database(member.tenant_id)):
        raise Invalid(f"The site keeps the data of {endpoint.name} itself, so it cannot have an agent.")


def _check_reachable(member: Member, endpoint: Endpoint) -> None:
    access = replace(find_access(member.tenant_id), trusted=member.is_trusted)
    resolve_server = guard.resolve_bastion if endpoint.bastion else guard.resolve_server
    resolve = guard.resolve_path if endpoint.path else resolve_server
    try:
        endpoint.kind.check_installed()
        if endpoint.bastion:
            tunnel.check_installed()
        if oauth := endpoint.is_web and read_oauth(endpoint):
            _check_token_server(replace(oauth.server, access=access))
        if endpoint.kind.address == "tap":
            tap = settings.TOWPATH_PROGRAMS.offer_to(member.tenant.slug).find_tap(endpoint.database)
            make_config(tap, replace(endpoint, access=access))
        else:
            resolve(replace(endpoint, access=access))
    except StepError as error:
        # A host that cannot be found now may exist later. The guard checks it again on every connect.
        if not error.transient:
            raise Invalid(error.message) from None
