from apps.alerts.models import Delivery, Kind
from apps.ui import filters

STATES = [("open", "Open"), ("recovered", "Recovered")]


class IncidentFilterSet(filters.FilterSet):
    q = filters.SearchFilter(fields=["workflow__name", "reason"])
    state = filters.ValueListFilter(column="state", label="State", choices=STATES)
    kind = filters.ValueListFilter(column="kind", label="Alert", choices=Kind.choices)
    workflow = filters.ValueListFilter("workflow__name", column="workflow", label="Workflow")


class SiteIncidentFilterSet(IncidentFilterSet):
    q = filters.SearchFilter(fields=["workflow__name", "reason", "tenant__name", "tenant__slug"])
    tenant = filters.ValueListFilter("tenant__slug", column="tenant", label="Tenant")


class DeliveryFilterSet(filters.FilterSet):
    state = filters.ValueListFilter(column="state", label="State", choices=Delivery.State.choices)
