from django.db.models import Q

from apps.core.db.search import label_values, match_text
from apps.permissions.audit_details import LABELS
from apps.permissions.models import AUDIT_SEARCH_FIELDS, Channel
from apps.tenants.models import Tenant
from apps.ui import filters


def _match_key(key: str) -> Q:
    # Only the first test has an index.
    return match_text(["details"], f'"{key}"') & (Q(details__has_key=key) | Q(details__before__has_key=key))


SEARCH_LABELS = [
    *label_values("channel", Channel.choices),
    *((_match_key(key), label) for key, label in LABELS.items()),
]
SORT_KEYS = {"at": "id", "actor": "actor", "channel": "channel", "action": "action", "subject": "subject"}


class AuditFilterSet(filters.FilterSet):
    q = filters.SearchFilter(fields=AUDIT_SEARCH_FIELDS, labels=SEARCH_LABELS)
    at = filters.DateRangeFilter(column="at", label="When")
    actor = filters.ValueListFilter(column="actor", label="Who")
    channel = filters.ValueListFilter(column="channel", label="Through", choices=Channel.choices)
    action = filters.ValueListFilter(column="action", label="Action")
    subject = filters.TextFilter(column="subject", label="Subject")
    sort = filters.SortFilter(SORT_KEYS, default="-at")


class SiteAuditSearch(filters.SearchFilter):
    def match_word(self, word: str) -> Q:
        # As a join, this alternative would keep the others from using their index.
        return super().match_word(word) | Q(
            tenant__in=list(Tenant.objects.filter(match_text(["slug"], word)))
        )


class SiteAuditFilterSet(AuditFilterSet):
    q = SiteAuditSearch(fields=AUDIT_SEARCH_FIELDS, labels=SEARCH_LABELS)
    tenant = filters.ValueListFilter("tenant__slug", column="tenant", label="Tenant")
    sort = filters.SortFilter({**SORT_KEYS, "tenant": "tenant__slug"}, default="-at")
