"""Tenants in the site API: add, change, suspend, resume and delete."""

from typing import Any

from django.db import transaction
from django.db.models import Q, QuerySet
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import mixins, serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.ops.tenants.deletion import delete_tenant
from apps.ops.tenants.summary import describe_deletion
from apps.ops.tenants.suspension import resume_tenant, suspend_tenant
from apps.permissions.api.authentication import add_warnings
from apps.permissions.api.base import SiteViewSet
from apps.permissions.last_admin import list_tenants
from apps.permissions.members import act_as
from apps.permissions.provision import create_tenant
from apps.tenants.api.views import ChangeTenantSerializer, TenantSerializer, change_settings
from apps.tenants.models import Tenant
from apps.ui import filters
from apps.ui.api.base import InputSerializer, read

STATES = {
    "active": Q(suspended_at=None),
    "suspended": Q(suspended_at__isnull=False, deleting_since=None),
    "deleting": Q(deleting_since__isnull=False),
}


class StateFilter(filters.ValueListFilter):
    def match(self, value: list[str]) -> Q:
        return Q(*(STATES[state] for state in value), _connector=Q.OR)


class TenantFilterSet(filters.FilterSet):
    q = filters.SearchFilter(fields=["name", "slug", "time_zone"])
    state = StateFilter(label="State", choices=[(state, state) for state in STATES])


class SiteTenantSerializer(TenantSerializer):
    state = serializers.ChoiceField(list(STATES))
    deletion_note = serializers.CharField(allow_blank=True, help_text="What its deletion is waiting for.")
    member_count = serializers.IntegerField()
    has_admin = serializers.BooleanField(help_text="Whether it has an admin who can sign in.")

    class Meta(TenantSerializer.Meta):
        fields = [
            *TenantSerializer.Meta.fields,
            *("state", "suspended_at", "deletion_note", "member_count", "has_admin", "created_at"),
        ]


class AddTenantSerializer(ChangeTenantSerializer):
    slug = serializers.CharField(max_length=50, help_text="Its site is at /t/SLUG/. It cannot be changed.")


class SuspensionSerializer(serializers.Serializer[Any]):
    stopped_runs = serializers.IntegerField(help_text="How many were told to stop.")


class MissedSlotsSerializer(serializers.Serializer[Any]):
    workflow = serializers.CharField()
    first = serializers.DateTimeField()
    last = serializers.DateTimeField()
    count = serializers.IntegerField(allow_null=True, help_text="null if there were too many to count.")
    uses_date = serializers.BooleanField(help_text="If so, back-fill those days: no later run loads them.")


def _list_texts(help_text: str) -> serializers.ListField:
    return serializers.ListField(child=serializers.CharField(), help_text=help_text)


class ResumptionSerializer(serializers.Serializer[Any]):
    missed = MissedSlotsSerializer(many=True)
    stopped_runs = serializers.ListField(child=serializers.IntegerField(), help_text="Oldest first.")
    runs_with_bodies = serializers.ListField(
        child=serializers.IntegerField(), help_text="Those of them that hold rows which a listener accepted."
    )
    stopped_backfills = serializers.ListField(child=serializers.IntegerField(), help_text="Oldest first.")
    notes = _list_texts("The same facts in sentences.")


class DeletionSummarySerializer(serializers.Serializer[Any]):
    counts = serializers.DictField(child=serializers.IntegerField(), help_text="Of what goes.")
    users = _list_texts("Their accounts go.")
    slots = _list_texts("The replication slots that are dropped.")
    tables = _list_texts("The tables and files that it has written, which stay.")
    shared_tables = _list_texts("Those of them that another tenant writes too.")
    goes = _list_texts("All that goes, in sentences.")
    stays = _list_texts("All that stays, in sentences.")


class DeleteTenantSerializer(InputSerializer):
    slug = serializers.CharField(max_length=50, help_text="The tenant's slug again, to confirm.")


@extend_schema_view(
    list=extend_schema(summary="List tenants"), retrieve=extend_schema(summary="Get a tenant")
)
class SiteTenantViewSet(mixins.ListModelMixin, mixins.RetrieveModelMixin, SiteViewSet):
    serializer_class = SiteTenantSerializer
    filterset_class = TenantFilterSet
    lookup_field = "slug"
    lookup_value_regex = "[a-z0-9_-]+"

    def get_queryset(self) -> QuerySet[Tenant]:
        return list_tenants().order_by("slug")

    def _respond(self, tenant: Tenant, status: int) -> Response:
        fresh = self.get_queryset().filter(pk=tenant.pk).first()
        return Response(SiteTenantSerializer(fresh).data, status) if fresh else Response(status=204)

    @extend_schema(summary="Add a tenant, with the built-in roles", request=AddTenantSerializer)
    def create(self, request: Request) -> Response:
        body = read(AddTenantSerializer, request.data)
        first = {name: body.pop(name) for name in ("slug", "name", "time_zone") if name in body}
        with transaction.atomic():
            tenant = create_tenant(by=self.admin, **first)
            change_settings(act_as(self.admin, tenant), body)
        return self._respond(tenant, 201)

    @extend_schema(summary="Change a tenant's settings", request=ChangeTenantSerializer)
    def partial_update(self, request: Request, slug: str) -> Response:
        tenant = self.get_object()
        warnings = change_settings(act_as(self.admin, tenant), read(ChangeTenantSerializer, request.data))
        return add_warnings(self._respond(tenant, 200), warnings)

    @extend_schema(
        summary="Suspend a tenant, and stop its runs", request=None, responses=SuspensionSerializer
    )
    @action(detail=True, methods=["post"])
    def suspend(self, request: Request, slug: str) -> Response:
        return Response({"stopped_runs": suspend_tenant(tenant=self.get_object(), by=self.admin)})

    @extend_schema(
        summary="Resume a tenant, and say what it missed", request=None, responses=ResumptionSerializer
    )
    @action(detail=True, methods=["post"])
    def resume(self, request: Request, slug: str) -> Response:
        return Response(ResumptionSerializer(resume_tenant(tenant=self.get_object(), by=self.admin)).data)

    # Not named `delete`: such a method would answer every DELETE request.
    @extend_schema(
        summary="Delete a tenant, with all that the portal stores about it",
        request=DeleteTenantSerializer,
        responses={204: None, 202: SiteTenantSerializer},
    )
    @action(detail=True, methods=["post"], url_path="delete")
    def erase(self, request: Request, slug: str) -> Response:
        """With 202 a worker does the rest, and the tenant's address gives 404 once it is done."""
        tenant = self.get_object()
        delete_tenant(tenant=tenant, by=self.admin, **read(DeleteTenantSerializer, request.data))
        return self._respond(tenant, 202)

    @extend_schema(
        summary="See what deleting a tenant removes and leaves", responses=DeletionSummarySerializer
    )
    @erase.mapping.get
    def preview_deletion(self, request: Request, slug: str) -> Response:
        return Response(DeletionSummarySerializer(describe_deletion(tenant=self.get_object())).data)
