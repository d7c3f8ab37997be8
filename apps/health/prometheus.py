"""Each workflow's health as Prometheus series."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from apps.core.db.locks import database_now
from apps.health.assess import classify
from apps.monitoring.prometheus import make_gauge
from apps.tenants.models import Tenant
from apps.workflows.models import Workflow

LABELS = ["tenant", "workflow"]


class HealthCollector(Collector):
    def collect(self) -> Iterator[GaugeMetricFamily]:
        slugs = dict(Tenant.objects.values_list("pk", "slug"))
        found = {
            (slugs[one.tenant_id], one.workflow_name): one
            for one in classify(Workflow.objects.order_by(), database_now())
            if one.tenant_id in slugs  # unless it was added a moment ago
        }
        yield make_gauge(
            "workflow_health",
            "1, with the workflow's health as a label.",
            [*LABELS, "health"],
            {(*key, one.health.value): 1 for key, one in found.items()},
        )
        yield make_gauge(
            "workflow_unhealthy",
            "1 if the workflow is failing or stale, and otherwise 0.",
            LABELS,
            {key: int(one.is_unhealthy) for key, one in found.items()},
        )
        yield make_gauge(
            "workflow_data_timestamp_seconds",
            "When the workflow last brought new data.",
            LABELS,
            {key: one.data_as_of.timestamp() for key, one in found.items() if one.data_as_of},
        )
