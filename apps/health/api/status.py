from typing import Any

from django.db.models import Q, QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import serializers, viewsets
from rest_framework.request import Request
from rest_framework.response import Response

from apps.core.db.locks import database_now
from apps.health.assess import Assessment, Health, assess_for
from apps.health.web.filters import StatusFilterSet
from apps.permissions.api.authentication import get_member
from apps.workflows.models import Workflow


class WorkflowStatusSerializer(serializers.Serializer[Any]):
    """Its context holds `slugs`, the tenants' slugs by id."""

    tenant = serializers.SerializerMethodField()
    workflow = serializers.CharField(source="workflow_name")
    health = serializers.ChoiceField(Health.choices)
    reason = serializers.CharField()
    data_as_of = serializers.DateTimeField(allow_null=True, help_text="When it last brought new data.")
    run = serializers.IntegerField(
        source="run_id", allow_null=True, help_text="The run that shows the cause."
    )
    error_code = serializers.CharField()

    def get_tenant(self, assessment: Assessment) -> str:
        return str(self.context["slugs"][assessment.tenant_id])


class StatusViewSet(viewsets.GenericViewSet[Workflow]):
    filterset_class = StatusFilterSet

    def get_queryset(self) -> QuerySet[Workflow]:
        return Workflow.objects.restrict(get_member(self.request), "view").filter(archived_at=None)

    @extend_schema(summary="List the workflows' health", responses=WorkflowStatusSerializer(many=True))
    def list(self, request: Request) -> Response:
        member = get_member(request)
        page = self.paginate_queryset(self.filter_queryset(self.get_queryset())) or []
        found = assess_for(member, database_now(), Q(pk__in=[workflow.pk for workflow in page]))
        context = {"slugs": {member.tenant_id: member.tenant.slug}}
        return self.get_paginated_response(WorkflowStatusSerializer(found, many=True, context=context).data)
