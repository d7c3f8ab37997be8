"""Site tokens, members and the audit trail in the site API."""

from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import mixins, serializers
from rest_framework.request import Request
from rest_framework.response import Response

from apps.permissions.api.base import SiteViewSet, with_tenant
from apps.permissions.models import AuditEvent, Member
from apps.permissions.tokens import create_site_token, list_site_tokens, revoke_site_token
from apps.permissions.web.filters import SiteAuditFilterSet
from apps.signin.api.views import (
    AddTokenSerializer,
    AuditEventSerializer,
    MemberSerializer,
    NewTokenSerializer,
    TokenSerializer,
)
from apps.ui import filters
from apps.ui.api.base import read


@extend_schema_view(list=extend_schema(summary="List every site admin's site tokens"))
class SiteTokenViewSet(mixins.ListModelMixin, SiteViewSet):
    queryset = list_site_tokens()
    serializer_class = TokenSerializer

    @extend_schema(
        summary="Make a site token", request=AddTokenSerializer, responses={201: NewTokenSerializer}
    )
    def create(self, request: Request) -> Response:
        body = read(AddTokenSerializer, request.data)
        token, text = create_site_token(by=self.admin, user=self.admin.user, **body)
        return Response(NewTokenSerializer({"token": token, "text": text}).data, status=201)

    @extend_schema(summary="Revoke a site token", responses={204: None})
    def destroy(self, request: Request, pk: str) -> Response:
        revoke_site_token(by=self.admin, token=self.get_object())
        return Response(status=204)


class SiteMemberFilterSet(filters.FilterSet):
    q = filters.SearchFilter(fields=["user__username", "tenant__name", "tenant__slug", "role__name"])
    tenant = filters.ValueListFilter("tenant__slug", label="Tenant")
    username = filters.ValueListFilter("user__username", label="Username")


@extend_schema_view(list=extend_schema(summary="List every tenant's members"))
class SiteMemberViewSet(mixins.ListModelMixin, SiteViewSet):
    """To add, change or remove one, call `members/` with the header `Towpath-Tenant`."""

    queryset = Member.objects.select_related("tenant", "user", "role").order_by("id")
    serializer_class = with_tenant(MemberSerializer)
    filterset_class = SiteMemberFilterSet


class SiteAuditEventSerializer(AuditEventSerializer):
    tenant = serializers.CharField(
        source="tenant.slug", allow_null=True, help_text="null for the whole site."
    )

    class Meta(AuditEventSerializer.Meta):
        fields = ["tenant", *AuditEventSerializer.Meta.fields]


@extend_schema_view(list=extend_schema(summary="Read the audit trail of the site and all its tenants"))
class SiteAuditViewSet(mixins.ListModelMixin, SiteViewSet):
    queryset = AuditEvent.objects.select_related("tenant")
    serializer_class = SiteAuditEventSerializer
    filterset_class = SiteAuditFilterSet
