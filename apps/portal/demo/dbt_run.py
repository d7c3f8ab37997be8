"""A dbt run, as its OpenLineage client would report it."""

from datetime import timedelta
from typing import Any
from uuid import uuid4

from django.utils import timezone

from apps.interop.openlineage.intake import accept_event
from apps.permissions.members import command_line_member
from apps.tenants.models import Tenant

MODELS = {"stg_orders": 28_412, "stg_stock": 640, "customer_value": 1_873}


def report_dbt_run(tenant: Tenant) -> None:
    member, began = command_line_member(tenant), timezone.now() - timedelta(minutes=50)

    def send(job: dict[str, Any], kind: str, second: int, **more: Any) -> None:
        time = (began + timedelta(seconds=second)).isoformat()
        accept_event(member, {**job, "eventType": kind, "eventTime": time, **more})

    root = {"run": {"runId": str(uuid4())}, "job": {"namespace": "dbt", "name": "dbt-marts"}}
    send(root, "START", 0)
    for index, (name, rows) in enumerate(MODELS.items()):
        run = {"runId": str(uuid4()), "facets": {"parent": root}}
        model = {"run": run, "job": {"namespace": "dbt", "name": name}}
        facets: dict[str, Any] = {"outputStatistics": {"rowCount": rows}}
        if name == "customer_value":
            check = {"assertion": "not_null", "column": "email", "success": False}
            facets["dataQualityAssertions"] = {"assertions": [check]}
        send(model, "START", 2 + 14 * index)
        send(model, "COMPLETE", 15 + 14 * index, outputs=[{"name": name, "outputFacets": facets}])
    send(root, "COMPLETE", 45)
