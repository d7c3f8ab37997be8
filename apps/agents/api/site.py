"""Remote agents' tokens in the site API."""

from typing import Any

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import mixins, serializers
from rest_framework.request import Request
from rest_framework.response import Response

from apps.agents.models import AgentToken
from apps.agents.tokens import create_token, revoke_tokens
from apps.permissions.api.base import SiteViewSet
from apps.ui.api.base import InputSerializer, read
from apps.workflows.agents import find_agents


class AgentTokenSerializer(serializers.ModelSerializer[AgentToken]):
    class Meta:
        model = AgentToken
        fields = ["id", "prefix", "created_at", "used_at"]


class NewAgentTokenSerializer(serializers.Serializer[Any]):
    token = AgentTokenSerializer()
    text = serializers.CharField(help_text="For TOWPATH_AGENT_TOKEN. It is shown only now.")


@extend_schema_view(list=extend_schema(summary="List an agent's tokens"))
class AgentTokenViewSet(mixins.ListModelMixin, SiteViewSet):
    queryset = AgentToken.objects.none()  # for the API's description
    serializer_class = AgentTokenSerializer

    def get_queryset(self) -> QuerySet[AgentToken]:
        return get_object_or_404(find_agents(), name=self.kwargs["name"]).tokens.all()

    @extend_schema(
        summary="Make a token, which makes the agent remote",
        request=None,
        responses={201: NewAgentTokenSerializer},
    )
    def create(self, request: Request, name: str) -> Response:
        read(InputSerializer, request.data)
        token, text = create_token(agent=get_object_or_404(find_agents(), name=name), by=self.admin)
        return Response(NewAgentTokenSerializer({"token": token, "text": text}).data, status=201)

    @extend_schema(summary="Revoke an agent's token", responses={204: None})
    def destroy(self, request: Request, name: str, pk: str) -> Response:
        revoke_tokens(tokens=AgentToken.objects.filter(pk=self.get_object().pk), by=self.admin)
        return Response(status=204)
