from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from django.db.models import QuerySet
from rest_framework import viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.execution import resetting
from apps.execution.starting import start_range, start_run
from apps.permissions.actions import Action
from apps.permissions.api import get_member
from apps.runs.latest import find_latest_runs
from apps.runs.models import Run
from apps.runs.serializers import RunSerializer
from apps.ui.api import read
from apps.workflows.models import Workflow
from apps.workflows.serializers import (
    ApplySerializer,
    ResetSerializer,
    SetWatermarkSerializer,
    StartSerializer,
    WatermarkSerializer,
    WorkflowDetailSerializer,
    WorkflowSerializer,
)
from apps.workflows.services import apply_workflow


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
        body = read(ApplySerializer, request.data)
        applied = apply_workflow(
            member=get_member(request),
            source=body["definition"],
            source_module=body["source_module"],
        )
        return self._show(applied.workflow, status=201 if applied.change == "created" else 200)

    @action(detail=True, methods=["post"])
    def run(self, request: Request, name: str) -> Response:
        member, workflow = get_member(request), self.get_object()
        body = read(StartSerializer, request.data)
        if (window := body.get("range")) is None:
            return _accept(start_run(member=member, workflow=workflow, parameters=body["parameters"]))
        return _accept(start_range(member=member, workflow=workflow, parameters=body["parameters"], **window))

    @action(detail=True, methods=["post"])
    def reset(self, request: Request, name: str) -> Response:
        workflow = self.get_object()
        body = read(ResetSerializer, request.data)
        return _accept(resetting.reset_workflow(member=get_member(request), workflow=workflow, **body))

    @reset.mapping.get
    def preview_reset(self, request: Request, name: str) -> Response:
        """What a reset would do, and why it would be refused."""
        member, workflow = get_member(request), self.get_object()
        member.require(Action.RESET, workflow)
        truncate = read(ResetSerializer, request.query_params)["truncate"]
        doomed = resetting.list_doomed(member=member, workflow=workflow) if truncate else []
        return Response(
            {
                "refusal": resetting.explain_no_reset(member, workflow, truncate=truncate),
                "tables": [asdict(one) for one in doomed],
                "repeats": resetting.list_repeats(workflow, truncate=truncate),
            }
        )

    @action(detail=True)
    def watermarks(self, request: Request, name: str) -> Response:
        marks: QuerySet[Any] = self.get_object().watermarks.all()
        page = self.paginate_queryset(marks)
        return self.get_paginated_response(WatermarkSerializer(page, many=True).data)

    @watermarks.mapping.post
    def set_watermark(self, request: Request, name: str) -> Response:
        workflow = self.get_object()
        body = read(SetWatermarkSerializer, request.data)
        return _accept(resetting.set_watermark(member=get_member(request), workflow=workflow, **body))

    def _show(self, workflow: Workflow, status: int = 200) -> Response:
        return Response(WorkflowDetailSerializer(workflow, context=self._gather([workflow])).data, status)

    def _gather(self, workflows: Sequence[Workflow]) -> dict[str, Any]:
        member = get_member(self.request)
        return {"member": member, "latest": find_latest_runs(member, workflows)}


def _accept(run: Run) -> Response:
    return Response(RunSerializer(run).data, status=202)
