from django.db.models import Q

from apps.core.db.search import label_values
from apps.permissions.audit_details import LABELS
from apps.permissions.models import Channel
from apps.ui import filters

SEARCH_FIELDS = ("actor", "action", "subject", "details")
SEARCH_LABELS = [
    *label_values("channel", Channel.choices),
    *((Q(details__has_key=key) | Q(details__before__has_key=key), label) for key, label in LABELS.items()),
]
SORT_KEYS = {"at": "id", "actor": "actor", "channel": "channel", "action": "action", "subject": "subject"}


class AuditFilterSet(filters.FilterSet):
    q = filters.SearchFilter(fields=SEARCH_FIELDS, labels=SEARCH_LABELS)
    at = filters.DateRangeFilter(column="at", label="When")
    actor = filters.ValueListFilter(column="actor", label="Who")
    channel = filters.ValueListFilter(column="channel", label="Through", choices=Channel.choices)
    action = filters.ValueListFilter(column="action", label="Action")
    subject = filters.TextFilter(column="subject", label="Subject")
    sort = filters.SortFilter(SORT_KEYS, default="-at")


class SiteAuditFilterSet(AuditFilterSet):
    q = filters.SearchFilter(fields=[*SEARCH_FIELDS, "tenant__slug"], labels=SEARCH_LABELS)
    tenant = filters.ValueListFilter("tenant__slug", column="tenant", label="Tenant")
    sort = filters.SortFilter({**SORT_KEYS, "tenant": "tenant__slug"}, default="-at")
