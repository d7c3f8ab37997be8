from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import mixins, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from apps.cdc.models import Subscription
from apps.core.errors import Invalid
from apps.execution.actions.reset import (
    explain_no_reset,
    list_repeats,
    list_truncate_targets,
    reset_workflow,
    set_watermark,
)
from apps.execution.actions.test_run import start_test_run
from apps.execution.agents import check_health
from apps.execution.triggers import webhook
from apps.nodes.nested_workflows import reveal_errors
from apps.permissions.actions import Action
from apps.permissions.api.authentication import get_member
from apps.runs.api.serializers import RunSerializer
from apps.runs.latest import find_latest_runs
from apps.runs.models import Run
from apps.ui.api.base import read
from apps.ui.api.schema import IDEMPOTENCY_KEY
from apps.workflows.agents import find_agents
from apps.workflows.api.serializers import (
    AgentSerializer,
    ApplySerializer,
    CheckSerializer,
    ResetPreviewSerializer,
    ResetQuerySerializer,
    ResetSerializer,
    RevertSerializer,
    ScheduleSerializer,
    SetWatermarkSerializer,
    SwitchSerializer,
    TestSerializer,
    VersionSerializer,
    WatermarkSerializer,
    WorkflowDetailSerializer,
    WorkflowQuerySerializer,
    WorkflowSerializer,
    describe_agent,
)
from apps.workflows.archive import archive_workflow, restore_workflow
from apps.workflows.confirmations import fingerprint_loads
from apps.workflows.diff import list_changes
from apps.workflows.models import Agent, Schedule, Workflow
from apps.workflows.schedules import switch_schedule
from apps.workflows.services import apply_workflow
from apps.workflows.validation import check_definition


