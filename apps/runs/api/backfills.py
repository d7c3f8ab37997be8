"""Back-fills, and a workflow's calendar."""

from typing import Any

from django.db.models import QuerySet
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.execution.backfills.calendar import read_calendar
from apps.execution.backfills.progress import (
    DayStatus,
    explain_wait,
    find_backfills,
    list_days,
    read_progress,
)
from apps.execution.backfills.service import (
    Options,
    plan_backfill,
    retry_backfill,
    start_backfill,
    stop_backfill,
)
from apps.permissions.actions import Action
from apps.permissions.api.authentication import get_member
from apps.permissions.models import Member
from apps.runs.backfills import Backfill
from apps.ui.api.base import InputSerializer, read
from apps.workflows.models import Workflow


class DayRangeSerializer(InputSerializer):
    is_required = False

    def get_fields(self) -> dict[str, Any]:
        ends = {
            "from": serializers.DateField(source="first_day", required=self.is_required),
            "to": serializers.DateField(source="last_day", required=self.is_required, help_text="Included."),
        }
        return ends | super().get_fields()


class StartBackfillSerializer(DayRangeSerializer):
    is_required = True

    parallel = serializers.IntegerField(default=1, help_text="How many days may run at once.")
    stop_on_error = serializers.BooleanField(default=False, help_text="Begin no day after one has failed.")
    reload = serializers.BooleanField(
        default=None,
        allow_null=True,
        help_text="Whether loaded days run again. By default they do only where that is harmless.",
    )
    every_day = serializers.BooleanField(default=False, help_text="Also days that the schedule leaves out.")
    parameters = serializers.DictField(default=dict)
    dry_run = serializers.BooleanField(default=False, help_text="Only say what it would do.")


class RetryBackfillSerializer(InputSerializer):
    resume = serializers.BooleanField(default=False, help_text="Also run the days that were stopped.")


class BackfillPlanSerializer(serializers.Serializer[Any]):
    to_run = serializers.IntegerField(help_text="How many days would run.")
    notes = serializers.ListField(child=serializers.CharField())
    warnings = serializers.ListField(child=serializers.CharField())


class DaySerializer(serializers.Serializer[Any]):
    date = serializers.DateField()
    status = serializers.CharField(help_text=f"One of {', '.join(DayStatus.values)}.")
    run = serializers.IntegerField(source="run_id", allow_null=True)
    note = serializers.CharField()


class CalendarSerializer(serializers.Serializer[Any]):
    days = DaySerializer(many=True)


class BackfillSerializer(serializers.Serializer[Any]):
    """Takes a `Progress`."""

    id = serializers.IntegerField(source="backfill.pk")
    workflow = serializers.CharField(source="backfill.workflow.name")
    status = serializers.CharField(
        help_text="waiting, running, stopping, success, warning, failed, cancelled or error."
    )
    counts = serializers.DictField(child=serializers.IntegerField(), help_text="Days by their status.")
    left_out = serializers.IntegerField(help_text="How many days of the range are not on the schedule.")
    parallel = serializers.IntegerField(source="backfill.parallel")
    stop_on_error = serializers.BooleanField(source="backfill.stop_on_error")
    reload = serializers.BooleanField(source="backfill.reload", allow_null=True)
    parameters = serializers.DictField(source="backfill.parameters")
    started_by = serializers.CharField(source="backfill.started_by")
    queued_at = serializers.DateTimeField(source="backfill.queued_at")
    finished_at = serializers.DateTimeField(source="backfill.finished_at", allow_null=True)
    error = serializers.CharField(source="backfill.error", help_text="Why Towpath stopped it.")

    def get_fields(self) -> dict[str, Any]:
        return super().get_fields() | {
            "from": serializers.DateField(source="backfill.first_day"),
            "to": serializers.DateField(source="backfill.last_day"),
        }


