"""Starting a workflow's runs through the API."""

from typing import Any

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.execution.altering import alter_table
from apps.execution.idempotency import start_once
from apps.execution.starting import start_range, start_run
from apps.permissions.api import get_member
from apps.permissions.models import Member
from apps.runs.models import Run, Scope
from apps.runs.serializers import (
    RunSerializer,
)
from apps.tenants.errors import Invalid
from apps.ui.api import InputSerializer, read
from apps.ui.api_schema import IDEMPOTENCY_KEY
from apps.workflows.forms import read_change
from apps.workflows.models import Workflow
from apps.workflows.serializers import StartSerializer


class ScopedStartSerializer(StartSerializer):
    scope = serializers.ChoiceField([Scope.WORKFLOW, Scope.SINGLE_NODE, Scope.TEST], required=False)
    step = serializers.CharField(required=False, help_text="The one step to run, or the first of several.")
    to_step = serializers.CharField(required=False, help_text="The last step to run.")
    date = serializers.DateField(required=False, help_text="The day that the run is for.")
    external_id = serializers.CharField(
        required=False, max_length=200, help_text="Your own name for the run."
    )


class AlterSerializer(InputSerializer):
    connection = serializers.CharField()
    table = serializers.CharField()
    operation = serializers.ChoiceField(["add", "rename", "retype", "drop"])
    column = serializers.CharField()
    new_name = serializers.CharField(required=False)
    type = serializers.CharField(required=False)
    when_free = serializers.BooleanField(default=False, help_text="Queue it if the table is busy.")


class StartViewSet(viewsets.GenericViewSet[Workflow]):
    lookup_field = "name"
    lookup_value_regex = "[A-Za-z0-9_.-]+"

    def get_queryset(self) -> QuerySet[Workflow]:
        return Workflow.objects.restrict(get_member(self.request), "view").select_related("version")

    @extend_schema(
        summary="Start a run",
        parameters=[IDEMPOTENCY_KEY],
        request=ScopedStartSerializer,
        responses={202: RunSerializer},
    )
    @action(detail=True, methods=["post"])
    def run(self, request: Request, name: str) -> Response:
        member, workflow = get_member(request), self.get_object()
        body = read(ScopedStartSerializer, request.data)
        run = start_once(
            member=member,
            workflow=workflow,
            key=request.headers.get("Idempotency-Key"),
            request=body,
            start=lambda: _start(member, workflow, dict(body)),
        )
        return Response(RunSerializer(run).data, status=202)

    @extend_schema(
        summary="Change a column of a table", request=AlterSerializer, responses={202: RunSerializer}
    )
    @action(detail=True, methods=["post"])
    def alter(self, request: Request, name: str) -> Response:
        member, workflow = get_member(request), self.get_object()
        body = read(AlterSerializer, request.data)
        when_free = body.pop("when_free")
        run = alter_table(member=member, workflow=workflow, change=read_change(body), when_free=when_free)
        return Response(RunSerializer(run).data, status=202)


def _start(member: Member, workflow: Workflow, body: dict[str, Any]) -> Run:
    parameters = body.pop("parameters")
    if (window := body.pop("range", None)) is None:
        return start_run(
            member=member,
            workflow=workflow,
            parameters=parameters,
            scope=body.get("scope", Scope.WORKFLOW),
            first_step=body.get("step"),
            last_step=body.get("to_step"),
            for_date=body.get("date"),
            external_id=body.get("external_id"),
        )
    if body:
        raise Invalid(f"`range` cannot be combined with `{next(iter(body))}`.")
    return start_range(member=member, workflow=workflow, parameters=parameters, **window)
