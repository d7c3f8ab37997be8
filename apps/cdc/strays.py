"""Finds the slots that a restored database has no record of, because they were made after its backup."""

from collections.abc import Iterator
from dataclasses import asdict

from apps.cdc.guard import ANSWER_SECONDS
from apps.cdc.models import Subscription, copy_source
from apps.connections.endpoints import find_access, unseal
from apps.connections.models import Connection
from apps.core.db.locks import database_now
from apps.engine.catalogue.builtin import POSTGRESQL
from apps.engine.cdc.log import LogOptions
from apps.engine.connectors import connect_database
from apps.engine.definition.log import LogSettings
from apps.engine.errors import StepError, Stopped
from apps.engine.monitor import Monitor

# Only those that the connection's user could drop.
LIST_SLOTS = """
    SELECT slot_name::text FROM pg_replication_slots
    WHERE database = current_database() AND slot_name ~ '^towpath_[0-9a-f]{20}$'
      AND (SELECT rolsuper OR rolreplication OR EXISTS (
               SELECT FROM pg_publication WHERE pubname = slot_name AND pubowner = pg_roles.oid)
           FROM pg_roles WHERE rolname = current_user)
"""


def adopt_strays() -> Iterator[str]:
    """Have the guard watch each such slot until a run claims it, and yield notes for the admin.

    It is never dropped, since its name does not say whose it is: another site or tenant may be using it.
    """
    for connection in list(Connection.objects.filter(scheme__in=POSTGRESQL.schemes).select_related("tenant")):
        place, monitor = f"{connection.tenant.slug}/{connection}", Monitor()
        try:
            endpoint = unseal(connection, find_access(connection.tenant_id))
            with monitor.stopping_after(ANSWER_SECONDS), connect_database(endpoint, monitor) as source:
                slots = [slot for (slot,) in source.query(LIST_SLOTS)]
        except (StepError, Stopped):
            yield f"{place} could not be searched for replication slots that were made after the backup."
            continue
        for slot in slots:
            if Subscription.objects.filter(slot=slot).exists():
                continue
            Subscription.objects.create(
                tenant=connection.tenant,
                tenant_slug=connection.tenant.slug,
                options=asdict(LogOptions(slot)),
                slot=slot,
                has_slot=True,
                is_stray=True,
                has_news=True,
                location=connection.location,
                **copy_source(connection),
                max_retained=LogSettings().max_retained,
                check_at=database_now(),
            )
            yield f"{place} has the replication slot {slot}, which the backup lacks. See Leftover slots."
