"""What deleting a tenant removes and what it leaves, for the confirmation."""

from collections.abc import Sequence
from dataclasses import dataclass

from django.conf import settings
from django.db.models import Exists, OuterRef

from apps.alerts.models import Channel
from apps.cdc.models import Subscription
from apps.connections.endpoints import is_site_database
from apps.connections.models import Connection, Upload
from apps.ops.tenants.rows import find_sole_users
from apps.tenants.models import Tenant
from apps.workflows.models import TableUse

MAX_NAMED = 20


@dataclass(frozen=True)
class DeletionSummary:
    counts: dict[str, int]  # of what goes
    users: list[str]  # whose accounts go
    tables: list[str]  # and files, that its workflows have written and that stay
    shared_tables: list[str]  # those of them that another tenant writes too
    slots: list[str]  # the replication slots that Towpath drops
    # The same facts, and the rest, in sentences.
    goes: list[str]
    stays: list[str]


def describe_deletion(*, tenant: Tenant) -> DeletionSummary:
    """Say what deleting a tenant would do. This changes nothing, and connects to nothing."""
    connections = list(Connection.objects.filter(tenant=tenant))
    hosted = [one.name for one in connections if is_site_database(one)]
    counts = {
        "workflows": tenant.workflows.count(),
        "runs": tenant.runs.count(),
        "connections": len(connections),
        "uploads": Upload.objects.filter(connection__tenant=tenant).count(),
        "members": tenant.members.count(),
        "tokens": tenant.tokens.count(),
        "invitations": tenant.invitations.count(),
        "alert_channels": Channel.objects.filter(tenant=tenant).count(),
        "audit_entries": tenant.audit_events.count(),
    }
    users = list(find_sole_users(tenant).order_by("username").values_list("username", flat=True))
    tables, shared = _list_tables(tenant, hosted)
    slots = list(Subscription.objects.filter(tenant=tenant, has_slot=True))
    dropped = [one for one in slots if not (one.is_owners or one.is_stray)]
    active = tenant.runs.active().count()
    goes = {
        f"{_format_counts(counts)}.": True,
        "Every definition, log, rejected row, listener's body, export, dashboard figure and alert, its "
        "connections' secrets, and its key for `mask`.": True,
        f"Its active runs ({active:,}), which are stopped first.": active,
        f"The database that this site keeps for it, with all its tables: {_join(hosted)}.": hosted,
        f"The accounts of the users who belong to no other tenant: {_join(users)}.": users,
        f"Its replication slots and their publications: {_join([_name_slot(one) for one in dropped])}. If a "
        "source cannot be reached, Towpath keeps that connection's secrets and goes on trying. Leftover "
        "slots then shows the slot, with the SQL that drops it.": dropped,
        "The site's copies of all exports from the console, since any may hold its rows.": True,
    }
    programs = _list_programs(tenant.slug)
    stays = {
        f"The tables and files that it has written ({len(tables):,}): {_join(tables)}.": tables,
        f"Its rows in the tables that other tenants load too: {_join(shared)}.": shared,
        "Whatever its sources and targets hold. In targets, that includes Towpath's ledger, with its "
        "watermarks, and the undo journals, with copies of rows that loads changed or deleted.": True,
        **{
            f"The replication slot {_name_slot(one)}, since it may be in use elsewhere. Towpath keeps that "
            f"connection's secrets to measure it. {one.drop_advice}": True
            for one in slots
            if one not in dropped
        },
        f"The site's settings, which give these programs to any tenant named {tenant.slug}: "
        f"{_join(programs)}.": programs,
        "Backups made before the deletion ends. Restoring an earlier one brings the tenant back.": True,
        "The site's own audit trail, which records who deleted the tenant.": True,
    }
    sentences = ([text for text, applies in found.items() if applies] for found in (goes, stays))
    return DeletionSummary(counts, users, tables, shared, [one.slot for one in dropped], *sentences)


def _list_tables(tenant: Tenant, hosted: Sequence[str]) -> tuple[list[str], list[str]]:
    writes = TableUse.objects.filter(is_read=False)
    others = writes.filter(identity=OuterRef("identity")).exclude(workflow__tenant=tenant)
    own = writes.filter(workflow__tenant=tenant).annotate(is_shared=Exists(others))
    found = {
        (name or label, is_shared)
        for name, label, is_shared in own.values_list("name", "label", "is_shared")
        if label.partition(": ")[0] not in hosted and (name or not _is_ledger(label))
    }
    return sorted({name for name, _ in found}), sorted(name for name, is_shared in found if is_shared)


def _is_ledger(label: str) -> bool:
    return label.endswith(("towpath_ledger", ": the whole file"))


def _list_programs(slug: str) -> list[str]:
    site = settings.TOWPATH_PROGRAMS
    programs = {**site.tasks, **site.commands, **site.dbt, **site.taps}
    return sorted(name for name, program in programs.items() if slug in (program.tenants or ()))


def _name_slot(subscription: Subscription) -> str:
    return f"{subscription.slot} in {subscription.source['name']}"


def _format_counts(counts: dict[str, int]) -> str:
    def name(key: str, count: int) -> str:
        return (key.replace("ies", "ys").removesuffix("s") if count == 1 else key).replace("_", " ")

    return ", ".join(f"{count:,} {name(key, count)}" for key, count in counts.items())


def _join(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_NAMED:,} more" if names[MAX_NAMED:] else ""
    return ", ".join(names[:MAX_NAMED]) + more
