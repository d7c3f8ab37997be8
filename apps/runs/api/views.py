from dataclasses import asdict
from typing import Any

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.core.errors import Invalid, Refused
from apps.engine.definition.alter import NEEDS
from apps.execution.actions.alter_table import ColumnNeeded, alter_table, list_warnings, read_change
from apps.execution.actions.delete import delete_run
from apps.execution.actions.idempotency import is_repeat, start_once
from apps.execution.actions.restart.preview import preview_restart
from apps.execution.actions.restart.service import RESTART, restart_run
from apps.execution.actions.set_range import check_range, start_range
from apps.execution.actions.start import start_run
from apps.execution.actions.undo import UNDO, preview_undo, undo_run
from apps.execution.triggers.after.links import list_causes
from apps.execution.wait_reasons import attach_waits
from apps.locks.waits import describe_waits
from apps.nodes.nested_workflows import reveal_errors
from apps.permissions.actions import Action
from apps.permissions.api.authentication import get_member
from apps.permissions.models import Member
from apps.runs.api.filters import ApiRunFilterSet
from apps.runs.api.serializers import (
    HolderSerializer,
    ListedRunSerializer,
    RestartPreviewSerializer,
    RunDetailSerializer,
    RunSerializer,
    UndoPreviewSerializer,
    WaitSerializer,
)
from apps.runs.models import Run, RunQuerySet, Scope
from apps.runs.notes import set_note
from apps.runs.progress import attach_progress
from apps.runs.targets import list_targets
from apps.ui.api.base import PAGE_PARAMETERS, InputSerializer, read
from apps.ui.api.schema import IDEMPOTENCY_KEY, describe_filters
from apps.workflows.api.serializers import ConfirmationSerializer, StartSerializer
from apps.workflows.models import Workflow


class NoteSerializer(InputSerializer):
    note = serializers.CharField(allow_blank=True)


class RestartSerializer(ConfirmationSerializer):
    node = serializers.IntegerField(
        min_value=1, max_value=2**63 - 1, required=False, help_text="The id of the node to restart from."
    )
    newest = serializers.BooleanField(default=False, help_text="Use the workflow's newest definition.")


def describe_run(member: Member, run: Run) -> dict[str, Any]:
    reveal_errors(member, [run])
    attach_waits(member, [run])
    shown = dict(ListedRunSerializer(run).data)
    attach_progress([run])
    shown["progress_percent"] = run.progress and run.progress.percent
    targets = list_targets(member, run)
    shown["targets"] = targets and [asdict(target) for target in targets]
    shown["trace"] = run.trace if member.may(Action.VIEW_OBJECTS, run.type_id) else None
    shown["causes"] = [HolderSerializer(one).data for one in list_causes(member, run)]
    if run.is_active:
        shown["waits"] = [WaitSerializer(wait).data for wait in describe_waits(member, run)]
    return shown