class BackfillDetailSerializer(BackfillSerializer):
    waits = serializers.CharField(help_text="What keeps it from beginning a day, or from ending one.")
    days = DaySerializer(many=True)


def serialize_backfill(member: Member, backfill: Backfill) -> dict[str, Any]:
    [progress] = read_progress([backfill])
    days = DaySerializer(list_days(member, backfill), many=True).data
    return {**BackfillSerializer(progress).data, "waits": explain_wait(member, backfill), "days": days}


class BackfillViewSet(viewsets.GenericViewSet[Backfill]):
    lookup_value_regex = "[0-9]{1,18}"

    def get_queryset(self) -> QuerySet[Backfill]:
        return find_backfills(get_member(self.request))

    @extend_schema(
        summary="List back-fills, newest first",
        parameters=[OpenApiParameter("workflow", description="Only those of this workflow.")],
        responses=BackfillSerializer(many=True),
    )
    def list(self, request: Request) -> Response:
        backfills = self.get_queryset()
        if name := request.query_params.get("workflow"):
            backfills = backfills.filter(workflow__name=name.replace("\0", " "))
        page = read_progress(self.paginate_queryset(backfills) or [])
        return self.get_paginated_response(BackfillSerializer(page, many=True).data)

    @extend_schema(summary="Get a back-fill and its days", responses=BackfillDetailSerializer)
    def retrieve(self, request: Request, pk: str) -> Response:
        return Response(serialize_backfill(get_member(request), self.get_object()))

    @extend_schema(summary="Stop a back-fill", request=None, responses={202: BackfillDetailSerializer})
    @action(detail=True, methods=["post"])
    def stop(self, request: Request, pk: str) -> Response:
        member = get_member(request)
        backfill = stop_backfill(member=member, backfill=self.get_object())
        return Response(serialize_backfill(member, backfill), status=202)

    @extend_schema(
        summary="Retry a back-fill's failed days",
        request=RetryBackfillSerializer,
        responses={202: BackfillDetailSerializer},
    )
    @action(detail=True, methods=["post"])
    def retry(self, request: Request, pk: str) -> Response:
        member, backfill = get_member(request), self.get_object()
        backfill = retry_backfill(
            member=member, backfill=backfill, **read(RetryBackfillSerializer, request.data)
        )
        return Response(serialize_backfill(member, backfill), status=202)


class WorkflowDaysViewSet(viewsets.GenericViewSet[Workflow]):
    lookup_field = "name"
    lookup_value_regex = "[A-Za-z0-9_.-]+"

    def get_queryset(self) -> QuerySet[Workflow]:
        return Workflow.objects.restrict(get_member(self.request))

    @extend_schema(
        summary="Back-fill a range of dates",
        request=StartBackfillSerializer,
        responses={202: BackfillDetailSerializer, 200: BackfillPlanSerializer},
    )
    @action(detail=True, methods=["post"])
    def backfill(self, request: Request, name: str) -> Response:
        member, workflow = get_member(request), self.get_object()
        member.require(Action.RUN, workflow)
        body = read(StartBackfillSerializer, request.data)
        is_dry, options = body.pop("dry_run"), Options(**body)
        if is_dry:
            plan = plan_backfill(member=member, workflow=workflow, options=options)
            return Response(BackfillPlanSerializer(plan).data)
        backfill = start_backfill(member=member, workflow=workflow, options=options)
        return Response(serialize_backfill(member, backfill), status=202)

    @extend_schema(
        summary="See which days are loaded, failed or missing",
        parameters=[DayRangeSerializer],
        responses=CalendarSerializer,
    )
    @action(detail=True)
    def calendar(self, request: Request, name: str) -> Response:
        workflow, ends = self.get_object(), read(DayRangeSerializer, request.query_params)
        days = read_calendar(get_member(request), workflow, ends.get("first_day"), ends.get("last_day"))
        return Response(CalendarSerializer({"days": days}).data)
