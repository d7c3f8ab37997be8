"""Every tenant's workflows' health in the site API."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from apps.core.db.locks import database_now
from apps.health.api.status import WorkflowStatusSerializer
from apps.health.assess import UNHEALTHY, assess
from apps.health.web.filters import HealthFilter
from apps.permissions.api.base import SiteViewSet
from apps.ui import filters
from apps.workflows.models import Workflow


class SiteStatusFilterSet(filters.FilterSet):
    # In this order, only the workflows that the first two leave are assessed.
    tenant = filters.ValueListFilter("tenant__slug", label="Tenant")
    workflow = filters.ValueListFilter("name", label="Workflow")
    health = HealthFilter()
    unhealthy = filters.SwitchFilter(label="Only failing and stale workflows", method="filter_unhealthy")

    def filter_unhealthy(self, workflows: filters.Rows, name: str, value: bool) -> filters.Rows:
        return HealthFilter().filter(workflows, UNHEALTHY if value else ())


class SiteStatusViewSet(SiteViewSet):
    queryset = (
        Workflow.objects.filter(archived_at=None).select_related("tenant").order_by("tenant__slug", "name")
    )
    serializer_class = WorkflowStatusSerializer
    filterset_class = SiteStatusFilterSet

    @extend_schema(summary="List the health of every tenant's workflows")
    def list(self, request: Request) -> Response:
        page = self.read_page()
        found: Any = assess(self.get_queryset().filter(pk__in=[one.pk for one in page]), database_now())
        context = {"slugs": {one.tenant_id: one.tenant.slug for one in page}}
        return self.get_paginated_response(WorkflowStatusSerializer(found, many=True, context=context).data)
