from collections.abc import Sequence
from typing import Any

from django.db.models import QuerySet
from django.db.models.functions import Coalesce

from apps.execution.actions.force_release import explain_no_release
from apps.locks.models import Lock
from apps.locks.waits import find_holders
from apps.locks.web.filters import AllLocksFilterSet, LockFilterSet
from apps.locks.web.tables import LockTable, SiteLockTable
from apps.portal.web import watches as watch
from apps.runs.web.tables import run_url
from apps.tenants.admin import act_in
from apps.ui import webparts
from apps.ui.grid import Grid
from apps.ui.requests import TenantRequest


class LockGrid(Grid):
    id = "locks"
    title = "Locks"
    template_name = "locks/grid.html"
    filterset_class = LockFilterSet
    # Together these list each table's holder, and then its queue in order.
    default_sort = "label"
    tie_breaker = "pk"
    empty_title = "No table is locked"
    empty_hint = "A step locks the tables that it writes. It shows here while it runs, or waits its turn."
    no_match_title = "No locks found"
    watches: watch.Watchers = (watch.audit, watch.locks)

    def get_locks(self) -> QuerySet[Lock]:
        raise NotImplementedError

    def get_queryset(self) -> QuerySet[Lock]:
        locks = self.get_locks().select_related("node__run__tenant")
        return locks.annotate(since=Coalesce("acquired_at", "requested_at"))

    def get_row_url(self, record: Lock) -> str:
        return run_url(record.node.run)

    def is_busy(self, record: Lock) -> bool:
        return record.state != Lock.State.UNSETTLED


class Locks(LockGrid):
    request: TenantRequest
    table_class = LockTable

    def get_locks(self) -> QuerySet[Lock]:
        return Lock.objects.restrict(self.request.member, "view")

    def add_details(self, records: Sequence[Any]) -> None:
        member = self.request.member
        waits = find_holders(member, records)
        for lock in records:
            lock.wait, lock.refusal = waits.get(lock.pk), explain_no_release(member, lock)


class AllLocks(LockGrid):
    """Every tenant's locks, for the site console."""

    table_class = SiteLockTable
    filterset_class = AllLocksFilterSet

    def get_locks(self) -> QuerySet[Lock]:
        return Lock.objects.all()

    def add_details(self, records: Sequence[Any]) -> None:
        for lock in records:
            lock.refusal = explain_no_release(act_in(lock.node.run.tenant, self.request), lock)


webparts.register(webparts.WebPart(Locks.title, Locks))
