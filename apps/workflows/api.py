from collections.abc import Sequence
from typing import Any

from django.db.models import QuerySet
from rest_framework import serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.execution.starting import start_run
from apps.permissions.actions import Action
from apps.permissions.api import get_member
from apps.runs.latest import find_latest_runs
from apps.runs.serializers import RunSerializer
from apps.workflows.models import Workflow
from apps.workflows.services import apply_workflow


class WorkflowSerializer(serializers.ModelSerializer[Workflow]):
    version = serializers.IntegerField(source="version.number")
    last_run = serializers.SerializerMethodField()

    class Meta:
        model = Workflow
        fields = ["name", "type", "description", "version", "source_module", "checked_at", "last_run"]

    def get_last_run(self, workflow: Workflow) -> dict[str, Any] | None:
        run = self.context["latest"][workflow.pk].run
        return run and RunSerializer(run).data


class WorkflowDetailSerializer(WorkflowSerializer):
    definition = serializers.SerializerMethodField(help_text="The YAML, for those who may view objects.")

    class Meta(WorkflowSerializer.Meta):
        fields = [*WorkflowSerializer.Meta.fields, "definition"]

    def get_definition(self, workflow: Workflow) -> str | None:
        shown = self.context["member"].may(Action.VIEW_OBJECTS, workflow.type_id)
        return workflow.version.source if shown and workflow.version else None


class ApplySerializer(serializers.Serializer[None]):
    definition = serializers.CharField(trim_whitespace=False, help_text="The workflow, as YAML.")
    source_module = serializers.CharField(max_length=300, default="", allow_blank=True)


class WorkflowViewSet(viewsets.GenericViewSet[Workflow]):
    lookup_field = "name"
    lookup_value_regex = "[A-Za-z0-9_.-]+"

    def get_queryset(self) -> QuerySet[Workflow]:
        return Workflow.objects.restrict(get_member(self.request), "view").select_related("version")

    def list(self, request: Request) -> Response:
        page = self.paginate_queryset(self.get_queryset()) or []
        return self.get_paginated_response(
            WorkflowSerializer(page, many=True, context=self._gather(page)).data
        )

    def retrieve(self, request: Request, name: str) -> Response:
        return self._show(self.get_object())

    def create(self, request: Request) -> Response:
        body = ApplySerializer(data=request.data)
        body.is_valid(raise_exception=True)
        applied = apply_workflow(
            member=get_member(request),
            source=body.data["definition"],
            source_module=body.data["source_module"],
        )
        return self._show(applied.workflow, status=201 if applied.change == "created" else 200)

    @action(detail=True, methods=["post"])
    def run(self, request: Request, name: str) -> Response:
        run = start_run(member=get_member(request), workflow=self.get_object())
        return Response(RunSerializer(run).data, status=202)

    def _show(self, workflow: Workflow, status: int = 200) -> Response:
        return Response(WorkflowDetailSerializer(workflow, context=self._gather([workflow])).data, status)

    def _gather(self, workflows: Sequence[Workflow]) -> dict[str, Any]:
        member = get_member(self.request)
        return {"member": member, "latest": find_latest_runs(member, workflows)}
