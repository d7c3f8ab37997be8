"""Streams' lag and leftover replication slots in the site API."""

from collections.abc import Sequence

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import mixins, serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.cdc.models import Subscription
from apps.cdc.services import forget_leftover
from apps.permissions.api.base import SiteViewSet
from apps.permissions.audit import count_tenant_deletions
from apps.ui import filters
from apps.workflows.api.serializers import LogSerializer


class SubscriptionFilterSet(filters.FilterSet):
    tenant = filters.ValueListFilter("tenant_slug", label="Tenant")


class LagSerializer(LogSerializer):
    tenant = serializers.CharField(source="tenant_slug")
    workflow = serializers.CharField(source="workflow.name")

    class Meta(LogSerializer.Meta):
        fields = ["tenant", "workflow", *LogSerializer.Meta.fields]


@extend_schema_view(list=extend_schema(summary="List every tenant's steps that follow a log, with their lag"))
class LagViewSet(mixins.ListModelMixin, SiteViewSet):
    serializer_class = LagSerializer
    filterset_class = SubscriptionFilterSet

    def get_queryset(self) -> QuerySet[Subscription]:
        live = Subscription.objects.live().filter(workflow__isnull=False, workflow__archived_at=None)
        return live.select_related("workflow")


class LeftoverSerializer(serializers.ModelSerializer[Subscription]):
    tenant = serializers.CharField(source="tenant_slug", help_text="It may have been deleted since.")
    workflow = serializers.CharField(source="workflow_name", allow_blank=True)
    retained_bytes = serializers.IntegerField(source="retained", allow_null=True)
    reason = serializers.CharField(source="explain_leftover")
    drop_sql = serializers.CharField(help_text="What drops it by hand, in that database.")

    class Meta:
        model = Subscription
        fields = [
            *("id", "slot", "tenant", "workflow", "location", "agent", "retired_at"),
            *("retained_bytes", "measured_at", "reason", "problem", "drop_sql"),
        ]


def _was_deleted(slug: str) -> bool:
    return "\0" not in slug and count_tenant_deletions(slug) > 0


@extend_schema_view(list=extend_schema(summary="List leftover replication slots"))
class LeftoverViewSet(mixins.ListModelMixin, SiteViewSet):
    """Slots that no step needs, and that Towpath cannot or may not drop."""

    serializer_class = LeftoverSerializer
    filterset_class = SubscriptionFilterSet

    def get_queryset(self) -> QuerySet[Subscription]:
        return Subscription.objects.leftovers()

    def check_tenants(self, slugs: Sequence[str]) -> None:
        """Accept a deleted tenant too, since a slot outlasts its tenant."""
        with_slots = set(self.get_queryset().values_list("tenant_slug", flat=True)) if slugs else ()
        super().check_tenants([slug for slug in slugs if slug not in with_slots and not _was_deleted(slug)])

    @extend_schema(
        summary="Forget a slot, and erase the credentials kept for it", request=None, responses={204: None}
    )
    @action(detail=True, methods=["post"])
    def forget(self, request: Request, pk: str) -> Response:
        """The slot itself stays in its database, and goes on retaining WAL."""
        forget_leftover(subscription=self.get_object(), by=self.admin)
        return Response(status=204)
