"""Convert stored connections to the engine's endpoints."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from django.conf import settings
from django.db.models import QuerySet

from apps.connections.encryption import decrypt
from apps.connections.models import Allowance, Connection
from apps.core.db.prepared import prepared
from apps.engine.endpoints import Access, Endpoint
from apps.engine.errors import StepError

SITE_DATABASE_BYTES = 5_000_000_000


def find_access(tenant_id: int) -> Access:
    """Return what a tenant's connections may reach. It is not cached, so a removal applies at once."""
    allowed = _read_allowances(tenant_id)
    return Access(
        networks=tuple(value for kind, value in allowed if kind == Allowance.Kind.NETWORK),
        folders=tuple(Path(value) for kind, value in allowed if kind == Allowance.Kind.FOLDER),
        portal_urls=tuple(settings.TOWPATH_PORTAL_URLS),
        private_paths=tuple(settings.TOWPATH_PRIVATE_PATHS),
        home=locate_site_database(tenant_id).parent,
    )


def load_endpoints(
    tenant_id: int, names: Collection[str], access: Access | None = None
) -> dict[str, Endpoint]:
    connections = {one.name: one for name in names for one in _read_connection(tenant_id, name)}
    if missing := sorted(set(names) - set(connections)):
        raise StepError("connection_missing", f"There is no connection named {missing[0]}. Add it.")
    access = access or find_access(tenant_id)
    return {name: unseal(connection, access) for name, connection in connections.items()}


def explain_other_agent(connection: str, pinned_to: str, agent: str | None) -> str:
    """Return why a workflow that runs on `agent` may not use a connection, or "" if it may."""
    if pinned_to in ("", agent):
        return ""
    advice = (
        f"Change the workflow to `agent: {pinned_to}`. One workflow cannot use connections of two agents."
        if agent
        else f"Add `agent: {pinned_to}` to the workflow."
    )
    return f"Only the agent {pinned_to} can reach the connection `{connection}`. {advice}"


def explain_not_shared(connection: str, agent: str) -> str:
    return (
        f"The remote agent {agent} would get the password or key of the connection `{connection}`. "
        f"A site admin can allow that, on the connection's form or with `towpath connection share`."
    )


def unseal(connection: Connection, access: Access) -> Endpoint:
    limit = SITE_DATABASE_BYTES if is_site_database(connection) else None
    shared_with = tuple(connection.shared_with)
    return replace(
        connection.address,
        secrets=decrypt(connection.sealed_secrets, owner=connection.name),
        access=replace(
            access, trusted=connection.is_trusted, max_database_bytes=limit, shared_with=shared_with
        ),
    )


def hide_site(access: Access) -> Access:
    """Return what a remote agent may know of an access: nothing of the portal's own services and files."""
    return Access(access.trusted, access.networks, access.folders)


def hand_to_agent(endpoint: Endpoint, agent: str) -> Endpoint:
    """Return an endpoint as a remote agent gets it. Raise StepError if it may not, or cannot reach it."""
    if any(endpoint.secrets.values()) and agent not in (endpoint.pinned_to, *endpoint.access.shared_with):
        raise StepError("not_shared", explain_not_shared(endpoint.name, agent))
    home = endpoint.access.home
    if home and endpoint.path and Path(os.path.normpath(endpoint.path)).is_relative_to(home.parent):
        raise StepError(
            "not_on_agent",
            f"The site keeps connection {endpoint.name} on its own disk, which the remote agent {agent} "
            "cannot reach. Use a database server or a bucket that both can reach, or run this on a worker.",
        )
    return replace(endpoint, access=hide_site(endpoint.access), agent=agent)


def is_site_database(connection: Connection) -> bool:
    return connection.path == str(locate_site_database(connection.tenant_id))


def locate_site_database(tenant_id: int) -> Path:
    """Return the path of the SQLite file that the site keeps for a tenant that has no database."""
    return Path(settings.TOWPATH_HOME, "tenants", str(tenant_id), "warehouse.db")


@prepared
def _read_allowances(tenant_id: int) -> QuerySet[Allowance, tuple[str, str]]:
    return Allowance.objects.filter(tenant=tenant_id).values_list("kind", "value")


@prepared
def _read_connection(tenant_id: int, name: str) -> QuerySet[Connection]:
    return Connection.objects.filter(tenant=tenant_id, name=name)
