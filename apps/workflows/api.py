from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from django.db.models import QuerySet
from rest_framework import mixins, viewsets
from rest_framework.decorators import action
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.request import Request
from rest_framework.response import Response

from apps.execution import listening, resetting
from apps.execution.agents import check_health
from apps.permissions.actions import Action
from apps.permissions.api import get_member
from apps.runs.latest import find_latest_runs
from apps.runs.models import Run
from apps.runs.serializers import RunSerializer
from apps.tenants.errors import Invalid
from apps.ui.api import read
from apps.workflows.agents import find_agents
from apps.workflows.models import Agent, Schedule, Workflow
from apps.workflows.schedules import switch_schedule
from apps.workflows.serializers import (
    ApplySerializer,
    ResetSerializer,
    ScheduleSerializer,
    SetWatermarkSerializer,
    SwitchSerializer,
    WatermarkSerializer,
    WorkflowDetailSerializer,
    WorkflowSerializer,
)
from apps.workflows.services import apply_workflow


class AlwaysJson(DefaultContentNegotiation):
    """Leaves `?format=` free to be a workflow's parameter."""

    def select_renderer(self, request: Request, renderers: Any, format_suffix: str | None = None) -> Any:
        return renderers[0], renderers[0].media_type


class WorkflowViewSet(viewsets.GenericViewSet[Workflow]):
    lookup_field = "name"
    lookup_value_regex = "[A-Za-z0-9_.-]+"

    def get_queryset(self) -> QuerySet[Workflow]:
        return Workflow.objects.restrict(get_member(self.request), "view").select_related(
            "version", "schedule"
        )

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
    def schedule(self, request: Request, name: str) -> Response:
        workflow = self.get_object()
        body = read(SwitchSerializer, request.data)
        schedule = switch_schedule(member=get_member(request), workflow=workflow, **body)
        return Response(ScheduleSerializer(schedule).data)

    @action(detail=True, methods=["post"], content_negotiation_class=AlwaysJson)
    def listener(self, request: Request, name: str) -> Response:
        workflow, query = self.get_object(), request.query_params
        if repeated := [key for key, values in query.lists() if len(values) > 1]:
            raise Invalid(f"The query gives `{repeated[0]}` more than once. Give it one value.")
        try:
            run = listening.accept_call(
                member=get_member(request),
                workflow=workflow,
                parameters=query.dict(),
                body=_open_body(request),
            )
        except listening.TooLarge as refusal:
            return Response({"code": "too_large", "detail": str(refusal)}, 413)
        except listening.TooOften as refusal:
            return Response({"code": "throttled", "detail": str(refusal)}, 429, headers={"Retry-After": "60"})
        return _accept(run)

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


class ScheduleViewSet(mixins.ListModelMixin, viewsets.GenericViewSet[Schedule]):
    serializer_class = ScheduleSerializer

    def get_queryset(self) -> QuerySet[Schedule]:
        schedules = Schedule.objects.restrict(get_member(self.request), "view")
        return schedules.select_related("workflow").order_by("id")


class AgentViewSet(viewsets.GenericViewSet[Agent]):
    def list(self, request: Request) -> Response:
        member = get_member(request)
        agents = self.paginate_queryset(find_agents().open_to(member.tenant_id)) or []
        health = check_health(agents, member)
        return self.get_paginated_response(
            [
                {
                    "name": agent.name,
                    "description": agent.description,
                    "status": health[agent.name].status,
                    **asdict(health[agent.name]),
                }
                for agent in agents
            ]
        )


def _open_body(request: Request) -> listening.Body:
    stream: Any = request._request
    if "Transfer-Encoding" in request.headers:
        # Django reads no more than Content-Length, and so nothing of a chunked body.
        if not request.META.get("wsgi.input_terminated"):
            raise Invalid("This web server cannot read a chunked body. Send a Content-Length.")
        stream = request.META["wsgi.input"]
    length = request.headers.get("Content-Length", "")
    return listening.Body(
        stream,
        int(length) if length.isdecimal() else None,
        request.content_type.partition(";")[0].strip().lower(),
        request.headers.get("Content-Encoding", "").strip().lower(),
    )


def _accept(run: Run) -> Response:
    return Response(RunSerializer(run).data, status=202)
