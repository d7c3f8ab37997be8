from typing import Any

from django.db.models import QuerySet
from django.utils import timezone
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import mixins, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.alerts import services
from apps.alerts.api import serializers
from apps.alerts.causes import attach_causes
from apps.alerts.models import Channel, Incident, Mute
from apps.alerts.web.filters import DeliveryFilterSet, IncidentFilterSet
from apps.core.errors import Invalid
from apps.permissions.api.authentication import get_admin, get_member
from apps.ui.api.base import read
from apps.workflows.models import Workflow


class Listing(mixins.ListModelMixin, viewsets.GenericViewSet[Any]):
    lookup_value_regex = "[0-9]{1,18}"


class AdminListing(Listing):
    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        self.actor = self.find_actor()

    def find_actor(self) -> services.Actor:
        return get_admin(self.request)


@extend_schema_view(list=extend_schema(summary="List incidents, open and recovered"))
class IncidentViewSet(Listing):
    serializer_class = serializers.IncidentSerializer
    filterset_class = IncidentFilterSet

    def get_queryset(self) -> Any:
        return Incident.objects.restrict(get_member(self.request), "view").with_state()

    def paginate_queryset(self, queryset: Any) -> Any:
        page = super().paginate_queryset(queryset)
        attach_causes(get_member(self.request), page or [])
        return page

    @extend_schema(
        summary="Close an incident whose work will not be redone", request=None, responses={204: None}
    )
    @action(detail=True, methods=["post"])
    def dismiss(self, request: Request, pk: str) -> Response:
        services.dismiss(member=get_member(request), incident=self.get_object())
        return Response(status=204)


@extend_schema_view(list=extend_schema(summary="List the mutes in force"))
class MuteViewSet(Listing):
    serializer_class = serializers.MuteSerializer

    def get_queryset(self) -> QuerySet[Mute]:
        mutes = Mute.objects.restrict(get_member(self.request), "view")
        return mutes.filter(until__gt=timezone.now()).select_related("workflow")


class MutingViewSet(viewsets.GenericViewSet[Workflow]):
    lookup_field = "name"
    lookup_value_regex = "[^/]+"

    def get_queryset(self) -> QuerySet[Workflow]:
        return Workflow.objects.restrict(get_member(self.request), "view")

    @extend_schema(
        summary="Mute or unmute a workflow's alerts",
        request=serializers.SaveMuteSerializer,
        responses={204: None},
    )
    @action(detail=True, methods=["post"])
    def mute(self, request: Request, name: str) -> Response:
        workflow, values = self.get_object(), read(serializers.SaveMuteSerializer, request.data)
        services.mute(member=get_member(request), workflow=workflow, **values)
        return Response(status=204)


@extend_schema_view(list=extend_schema(summary="List alert channels"))
class ChannelViewSet(AdminListing):
    serializer_class = serializers.ChannelSerializer

    def get_queryset(self) -> QuerySet[Channel]:
        return services.list_channels(self.actor)

    def _save(self, channel: Channel | None, status: int) -> Response:
        values = read(serializers.SaveChannelSerializer, self.request.data)
        saved = services.save_channel(actor=self.actor, channel=channel, **values)
        return Response(self.get_serializer(saved).data, status)

    @extend_schema(summary="Add a channel", request=serializers.SaveChannelSerializer)
    def create(self, request: Request) -> Response:
        return self._save(None, 201)

    @extend_schema(summary="Change a channel", request=serializers.SaveChannelSerializer)
    def update(self, request: Request, pk: str) -> Response:
        return self._save(self.get_object(), 200)

    @extend_schema(summary="Delete a channel and its rules")
    def destroy(self, request: Request, pk: str) -> Response:
        services.delete_channel(actor=self.actor, channel=self.get_object())
        return Response(status=204)

    @extend_schema(summary="Send a test", request=None, responses={202: serializers.DeliverySerializer})
    @action(detail=True, methods=["post"])
    def test(self, request: Request, pk: str) -> Response:
        delivery = services.send_test(actor=self.actor, channel=self.get_object())
        return Response(serializers.DeliverySerializer(delivery).data, 202)


@extend_schema_view(list=extend_schema(summary="List alert rules"))
class RuleViewSet(AdminListing):
    serializer_class = serializers.RuleSerializer

    def get_queryset(self) -> QuerySet[Any]:
        return services.list_rules(self.actor)

    def _save(self, rule: Any, status: int) -> Response:
        values = read(serializers.SaveRuleSerializer, self.request.data)
        if not (channel := services.list_channels(self.actor).filter(pk=values.pop("channel")).first()):
            raise Invalid("There is no such channel. Give the id of one from alert-channels/.")
        saved = services.save_rule(actor=self.actor, rule=rule, channel=channel, **values)
        return Response(self.get_serializer(saved).data, status)

    @extend_schema(summary="Add a rule", request=serializers.SaveRuleSerializer)
    def create(self, request: Request) -> Response:
        return self._save(None, 201)

    @extend_schema(summary="Change a rule", request=serializers.SaveRuleSerializer)
    def update(self, request: Request, pk: str) -> Response:
        return self._save(self.get_object(), 200)

    @extend_schema(summary="Delete a rule")
    def destroy(self, request: Request, pk: str) -> Response:
        services.delete_rule(actor=self.actor, rule=self.get_object())
        return Response(status=204)


@extend_schema_view(list=extend_schema(summary="List the messages to channels, and how each went"))
class DeliveryViewSet(AdminListing):
    serializer_class = serializers.DeliverySerializer
    filterset_class = DeliveryFilterSet

    def get_queryset(self) -> QuerySet[Any]:
        return services.list_deliveries(self.actor)
