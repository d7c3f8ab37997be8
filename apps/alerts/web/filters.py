from django.db.models import Q
from django.utils.functional import cached_property

from apps.alerts.causes import KINDS_WITH_CAUSES
from apps.alerts.models import Delivery, Kind
from apps.core.db.id_lists import list_ids
from apps.core.db.search import label_values
from apps.runs.models import Run
from apps.runs.web.filters import match_problem
from apps.ui import filters
from apps.ui.pagination import among

STATES = [("open", "Open"), ("recovered", "Recovered")]
HAS_CAUSE = Q(kind__in=KINDS_WITH_CAUSES, closed_at=None, run__isnull=False)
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
        found = runs.filter(among(self._open_runs), match_problem(self.member, word)).order_by()
        return super().match_word(word) | Q(HAS_CAUSE, run__in=list_ids(found.values_list("pk", flat=True)))

    @cached_property
    def _open_runs(self) -> list[int]:
        return list(self.rows.filter(HAS_CAUSE).order_by().values_list("run", flat=True))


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