class RunViewSet(viewsets.ReadOnlyModelViewSet[Run]):
    serializer_class = RunSerializer
    lookup_value_regex = "[0-9]{1,18}"

    def get_queryset(self) -> RunQuerySet:
        runs = Run.objects.restrict(get_member(self.request), "view").select_related("workflow", "version")
        return runs.defer("version__source", *([] if self.detail else ["trace"]))

    @extend_schema(
        summary="List runs, newest first",
        parameters=describe_filters(ApiRunFilterSet),
        responses=ListedRunSerializer(many=True),
    )
    def list(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        member, history = get_member(request), self.get_queryset().history()
        filters = ApiRunFilterSet(request.query_params, history, member=member)
        runs = self.paginate_queryset(filters.require_rows(also_known=PAGE_PARAMETERS)) or []
        reveal_errors(member, runs)
        attach_waits(member, runs)
        return self.get_paginated_response(ListedRunSerializer(runs, many=True).data)

    @extend_schema(summary="Get a run", responses=RunDetailSerializer)
    def retrieve(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        return Response(describe_run(get_member(request), self.get_object()))

    @extend_schema(summary="Set a run's note", request=NoteSerializer)
    def partial_update(self, request: Request, pk: str) -> Response:
        run, member = self.get_object(), get_member(request)
        member.require(Action.RUN, run)
        reveal_errors(member, [run])
        return Response(RunSerializer(set_note(member, run, read(NoteSerializer, request.data)["note"])).data)

    @extend_schema(summary="Delete a run that has ended")
    def destroy(self, request: Request, pk: str) -> Response:
        delete_run(member=get_member(request), run=self.get_object())
        return Response(status=204)

    @extend_schema(
        summary="Restart a run from its failures", request=RestartSerializer, responses={202: RunSerializer}
    )
    @action(detail=True, methods=["post"])
    def restart(self, request: Request, pk: str) -> Response:
        run, member, body = self.get_object(), get_member(request), read(RestartSerializer, request.data)
        if node_id := body.pop("node", None):
            body["node"] = run.nodes.restrict(member).filter(pk=node_id).first()
            if body["node"] is None:
                raise Invalid(f"This run has no node {node_id}. Its nodes/ lists them.")
        run = restart_run(member=member, run=run, **body)
        return Response(RunSerializer(run).data, status=202)

    @extend_schema(
        summary="See whether a restart is possible, and what it risks", responses=RestartPreviewSerializer
    )
    @restart.mapping.get
    def preview_restart(self, request: Request, pk: str) -> Response:
        run, member = self.get_object(), get_member(request)
        confirmation, refusal = RESTART.fingerprint(run), RESTART.explain_refusal(member, run)
        warnings = [] if refusal else preview_restart(run, member=member).warnings
        return Response({"refusal": refusal, "warnings": warnings, "confirmation": confirmation})

    @extend_schema(
        summary="Undo a run's loads", request=ConfirmationSerializer, responses={202: RunSerializer}
    )
    @action(detail=True, methods=["post"])
    def undo(self, request: Request, pk: str) -> Response:
        run = self.get_object()
        run = undo_run(member=get_member(request), run=run, **read(ConfirmationSerializer, request.data))
        return Response(RunSerializer(run).data, status=202)

    @extend_schema(summary="See what an undo would change", responses=UndoPreviewSerializer)
    @undo.mapping.get
    def preview_undo(self, request: Request, pk: str) -> Response:
        run = self.get_object()
        confirmation = UNDO.fingerprint(run)
        preview = preview_undo(member=get_member(request), run=run)
        return Response(UndoPreviewSerializer(asdict(preview) | {"confirmation": confirmation}).data)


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
    operation = serializers.ChoiceField(list(NEEDS))
    column = serializers.CharField()
    new_name = serializers.CharField(required=False)
    type = serializers.CharField(required=False)
    when_free = serializers.BooleanField(default=False, help_text="Queue it if the table is busy.")
    force = serializers.BooleanField(default=False, help_text="Drop the column even if steps need it.")
    dry_run = serializers.BooleanField(default=False, help_text="Only say which steps need the column.")


class ColumnUsesSerializer(serializers.Serializer[Any]):
    needed_by = serializers.ListField(
        child=serializers.CharField(), help_text="A sentence for each step that needs the column."
    )


class AlterRunSerializer(ColumnUsesSerializer, RunSerializer):
    class Meta(RunSerializer.Meta):
        fields = [*RunSerializer.Meta.fields, "needed_by"]


class StartViewSet(viewsets.GenericViewSet[Workflow]):
    lookup_field = "name"
    lookup_value_regex = "[A-Za-z0-9_.-]+"
    # Shared, because building a serializer's fields takes the CPU just when a worker claims the new run.
    run_serializer = RunSerializer()

    def get_queryset(self) -> QuerySet[Workflow]:
        return Workflow.objects.restrict(get_member(self.request), "view")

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
        key = request.headers.get("Idempotency-Key")
        if "range" in body and not is_repeat(member, workflow, key):
            if others := sorted(body.keys() - {"range", "parameters"}):
                raise Invalid(f"`range` cannot be combined with `{others[0]}`.")
            check_range(member, workflow, body["parameters"], **body["range"])
        run = start_once(
            member=member,
            workflow=workflow,
            key=key,
            request=body,
            start=lambda: _start(member, workflow, dict(body)),
        )
        return Response(self.run_serializer.to_representation(run), status=202)

    @extend_schema(
        summary="Change a column of a table",
        request=AlterSerializer,
        responses={202: AlterRunSerializer, 200: ColumnUsesSerializer},
    )
    @action(detail=True, methods=["post"])
    def alter(self, request: Request, name: str) -> Response:
        member, workflow = get_member(request), self.get_object()
        body = read(AlterSerializer, request.data)
        when_free, force, dry_run = map(body.pop, ("when_free", "force", "dry_run"))
        change, needed_by = read_change(body), list[str]()
        if dry_run:
            return Response({"needed_by": list_warnings(member=member, workflow=workflow, change=change)})

        def agree(warnings: list[str]) -> bool:
            needed_by.extend(warnings)
            return bool(force) or change.operation != "drop"  # Only a drop cannot be taken back.

        try:
            run = alter_table(
                member=member, workflow=workflow, change=change, agree=agree, when_free=when_free
            )
        except ColumnNeeded as refusal:
            raise Refused(f"{refusal} {' '.join(needed_by)} Set `force` to drop it anyway.") from None
        return Response(RunSerializer(run).data | {"needed_by": needed_by}, status=202)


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
    return start_range(member=member, workflow=workflow, parameters=parameters, is_checked=True, **window)
