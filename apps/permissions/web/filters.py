from apps.core.db.search import label_values
from apps.permissions.models import Channel
from apps.ui import filters

SEARCH_FIELDS = ("actor", "action", "subject", "details")
SORT_KEYS = {"at": "id", "actor": "actor", "channel": "channel", "action": "action", "subject": "subject"}


class AuditFilterSet(filters.FilterSet):
    q = filters.SearchFilter(fields=SEARCH_FIELDS, labels=label_values("channel", Channel.choices))
    at = filters.DateRangeFilter(column="at", label="When")
    actor = filters.ValueListFilter(column="actor", label="Who")
    channel = filters.ValueListFilter(column="channel", label="Through", choices=Channel.choices)
    action = filters.ValueListFilter(column="action", label="Action")
    subject = filters.TextFilter(column="subject", label="Subject")
    sort = filters.SortFilter(SORT_KEYS, default="-at")


class SiteAuditFilterSet(AuditFilterSet):
    q = filters.SearchFilter(
        fields=[*SEARCH_FIELDS, "tenant__slug"], labels=label_values("channel", Channel.choices)
    )
    tenant = filters.ValueListFilter("tenant__slug", column="tenant", label="Tenant")
    sort = filters.SortFilter({**SORT_KEYS, "tenant": "tenant__slug"}, default="-at")
