from django.db.models import Exists, OuterRef, Q

from apps.alerts.causes import KINDS_WITH_CAUSES
from apps.alerts.models import Delivery, Kind
from apps.core.db.search import label_values
from apps.runs.models import Run
from apps.runs.web.filters import match_problem
from apps.ui import filters

STATES = [("open", "Open"), ("recovered", "Recovered")]
SEARCH_FIELDS = ("workflow__name", "reason", "recovery", "error_code")
LABELS = [
    *label_values("state", STATES),
    *label_values("kind", Kind.choices),
    (Q(is_muted=True, closed_at=None), "muted"),
]


class IncidentSearch(filters.SearchFilter):
    """Also finds an open incident by its run's error or warning."""

    def match_word(self, word: str) -> Q:
        runs = Run.objects.restrict(self.member) if self.member else Run.objects.all()
        has_error = Exists(runs.filter(match_problem(self.member, word), pk=OuterRef("run")))
        return super().match_word(word) | Q(has_error, kind__in=KINDS_WITH_CAUSES, closed_at=None)


class IncidentFilterSet(filters.FilterSet):
    q = IncidentSearch(fields=SEARCH_FIELDS, labels=LABELS)
    state = filters.ValueListFilter(column="state", label="State", choices=STATES)
    kind = filters.ValueListFilter(column="kind", label="Alert", choices=Kind.choices)
    workflow = filters.ValueListFilter("workflow__name", column="workflow", label="Workflow")


class SiteIncidentFilterSet(IncidentFilterSet):
    q = IncidentSearch(fields=[*SEARCH_FIELDS, "tenant__name", "tenant__slug"], labels=LABELS)
    tenant = filters.ValueListFilter("tenant__slug", column="tenant", label="Tenant")


class DeliveryFilterSet(filters.FilterSet):
    state = filters.ValueListFilter(column="state", label="State", choices=Delivery.State.choices)
