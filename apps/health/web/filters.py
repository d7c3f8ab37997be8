from collections.abc import Sequence
from typing import Any

from apps.core.db.locks import database_now
from apps.health.assess import Assessment, Health, classify
from apps.ui import filters
from apps.workflows.models import Workflow


class HealthFilter(filters.ValueListFilter):
    """Keeps the workflows with any of the chosen kinds of health."""

    def __init__(self, **options: Any) -> None:
        super().__init__(label="Health", choices=Health.choices, **options)

    def filter(self, qs: filters.Rows, value: Any) -> filters.Rows:
        if not value:
            return qs
        return qs.filter(pk__in=[one.workflow_id for one in classify_rows(qs) if one.health in value])

    def list_choices(self, rows: filters.Rows, chosen: Sequence[str] = ()) -> list[tuple[str, str]]:
        found = {one.health for one in classify_rows(rows)}
        return [(value, label) for value, label in self.labels.items() if value in found or value in chosen]


def classify_rows(rows: filters.Rows) -> list[Assessment]:
    return classify(Workflow.objects.filter(pk__in=rows.values("pk")), database_now())


class StatusFilterSet(filters.FilterSet):
    workflow = filters.ValueListFilter("name", label="Workflow")
    health = HealthFilter()
