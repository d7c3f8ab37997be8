"""Stop, Restart and Delete for several runs at once, in pages and in the API."""

from collections.abc import Callable, Sequence
from typing import Any

from django.db.models import QuerySet
from django.http import HttpResponse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.execution.actions.confirmations import fingerprint_restart, fingerprint_run
from apps.execution.actions.delete import delete_run, explain_no_delete
from apps.execution.actions.restart.preview import foresee_restart
from apps.execution.actions.restart.service import explain_no_restart, restart_run
from apps.execution.actions.stop import explain_no_stop, stop_run
from apps.permissions.api.authentication import get_member
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.runs.web.forms import RestartSeveralForm
from apps.tenants.admin import act_in
from apps.ui.api.base import InputSerializer, read
from apps.ui.bulk_actions import (
    MAX_SELECTED,
    SelectionDialog,
    act_on_each,
    describe_outcomes,
    present_outcomes,
)
from apps.ui.requests import TenantRequest


class OwnedSelection(SelectionDialog):
    """Rows of one tenant on its site, and of any tenant in the site console."""

    request: TenantRequest
    model: Any

    @property
    def is_in_console(self) -> bool:
        return self.request.current_app == "admin"

    def get_queryset(self) -> QuerySet[Any]:
        rows = self.model.objects.select_related("tenant")
        visible: QuerySet[Any] = rows if self.is_in_console else rows.restrict(self.request.member, "view")
        return visible

    def find_actor(self, record: Any) -> Member:
        return act_in(record.tenant, self.request) if self.is_in_console else self.request.member


class RunSelection(OwnedSelection):
    model = Run
    noun = "run"
    list_page = ("Runs", "tenant:runs")

    def get_queryset(self) -> QuerySet[Run]:
        return super().get_queryset().select_related("workflow")


class StopRuns(RunSelection):
    title = verb = "Stop"
    done = "Stopped"
    is_destructive = True
    explanation = "Running statements are cancelled and rolled back. Steps that have finished stay."

    def explain_refusal(self, record: Run) -> str:
        return explain_no_stop(self.find_actor(record), record)

    def act_on(self, record: Run) -> Run:
        return stop_run(member=self.find_actor(record), run=record)


class RestartRuns(RunSelection):
    title = verb = "Restart"
    done = "Restarted"
    explanation = "What did not succeed runs again. Finished steps stay."
    form_class = RestartSeveralForm
    newest = False

    def act(self, form: Any) -> HttpResponse:
        self.newest = bool(form.cleaned_data["definition"])
        return super().act(form)

    def explain_refusal(self, record: Run) -> str:
        return explain_no_restart(self.find_actor(record), record)

    def fingerprint_row(self, record: Run) -> str:
        return fingerprint_restart(record)

    def list_warnings(self, record: Run) -> Sequence[str]:
        return foresee_restart(record, member=self.find_actor(record)).warnings

    def act_on(self, record: Run) -> Run:
        return restart_run(
            member=self.find_actor(record),
            run=record,
            newest=self.newest,
            confirmation=self.find_confirmation(record),
        )


class DeleteRuns(RunSelection):
    title = verb = "Delete"
    done = "Deleted"
    is_destructive = True
    explanation = "Their steps, logs and rejected rows are deleted for good. Loaded rows and watermarks stay."

    def explain_refusal(self, record: Run) -> str:
        return explain_no_delete(self.find_actor(record), record)

    def fingerprint_row(self, record: Run) -> str:
        return fingerprint_run(record)

    def act_on(self, record: Run) -> None:
        delete_run(member=self.find_actor(record), run=record, confirmation=self.find_confirmation(record))


class RunIdsSerializer(InputSerializer):
    ids = serializers.ListField(
        child=serializers.IntegerField(min_value=1, max_value=2**63 - 1),
        allow_empty=False,
        max_length=MAX_SELECTED,
    )


class RestartSeveralSerializer(RunIdsSerializer):
    newest = serializers.BooleanField(default=False, help_text="Use each workflow's newest definition.")


@extend_schema(request=RunIdsSerializer, responses=describe_outcomes("Run", id=serializers.IntegerField()))
class RunSelectionViewSet(viewsets.ViewSet):
    @extend_schema(summary="Stop several runs", operation_id="runs_stop_several")
    @action(detail=False, methods=["post"])
    def stop(self, request: Request) -> Response:
        return self._act(request, stop_run)

    @extend_schema(
        summary="Restart several runs", operation_id="runs_restart_several", request=RestartSeveralSerializer
    )
    @action(detail=False, methods=["post"])
    def restart(self, request: Request) -> Response:
        return self._act(request, restart_run, RestartSeveralSerializer)

    # A method named `delete` would answer every DELETE request.
    @extend_schema(summary="Delete several runs", operation_id="runs_delete_several")
    @action(detail=False, methods=["post"], url_path="delete", url_name="delete")
    def erase(self, request: Request) -> Response:
        return self._act(request, delete_run)

    def _act(
        self,
        request: Request,
        service: Callable[..., object],
        shape: type[RunIdsSerializer] = RunIdsSerializer,
    ) -> Response:
        member, options = get_member(request), dict(read(shape, request.data))
        ids = options.pop("ids")
        found = Run.objects.restrict(member, "view").in_bulk(ids)
        outcomes = act_on_each(ids, found, lambda run: service(member=member, run=run, **options))
        return present_outcomes(outcomes, "id")
