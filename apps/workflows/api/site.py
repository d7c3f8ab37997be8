"""Every tenant's workflows and schedules in the site API."""

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import mixins, serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.core.bulk import act_on_each
from apps.permissions.api.base import SiteViewSet
from apps.permissions.members import act_as
from apps.runs.api.actions import RunIdsSerializer
from apps.ui import filters
from apps.ui.api.base import read
from apps.ui.bulk_actions import describe_outcomes, present_outcomes
from apps.workflows.api.serializers import ScheduleSerializer, SwitchSerializer
from apps.workflows.models import Schedule, Workflow
from apps.workflows.schedules import switch_schedule
from apps.workflows.web.filters import SiteScheduleFilterSet


class SiteWorkflowSerializer(serializers.ModelSerializer[Workflow]):
    tenant = serializers.CharField(source="tenant.slug")
    version = serializers.IntegerField(source="version.number", allow_null=True)

    class Meta:
        model = Workflow
        fields = ["id", "tenant", "name", "type", "description", "version", "created_at", "archived_at"]


class SiteWorkflowFilterSet(filters.FilterSet):
    q = filters.SearchFilter(
        fields=["name", "description", "tenant__name", "tenant__slug", "type__name"], id_field="pk"
    )
    tenant = filters.ValueListFilter("tenant__slug", label="Tenant")
    name = filters.ValueListFilter(label="Name")
    type = filters.ValueListFilter(label="Type")


@extend_schema_view(
    list=extend_schema(summary="List every tenant's workflows, archived ones too"),
    retrieve=extend_schema(summary="Get any tenant's workflow"),
)
class SiteWorkflowViewSet(mixins.ListModelMixin, mixins.RetrieveModelMixin, SiteViewSet):
    """For a definition, or to change or start one, call `workflows/` with the header `Towpath-Tenant`."""

    queryset = Workflow.objects.select_related("tenant", "version").defer("version__source").order_by("id")
    serializer_class = SiteWorkflowSerializer
    filterset_class = SiteWorkflowFilterSet


class SiteScheduleSerializer(ScheduleSerializer):
    id = serializers.IntegerField(source="workflow_id", help_text="Its workflow's.")
    tenant = serializers.CharField(source="workflow.tenant.slug")

    class Meta(ScheduleSerializer.Meta):
        model = Schedule
        fields = ["id", "tenant", *ScheduleSerializer.Meta.fields]


class ScheduleFilterSet(SiteScheduleFilterSet):
    enabled = filters.BooleanFilter("schedule__is_enabled", label="Enabled")


class SwitchByIdsSerializer(RunIdsSerializer, SwitchSerializer):
    pass


class SiteScheduleViewSet(SiteViewSet):
    serializer_class = SiteScheduleSerializer
    filterset_class = ScheduleFilterSet

    def get_queryset(self) -> QuerySet[Workflow]:
        scheduled = Workflow.objects.filter(schedule__isnull=False, archived_at=None)
        return scheduled.select_related("tenant", "schedule").order_by("id")

    @extend_schema(summary="List every tenant's schedules")
    def list(self, request: Request) -> Response:
        schedules = [workflow.schedule for workflow in self.read_page()]
        return self.get_paginated_response(self.get_serializer(schedules, many=True).data)

    @extend_schema(
        summary="Switch several schedules, of any tenants",
        request=SwitchByIdsSerializer,
        responses=describe_outcomes("SiteSchedule", id=serializers.IntegerField()),
    )
    @action(detail=False, methods=["post"])
    def switch(self, request: Request) -> Response:
        body = read(SwitchByIdsSerializer, request.data)

        def switch_one(workflow: Workflow) -> None:
            member = act_as(self.admin, workflow.tenant)
            switch_schedule(member=member, workflow=workflow, enabled=body["enabled"])

        found = Workflow.objects.select_related("tenant").in_bulk(body["ids"])
        return present_outcomes(act_on_each(body["ids"], found, switch_one), "id")
