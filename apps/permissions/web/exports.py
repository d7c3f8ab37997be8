"""The audit trail, as an export."""

from typing import Any

from django.db.models import F, QuerySet
from django.http import QueryDict

from apps.core.errors import Invalid
from apps.exports.sources import Column, Source
from apps.permissions.audit_details import summarise
from apps.permissions.models import AuditEvent, Channel
from apps.permissions.web.filters import AuditFilterSet, SiteAuditFilterSet

COLUMNS = {
    "id": Column("ID", "id"),
    "tenant": Column("Tenant", "tenant__slug"),
    "at": Column("When", "at", is_time=True),
    "actor": Column("Who", "actor"),
    "channel": Column("Through", "channel", dict(Channel.choices)),
    "action": Column("Action", "action"),
    "subject": Column("Subject", "subject"),
    "details": Column("Details as JSON", "details"),
    # A query returns a field only once, unless it is given as an expression.
    "summary": Column("Details", F("details"), convert=summarise),
}


class AuditSource(Source):
    name = "audit"
    default_columns = tuple(COLUMNS)

    def get_rows(self) -> QuerySet[AuditEvent]:
        if self.member is None:
            return AuditEvent.objects.all()
        if not self.member.role.is_admin:
            self.member.deny("admin")
        return AuditEvent.objects.restrict(self.member)

    def find_rows(self, query: QueryDict, *, for_scripts: bool) -> QuerySet[Any]:
        kind = AuditFilterSet if self.member else SiteAuditFilterSet
        filters = kind(query, self.get_rows(), member=self.member)
        if not for_scripts and filters.errors:
            raise Invalid(" ".join(filters.list_problems()))
        return filters.require_rows(also_known=() if for_scripts else query)

    def get_columns(self) -> dict[str, Column]:
        return COLUMNS
