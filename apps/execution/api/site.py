"""Agents, their processes and the queue in the site API."""

from collections.abc import Sequence
from typing import Any

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.agents.tokens import configure_agent
from apps.core.errors import Invalid
from apps.execution.agents import check_health, check_site, list_processes, remove_agent
from apps.execution.models import ProcessHeartbeat
from apps.permissions.api.base import SiteView, SiteViewSet, require_tenants
from apps.runs.api.filters import SiteApiRunFilterSet
from apps.runs.api.site import SiteRunSerializer, list_runs
from apps.runs.models import Run
from apps.runs.status import Status
from apps.ui.api.base import InputSerializer, read
from apps.ui.api.schema import describe_filters
from apps.workflows.agents import find_agents
from apps.workflows.api.serializers import AgentSerializer, describe_agent
from apps.workflows.models import DEFAULT_AGENT, Agent


class SiteAgentSerializer(AgentSerializer):
    tenants = serializers.ListField(
        child=serializers.CharField(),
        allow_null=True,
        help_text="null for the default, which is open to all.",
    )


class ChangeAgentSerializer(InputSerializer):
    description = serializers.CharField(max_length=300, allow_blank=True, required=False)
    is_remote = serializers.BooleanField(required=False, help_text="Turning it off revokes the tokens.")
    tenants = serializers.ListField(
        child=serializers.CharField(max_length=50),
        required=False,
        help_text="The slugs of all that may pin workflows to it.",
    )


class AddAgentSerializer(ChangeAgentSerializer):
    name = serializers.CharField(max_length=100)


class SiteAgentViewSet(SiteViewSet):
    serializer_class = SiteAgentSerializer
    lookup_field = "name"
    lookup_value_regex = "[A-Za-z0-9_-]+"

    def get_queryset(self) -> QuerySet[Agent]:
        return find_agents().prefetch_related("tenants")

    def _describe(self, agents: Sequence[Agent]) -> Sequence[dict[str, Any]]:
        health = check_health(agents, None)
        return [
            {
                **describe_agent(agent, health[agent.name], self.request.build_absolute_uri("/")),
                "tenants": None
                if agent.name == DEFAULT_AGENT
                else sorted(tenant.slug for tenant in agent.tenants.all()),
            }
            for agent in agents
        ]

    def _save(self, values: dict[str, Any], status: int) -> Response:
        if "tenants" in values:
            values["tenants"] = require_tenants(values["tenants"])
        return Response(self._describe([configure_agent(by=self.admin, **values)])[0], status)

    @extend_schema(summary="List agents, with their tenants")
    def list(self, request: Request) -> Response:
        return self.get_paginated_response(self._describe(self.paginate_queryset(self.get_queryset()) or []))

    @extend_schema(summary="Get an agent")
    def retrieve(self, request: Request, name: str) -> Response:
        return Response(self._describe([self.get_object()])[0])

    @extend_schema(summary="Add an agent", request=AddAgentSerializer)
    def create(self, request: Request) -> Response:
        body = read(AddAgentSerializer, request.data)
        if find_agents().filter(name=body["name"]).exists():
            raise Invalid(f"There is already an agent named {body['name']}.")
        return self._save(body, 201)

    @extend_schema(summary="Change an agent", request=ChangeAgentSerializer)
    def partial_update(self, request: Request, name: str) -> Response:
        return self._save({"name": self.get_object().name, **read(ChangeAgentSerializer, request.data)}, 200)

    @extend_schema(summary="Remove an agent that has no workers and no unfinished runs")
    def destroy(self, request: Request, name: str) -> Response:
        remove_agent(agent=self.get_object(), by=self.admin)
        return Response(status=204)

    @extend_schema(
        summary="List an agent's runs",
        parameters=describe_filters(SiteApiRunFilterSet),
        responses=SiteRunSerializer(many=True),
    )
    @action(detail=True, has_own_filters=True)
    def runs(self, request: Request, name: str) -> Response:
        return list_runs(
            self, Run.objects.filter(agent=self.get_object().name).exclude(status=Status.SKIPPED)
        )


class ProcessSerializer(serializers.ModelSerializer[ProcessHeartbeat]):
    kind = serializers.SerializerMethodField(help_text="worker or scheduler.")
    is_answering = serializers.BooleanField(source="is_living")

    class Meta:
        model = ProcessHeartbeat
        fields = [
            "id",
            "kind",
            "agent",
            "host",
            "pid",
            "version",
            "concurrency",
            "is_answering",
            "started_at",
            "seen_at",
        ]

    def get_kind(self, process: ProcessHeartbeat) -> str:
        return process.get_kind_display().lower()


class ProcessViewSet(SiteViewSet):
    serializer_class = ProcessSerializer
    pagination_class = None

    @extend_schema(summary="List workers and schedulers")
    def list(self, request: Request) -> Response:
        found = list_processes().order_by("kind", "agent", "host", "pid")
        return Response({"results": ProcessSerializer(found, many=True).data, "next": None})


class SiteHealthSerializer(serializers.Serializer[Any]):
    is_scheduler_running = serializers.BooleanField()
    workers = serializers.IntegerField()
    concurrency = serializers.IntegerField()
    running = serializers.IntegerField()
    queued = serializers.IntegerField()
    oldest_queued_at = serializers.DateTimeField(allow_null=True)
    unserved_agents = serializers.ListField(
        child=serializers.CharField(), help_text="They have no worker, but have work or have lost one."
    )


class SiteHealthView(SiteView):
    @extend_schema(
        summary="Get the state of the workers, the scheduler and the queue", responses=SiteHealthSerializer
    )
    def get(self, request: Request) -> Response:
        return Response(SiteHealthSerializer(check_site()).data)
