"""Every tenant's incidents, and the site's own channels and rules, in the site API."""

from typing import Any

from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import mixins
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.alerts import services
from apps.alerts.api.serializers import IncidentSerializer
from apps.alerts.api.views import ChannelViewSet, DeliveryViewSet, RuleViewSet
from apps.alerts.causes import attach_causes
from apps.alerts.models import Incident
from apps.alerts.web.filters import SiteIncidentFilterSet
from apps.permissions.api.base import SiteView, SiteViewSet, with_tenant
from apps.permissions.members import act_as


@extend_schema_view(list=extend_schema(summary="List every tenant's incidents, open and recovered"))
class SiteIncidentViewSet(mixins.ListModelMixin, SiteViewSet):
    serializer_class = with_tenant(IncidentSerializer)
    filterset_class = SiteIncidentFilterSet

    def get_queryset(self) -> Any:
        return Incident.objects.with_state()

    def paginate_queryset(self, queryset: Any) -> Any:
        page = super().paginate_queryset(queryset)
        attach_causes(None, page or [])
        return page

    @extend_schema(
        summary="Close an incident whose work will not be redone", request=None, responses={204: None}
    )
    @action(detail=True, methods=["post"])
    def dismiss(self, request: Request, pk: str) -> Response:
        incident = self.get_object()
        services.dismiss(member=act_as(self.admin, incident.tenant), incident=incident)
        return Response(status=204)


class OfSite(SiteView):
    def find_actor(self) -> services.Actor:
        return self.admin


class SiteChannelViewSet(OfSite, ChannelViewSet):
    """The site's channels, which can get every tenant's alerts."""


class SiteRuleViewSet(OfSite, RuleViewSet):
    """The rules of the site's channels."""


class SiteDeliveryViewSet(OfSite, DeliveryViewSet):
    """The messages to the site's channels."""
