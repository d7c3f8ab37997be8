"""Provisions a tenant's connections and allowances."""

from collections.abc import Iterator

from apps.connections import services
from apps.connections.endpoints import is_site_database
from apps.connections.models import UPLOADS, Allowance, Connection
from apps.core.errors import Invalid
from apps.engine.catalogue import get_kind
from apps.engine.endpoints import Endpoint, parse_bastion, parse_url
from apps.engine.errors import StepError
from apps.ops.provision.changes import Outcome, compare
from apps.ops.provision.spec import AllowancesSpec, ConnectionSpec, TenantSpec
from apps.permissions.models import Member
from apps.workflows.agents import check_pin
from apps.workflows.connections import add_connection, change_connection, delete_connection, find_user_of
from apps.workflows.models import DEFAULT_AGENT

EVERY_ROLE = "all"


def provision_allowances(
    outcome: Outcome, member: Member, spec: AllowancesSpec, present: list[Allowance]
) -> None:
    stored = {(one.kind, one.value): one for one in present}
    for kind, key in (Allowance.Kind.NETWORK.value, "networks"), (Allowance.Kind.FOLDER.value, "folders"):
        wanted = getattr(spec, key)
        for index, value in enumerate(wanted or ()):
            if (kind, value) not in stored:
                with outcome.attempt("allowances", key, index), outcome.change(kind, value, "created"):
                    stored[kind, value] = services.add_allowance(member=member, kind=kind, value=value)
        for one in stored.values():
            is_extra = one.kind == kind and one.value not in (wanted or ())
            if is_extra and outcome.may_remove(kind, one.value, section=wanted):
                with outcome.change(kind, one.value, "removed"):
                    services.remove_allowance(member=member, allowance=one)


def provision_connections(
    outcome: Outcome, member: Member, specs: dict[str, ConnectionSpec], present: list[Connection]
) -> list[Connection]:
    """Add and change connections, and return those that the file does not name."""
    stored = {one.name: one for one in present}
    for name, spec in specs.items():
        with outcome.attempt("connections", name):
            connection = stored.pop(name, None)
            if connection:
                _update(outcome, member, connection, spec)
            else:
                _create(outcome, member, name, spec)
    return list(stored.values())


def prune_connections(outcome: Outcome, member: Member, others: list[Connection], section: object) -> None:
    for connection in others:
        if connection.scheme == UPLOADS or is_site_database(connection):
            continue  # The site made these, and they hold data.
        user = find_user_of(connection) if outcome.request.prune else None
        reason = f"the workflow {user} uses it" if user else ""
        if outcome.may_remove("connection", connection.name, section=section, reason=reason):
            with outcome.attempt("connections"), outcome.change("connection", connection.name, "removed"):
                delete_connection(member=member, connection=connection)


def list_hosts(tenant: TenantSpec) -> Iterator[str]:
    for name, spec in (tenant.connections or {}).items():
        try:
            if spec.agent in (None, "", DEFAULT_AGENT):
                yield parse_url(name, spec.url or "").host
                if via := spec.parts.get("via"):
                    yield parse_bastion(name, via).host
        except StepError:
            continue  # The rehearsal reports it.


def _create(outcome: Outcome, member: Member, name: str, spec: ConnectionSpec) -> None:
    if not spec.url:
        raise Invalid(f"There is no connection {name} yet, so it needs a `url`.")
    details: list[str] = []
    with outcome.change("connection", name, "created", details):
        connection = add_connection(
            member=member,
            name=name,
            url=spec.url,
            password=spec.password or "",
            parts=spec.parts,
            agent=spec.agent,
            description=spec.description or "",
            watermarks=outcome.request.watermarks,
        )
        details += [
            connection.address.full_address,
            *_compare_parts(None, services.read_endpoint(connection)),
        ]
        if limits := _compare_roles(connection, spec):
            details += limits
            _limit(member, connection, spec)


def _update(outcome: Outcome, member: Member, connection: Connection, spec: ConnectionSpec) -> None:
    url, password = spec.url or connection.display_url, spec.password or ""
    before = services.read_endpoint(connection)
    pin = check_pin(member.tenant_id, spec.agent, connection.agent)
    after = services.revise_endpoint(connection, url=url, password=password, parts=spec.parts, **pin)
    if spec.agent is None and before.pinned_to and after.secrets and after != before:
        # Otherwise it would be sent to whatever agent the tenant's members have chosen.
        raise Invalid(f"The connection {connection} has the agent {connection.agent}. Give its `agent` too.")
    if "via" not in spec.parts and after.bastion and after.secrets and after != before:
        raise Invalid(f"The connection {connection} has an SSH bastion. Give its `via` too.")
    if not spec.url and after.secrets != before.secrets:
        # Otherwise it would be sent to whatever address the tenant's members have chosen.
        raise Invalid(f"Give the `url` of the connection {connection.name} beside its secret.")
    details = [
        *([] if before == after else compare({"url": before.display_url}, {"url": after.display_url})),
        *compare({"agent": before.pinned_to or DEFAULT_AGENT}, {"agent": after.pinned_to or DEFAULT_AGENT}),
        *compare({"via": before.options.get("via", "none")}, {"via": after.options.get("via", "none")}),
        *_compare_parts(before, after),
        *compare({"description": connection.description}, {"description": spec.description}),
    ]
    limits = _compare_roles(connection, spec)
    if not (details or limits):
        return
    with outcome.change("connection", connection.name, "updated", details + limits):
        if details:
            change_connection(
                member=member,
                connection=connection,
                url=url,
                password=password,
                parts=spec.parts,
                agent=spec.agent,
                description=spec.description,
                watermarks=outcome.request.watermarks,
            )
        if limits:
            _limit(member, connection, spec)


def _compare_parts(before: Endpoint | None, after: Endpoint) -> Iterator[str]:
    """Name the passwords, keys and certificates that differ, and never their values."""
    old, new = _read_parts(before) if before else {}, _read_parts(after)
    for name in new | old:
        if old.get(name) != new.get(name):
            verb = "removed" if name not in new else "changed" if name in old else "set"
            yield f"{name} {verb}"


def _read_parts(endpoint: Endpoint) -> dict[str, str]:
    in_url = kind.options if (kind := get_kind(endpoint.scheme)) else ()
    beside_url = {name: text for name, text in endpoint.options.items() if name not in (*in_url, "via")}
    return {**endpoint.secrets, **beside_url}


def _compare_roles(connection: Connection, spec: ConnectionSpec) -> list[str]:
    if spec.roles is None:
        return []
    stored = sorted(role.name for role in connection.roles.all()) if connection.is_limited else EVERY_ROLE
    wanted = EVERY_ROLE if spec.roles == (EVERY_ROLE,) else sorted(set(spec.roles))
    return compare({"roles": stored}, {"roles": wanted})


def _limit(member: Member, connection: Connection, spec: ConnectionSpec) -> None:
    roles = None if spec.roles == (EVERY_ROLE,) else spec.roles
    services.limit_connection(member=member, connection=connection, roles=roles)