class WorkflowViewSet(viewsets.GenericViewSet[Workflow]):
    lookup_field = "name"
    lookup_value_regex = "[A-Za-z0-9_.-]+"

    def get_queryset(self) -> QuerySet[Workflow]:
        return Workflow.objects.restrict(get_member(self.request), "view").select_related(
            "version", "schedule"
        )

    @extend_schema(
        summary="List workflows, each with its last run",
        parameters=[WorkflowQuerySerializer],
        responses=WorkflowSerializer(many=True),
    )
    def list(self, request: Request) -> Response:
        archived = read(WorkflowQuerySerializer, request.query_params.dict())["archived"]
        page = self.paginate_queryset(self.get_queryset().filter(archived_at__isnull=not archived)) or []
        return self.get_paginated_response(
            WorkflowSerializer(page, many=True, context=self._make_context(page)).data
        )

    @extend_schema(summary="Get a workflow", responses=WorkflowDetailSerializer)
    def retrieve(self, request: Request, name: str) -> Response:
        return self._respond(self.get_object())

    @extend_schema(
        summary="Save a definition as its workflow's newest version",
        request=ApplySerializer,
        responses={200: WorkflowDetailSerializer, 201: WorkflowDetailSerializer},
    )
    def create(self, request: Request) -> Response:
        body = read(ApplySerializer, request.data)
        applied = apply_workflow(
            member=get_member(request),
            source=body["definition"],
            source_module=body["source_module"],
            base_version=body.get("base_version", "own"),
            watermarks=body.get("watermarks", ""),
        )
        return self._respond(applied.workflow, status=201 if applied.change == "created" else 200)

    @extend_schema(summary="List a workflow's versions, newest first", responses=VersionSerializer(many=True))
    @action(detail=True)
    def versions(self, request: Request, name: str) -> Response:
        workflow = self.get_object()
        get_member(request).require(Action.VIEW_OBJECTS, workflow)
        versions: QuerySet[Any] = workflow.saved_versions
        page: Sequence[Any] = self.paginate_queryset(versions) or []
        context = {"differences": dict(list_changes(page))}
        return self.get_paginated_response(VersionSerializer(page, many=True, context=context).data)

    @extend_schema(
        summary="Save an earlier version as the newest",
        request=RevertSerializer,
        responses=WorkflowDetailSerializer,
    )
    @action(detail=True, methods=["post"])
    def revert(self, request: Request, name: str) -> Response:
        member, workflow = get_member(request), self.get_object()
        member.require(Action.EDIT, workflow)
        body: dict[str, Any] = {"base_version": "own"} | read(RevertSerializer, request.data)
        source = get_object_or_404(workflow.versions, number=body.pop("version")).source
        return self._respond(apply_workflow(member=member, source=source, workflow=workflow, **body).workflow)

    @extend_schema(
        summary="Test a definition without saving it", request=TestSerializer, responses={202: RunSerializer}
    )
    @action(detail=True, methods=["post"])
    def test(self, request: Request, name: str) -> Response:
        """Each step runs and is rolled back. The run has no `version`."""
        member, workflow = get_member(request), self.get_object()
        member.require(Action.EDIT, workflow)
        body = read(TestSerializer, request.data)
        return _accept(
            start_test_run(member=member, workflow=workflow, source=body.pop("definition"), **body)
        )

    @extend_schema(summary="Archive a workflow", request=None, responses=WorkflowDetailSerializer)
    @action(detail=True, methods=["post"])
    def archive(self, request: Request, name: str) -> Response:
        archive_workflow(member=get_member(request), workflow=self.get_object())
        return self._respond(self.get_object())

    @extend_schema(summary="Restore an archived workflow", request=None, responses=WorkflowDetailSerializer)
    @action(detail=True, methods=["post"])
    def restore(self, request: Request, name: str) -> Response:
        restore_workflow(member=get_member(request), workflow=self.get_object())
        return self._respond(self.get_object())

    @extend_schema(
        summary="Switch a schedule on or off", request=SwitchSerializer, responses=ScheduleSerializer
    )
    @action(detail=True, methods=["post"])
    def schedule(self, request: Request, name: str) -> Response:
        workflow = self.get_object()
        body = read(SwitchSerializer, request.data)
        schedule = switch_schedule(member=get_member(request), workflow=workflow, **body)
        return Response(ScheduleSerializer(schedule).data)

    @extend_schema(
        summary="Start a run that can load this call's body",
        description="The query gives the workflow's parameters.",
        parameters=[IDEMPOTENCY_KEY],
        request={"application/octet-stream": OpenApiTypes.BINARY},
        responses={202: RunSerializer},
    )
    @action(detail=True, methods=["post"])
    def listener(self, request: Request, name: str) -> Response:
        workflow, query = self.get_object(), request.query_params
        if repeated := [key for key, values in query.lists() if len(values) > 1]:
            raise Invalid(f"The query gives `{repeated[0]}` more than once. Give it one value.")
        try:
            run = webhook.accept_call(
                member=get_member(request),
                workflow=workflow,
                parameters=query.dict(),
                body=open_body(request),
                key=request.headers.get("Idempotency-Key"),
            )
        except webhook.TooLarge as refusal:
            return Response({"code": "too_large", "detail": str(refusal)}, 413)
        except webhook.TooOften as refusal:
            return Response({"code": "throttled", "detail": str(refusal)}, 429, headers={"Retry-After": "60"})
        return _accept(run)

    @extend_schema(
        summary="Reset the watermarks, and optionally truncate the targets",
        request=ResetSerializer,
        responses={202: RunSerializer},
    )
    @action(detail=True, methods=["post"])
    def reset(self, request: Request, name: str) -> Response:
        workflow = self.get_object()
        body = read(ResetSerializer, request.data)
        return _accept(reset_workflow(member=get_member(request), workflow=workflow, **body))

    @extend_schema(
        summary="Preview a reset", parameters=[ResetQuerySerializer], responses=ResetPreviewSerializer
    )
    @reset.mapping.get
    def preview_reset(self, request: Request, name: str) -> Response:
        """Returns what a reset would do, and why it would be refused."""
        member, workflow = get_member(request), self.get_object()
        member.require(Action.RESET, workflow)
        query = read(ResetQuerySerializer, request.query_params)
        truncate, table = query["truncate"], query.get("table", "")
        confirmation = fingerprint_loads(workflow)
        targets = list_truncate_targets(member=member, workflow=workflow, table=table) if truncate else []
        return Response(
            {
                "refusal": explain_no_reset(member, workflow, truncate=truncate, table=table),
                "tables": [asdict(one) for one in targets],
                "repeats": list_repeats(workflow, truncate=truncate, table=table),
                "confirmation": confirmation,
            }
        )

    @extend_schema(summary="List a workflow's watermarks", responses=WatermarkSerializer(many=True))
    @action(detail=True)
    def watermarks(self, request: Request, name: str) -> Response:
        watermarks: QuerySet[Any] = self.get_object().watermarks.all()
        page = self.paginate_queryset(watermarks)
        return self.get_paginated_response(WatermarkSerializer(page, many=True).data)

    @extend_schema(summary="Set a watermark", request=SetWatermarkSerializer, responses={202: RunSerializer})
    @watermarks.mapping.post
    def set_watermark(self, request: Request, name: str) -> Response:
        workflow = self.get_object()
        body = read(SetWatermarkSerializer, request.data)
        return _accept(set_watermark(member=get_member(request), workflow=workflow, **body))

    def _respond(self, workflow: Workflow, status: int = 200) -> Response:
        return Response(
            WorkflowDetailSerializer(workflow, context=self._make_context([workflow])).data, status
        )

    def _make_context(self, workflows: Sequence[Workflow]) -> dict[str, Any]:
        member = get_member(self.request)
        logs: dict[int | None, list[Subscription]] = {one.pk: [] for one in workflows}
        for subscription in Subscription.objects.restrict(member).live().filter(workflow__in=workflows):
            logs[subscription.workflow_id].append(subscription)
        latest = find_latest_runs(member, workflows)
        reveal_errors(member, [one.run for one in latest.values() if one.run])
        return {"member": member, "latest": latest, "logs": logs}


