"""Every tenant's nodes and running tasks in the site API."""

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import mixins, serializers
from rest_framework.request import Request
from rest_framework.response import Response

from apps.nodes.api.serializers import NodeSerializer, TaskSerializer
from apps.nodes.metrics.flat import DEFERRED_FIELDS
from apps.nodes.metrics.running_tasks import describe_task, find_running
from apps.nodes.models import NODE_SEARCH_FIELDS, Node
from apps.permissions.api.base import SiteViewSet, with_tenant
from apps.runs.status import Status
from apps.ui import filters


class SiteNodeSerializer(NodeSerializer):
    tenant = serializers.CharField(source="tenant.slug")
    worker = serializers.CharField(allow_blank=True)  # type: ignore[assignment]
    trace = loop = None  # type: ignore[assignment]

    class Meta(NodeSerializer.Meta):
        fields = [
            *("tenant", "run", "agent"),
            *(name for name in NodeSerializer.Meta.fields if name not in ("trace", "loop")),
        ]


class SiteTaskFilterSet(filters.FilterSet):
    # The node's own tenant column has no index.
    tenant = filters.ValueListFilter("run__tenant__slug", label="Tenant")


class SiteNodeFilterSet(SiteTaskFilterSet):
    q = filters.SearchFilter(fields=NODE_SEARCH_FIELDS, id_field="pk")
    run = filters.NumberFilter(label="Run")
    status = filters.ValueListFilter(label="Status", choices=Status.choices)


@extend_schema_view(
    list=extend_schema(summary="List every tenant's nodes, newest first"),
    retrieve=extend_schema(summary="Get any tenant's node"),
)
class SiteNodeViewSet(mixins.ListModelMixin, mixins.RetrieveModelMixin, SiteViewSet):
    serializer_class = SiteNodeSerializer
    filterset_class = SiteNodeFilterSet

    def get_queryset(self) -> QuerySet[Node]:
        nodes = Node.objects.exclude(run__status=Status.NO_WORK).select_related("tenant")
        return nodes.defer(*DEFERRED_FIELDS).order_by("-id")


class SiteTaskViewSet(SiteViewSet):
    serializer_class = with_tenant(TaskSerializer, "node.tenant.slug")
    filterset_class = SiteTaskFilterSet

    def get_queryset(self) -> QuerySet[Node]:
        return find_running(Node.objects.all())

    @extend_schema(summary="List every tenant's running tasks")
    def list(self, request: Request) -> Response:
        tasks = [describe_task(node, show_host=True) for node in self.read_page()]
        return self.get_paginated_response(self.get_serializer(tasks, many=True).data)
