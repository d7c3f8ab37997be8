from apps.permissions.models import Channel
from apps.ui import filters

SORT_KEYS = {"at": "id", "actor": "actor", "channel": "channel", "action": "action", "subject": "subject"}


class AuditFilterSet(filters.FilterSet):
    q = filters.SearchFilter(fields=["actor", "action", "subject"])
    at = filters.DateRangeFilter(column="at", label="When")
    actor = filters.ValueListFilter(column="actor", label="Who")
    channel = filters.ValueListFilter(column="channel", label="Through", choices=Channel.choices)
    action = filters.ValueListFilter(column="action", label="Action")
    subject = filters.TextFilter(column="subject", label="Subject")
    sort = filters.SortFilter(SORT_KEYS, default="-at")


class SiteAuditFilterSet(AuditFilterSet):
    tenant = filters.ValueListFilter("tenant__slug", column="tenant", label="Tenant")
    sort = filters.SortFilter({**SORT_KEYS, "tenant": "tenant__slug"}, default="-at")
