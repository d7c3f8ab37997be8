"""The audit trail, as a list."""

from typing import Any

import django_tables2 as tables
from django.db.models import QuerySet
from django.template.loader import render_to_string

from apps.permissions.audit_details import list_lines
from apps.permissions.models import AuditEvent
from apps.permissions.web.filters import AuditFilterSet, SiteAuditFilterSet
from apps.portal.web import watches as watch
from apps.ui.columns import ExactTimeColumn, NameColumn, TextColumn, styled
from apps.ui.grid import Grid
from apps.ui.requests import TenantRequest


class AuditTable(tables.Table):  # type: ignore[misc]
    at = ExactTimeColumn("When", attrs=styled("tp-time tp-bare"))
    actor = TextColumn("Who")
    channel = tables.Column("Through", attrs=styled("tp-tight tp-minor"))
    action = tables.Column("Action", attrs=styled("tp-status-cell"))
    subject = NameColumn("Subject")
    details = tables.Column("Details", orderable=False, default="", attrs=styled("tp-wrap tp-wide tp-bare"))

    def render_details(self, value: dict[str, Any]) -> str:
        return render_to_string("permissions/audit_details.html", {"lines": list_lines(value)})


class SiteAuditTable(AuditTable):
    tenant = TextColumn("Tenant", accessor="tenant__slug")

    class Meta:
        sequence = ("at", "tenant", "...")


class AuditGrid(Grid):
    id = "audit"
    title = "Audit trail"
    template_name = "permissions/audit.html"
    default_sort = "-at"
    no_match_title = "No entries found"
    watches = (watch.audit,)


class AuditTrail(AuditGrid):
    request: TenantRequest
    table_class = AuditTable
    filterset_class = AuditFilterSet

    def get_queryset(self) -> QuerySet[AuditEvent]:
        self.request.member.require_admin()
        return AuditEvent.objects.restrict(self.request.member)


class SiteAuditTrail(AuditGrid):
    table_class = SiteAuditTable
    filterset_class = SiteAuditFilterSet

    def get_queryset(self) -> QuerySet[AuditEvent]:
        return AuditEvent.objects.select_related("tenant")
