from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.core.errors import Refused
from apps.execution.actions.idempotency import start_once
from apps.execution.actions.verify import start_verify
from apps.permissions.api.authentication import get_member
from apps.runs.api.serializers import RunSerializer
from apps.runs.models import Run, Scope
from apps.ui.api.base import InputSerializer, read
from apps.ui.api.schema import IDEMPOTENCY_KEY
from apps.verification.api.serializers import VerifyReportSerializer, serialize_report
from apps.workflows.models import Workflow


class VerifySerializer(InputSerializer):
    repair = serializers.BooleanField(default=False, help_text="Load the differences, and then verify.")
    parameters = serializers.DictField(default=dict)
    step = serializers.CharField(required=False, help_text="The one step to verify, or the first of several.")
    to_step = serializers.CharField(required=False, help_text="The last step to verify.")
    tables = serializers.ListField(
        child=serializers.CharField(max_length=500), default=list, help_text="Only these target tables."
    )
    date = serializers.DateField(required=False, help_text="The day to verify; by default, the last loaded.")


class VerifyViewSet(viewsets.GenericViewSet[Workflow]):
    lookup_field = "name"
    lookup_value_regex = "[A-Za-z0-9_.-]+"

    def get_queryset(self) -> QuerySet[Workflow]:
        return Workflow.objects.restrict(get_member(self.request))

    @extend_schema(
        summary="Verify or repair a workflow's tables",
        parameters=[IDEMPOTENCY_KEY],
        request=VerifySerializer,
        responses={202: RunSerializer},
    )
    @action(detail=True, methods=["post"])
    def verify(self, request: Request, name: str) -> Response:
        member, workflow, body = get_member(request), self.get_object(), read(VerifySerializer, request.data)
        run = start_once(
            member=member,
            workflow=workflow,
            key=request.headers.get("Idempotency-Key"),
            request=body,
            start=lambda: start_verify(
                member=member,
                workflow=workflow,
                repair=body["repair"],
                parameters=body["parameters"],
                first_step=body.get("step"),
                last_step=body.get("to_step"),
                tables=body["tables"],
                for_date=body.get("date"),
            ),
        )
        return Response(RunSerializer(run).data, status=202)


class VerifyReportViewSet(viewsets.GenericViewSet[Run]):
    lookup_value_regex = "[0-9]{1,18}"

    def get_queryset(self) -> QuerySet[Run]:
        return Run.objects.restrict(get_member(self.request))

    @extend_schema(
        summary="Get what a verify run found",
        description="For a repair, this is the report of the verify run that follows it.",
        responses=VerifyReportSerializer,
    )
    @action(detail=True)
    def verification(self, request: Request, pk: str) -> Response:
        run = self.get_object()
        if run.scope == Scope.REPAIR:
            run = self.get_queryset().filter(caused_by=run, scope=Scope.VERIFY).first() or run
        if run.scope != Scope.VERIFY:
            raise Refused("This run verified nothing. Start a verify run with workflows/{name}/verify/.")
        return Response(serialize_report(get_member(request), run))
