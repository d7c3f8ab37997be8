"""The API endpoints that are made from the run actions' records."""

from typing import Any

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import decorators, serializers, viewsets
from rest_framework.request import Request
from rest_framework.response import Response

from apps.core.bulk import act_on_each
from apps.execution.actions.delete import DELETE
from apps.execution.actions.registry import RunAction, list_run_actions
from apps.execution.actions.restart.service import RESTART
from apps.execution.actions.undo import UNDO
from apps.permissions.api.authentication import get_member
from apps.permissions.models import Member
from apps.runs.api.serializers import RunSerializer
from apps.runs.models import Run
from apps.ui.api.base import InputSerializer, read
from apps.ui.bulk_actions import MAX_SELECTED, describe_outcomes, present_outcomes


class RunIdsSerializer(InputSerializer):
    ids = serializers.ListField(
        child=serializers.IntegerField(min_value=1, max_value=2**63 - 1),
        allow_empty=False,
        max_length=MAX_SELECTED,
    )


class RestartSeveralSerializer(RunIdsSerializer):
    newest = serializers.BooleanField(default=False, help_text="Use each workflow's newest definition.")


OUTCOMES = describe_outcomes("Run", id=serializers.IntegerField())


class RunActionViewSet(viewsets.GenericViewSet[Run]):
    serializer_class = RunSerializer
    lookup_value_regex = "[0-9]{1,18}"

    def get_queryset(self) -> QuerySet[Run]:
        return Run.objects.restrict(get_member(self.request), "view")

    def find_actor(self, run: Run) -> Member:
        return get_member(self.request)


def _add_endpoint(action: RunAction) -> None:
    def endpoint(self: RunActionViewSet, request: Request, pk: str) -> Response:
        return Response(RunSerializer(action.service(member=get_member(request), run=self.get_object())).data)

    _route(
        RunActionViewSet, action.name, endpoint, detail=True, summary=f"{action.label} a run", request=None
    )


def add_bulk_endpoint(viewset: Any, action: RunAction, operation_prefix: str) -> None:
    """Add the action on several runs to a viewset that has `find_actor`."""
    body = RestartSeveralSerializer if action is RESTART else RunIdsSerializer

    def endpoint(self: Any, request: Request) -> Response:
        options = read(body, request.data)
        ids = options.pop("ids")
        found = self.get_queryset().in_bulk(ids)
        outcomes = act_on_each(
            ids, found, lambda run: action.service(member=self.find_actor(run), run=run, **options)
        )
        return present_outcomes(outcomes, "id")

    names = {
        "summary": f"{action.label} several runs",
        "operation_id": f"{operation_prefix}_{action.name}_several",
    }
    _route(viewset, action.name, endpoint, detail=False, request=body, responses=OUTCOMES, **names)


def _route(viewset: Any, name: str, endpoint: Any, *, detail: bool, **schema: Any) -> None:
    # Never the bare name: a method named `delete` would answer every DELETE request.
    endpoint.__name__ = f"{name}_one" if detail else f"{name}_several"
    routed = decorators.action(["post"], detail=detail, url_path=name)(endpoint)
    setattr(viewset, endpoint.__name__, extend_schema(**schema)(routed))


for run_action in list_run_actions():
    # `RunViewSet` serves these itself: Restart and Undo with their previews, and Delete as DELETE.
    if run_action not in (RESTART, UNDO, DELETE):
        _add_endpoint(run_action)
    if run_action.bulk_explanation:
        add_bulk_endpoint(RunActionViewSet, run_action, "runs")