@extend_schema_view(list=extend_schema(summary="List schedules"))
class ScheduleViewSet(mixins.ListModelMixin, viewsets.GenericViewSet[Schedule]):
    serializer_class = ScheduleSerializer

    def get_queryset(self) -> QuerySet[Schedule]:
        schedules = Schedule.objects.restrict(get_member(self.request), "view")
        return schedules.filter(workflow__archived_at=None).select_related("workflow").order_by("id")


class AgentViewSet(viewsets.GenericViewSet[Agent]):
    @extend_schema(summary="List agents", responses=AgentSerializer(many=True))
    def list(self, request: Request) -> Response:
        member = get_member(request)
        agents = self.paginate_queryset(find_agents().open_to(member.tenant_id)) or []
        health = check_health(agents, member)
        url = request.build_absolute_uri("/")
        return self.get_paginated_response([describe_agent(one, health[one.name], url) for one in agents])


class CheckDefinition(APIView):
    @extend_schema(
        summary="Check a definition without saving it", request=CheckSerializer, responses={204: None}
    )
    def post(self, request: Request) -> Response:
        member = get_member(request)
        member.require_any(Action.EDIT)
        check_definition(member=member, source=read(CheckSerializer, request.data)["definition"])
        return Response(status=204)


def open_body(request: Request) -> webhook.Body:
    stream: Any = request
    if "Transfer-Encoding" in request.headers:
        # Django reads no more than Content-Length, and so nothing of a chunked body.
        if not request.META.get("wsgi.input_terminated"):
            raise Invalid("This web server cannot read a chunked body. Send a Content-Length.")
        stream = request.META["wsgi.input"]
    length = request.headers.get("Content-Length", "")
    return webhook.Body(
        stream,
        int(length) if length.isdecimal() else None,
        request.content_type.partition(";")[0].strip().lower(),
        request.headers.get("Content-Encoding", "").strip().lower(),
    )


def _accept(run: Run) -> Response:
    return Response(RunSerializer(run).data, status=202)
