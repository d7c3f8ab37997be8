"""Switch several schedules at once, in pages and in the API."""

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.core.bulk import act_on_each
from apps.permissions.actions import Action
from apps.permissions.api.authentication import get_member
from apps.runs.web.bulk_actions import OwnedSelection
from apps.ui.api.base import InputSerializer, read
from apps.ui.bulk_actions import MAX_SELECTED, describe_outcomes, present_outcomes
from apps.workflows.confirmations import check_confirmation, fingerprint
from apps.workflows.models import Schedule, Workflow
from apps.workflows.schedules import switch_schedule


class SwitchOn(OwnedSelection):
    model = Workflow
    noun = "schedule"
    list_page = ("Schedules", "tenant:schedules")
    title = verb = "Switch on"
    done = "Switched on"
    explanation = "Each fires at its next time. Times that passed while it was off are skipped."
    enabled = True

    def get_queryset(self) -> QuerySet[Workflow]:
        return super().get_queryset().select_related("schedule")

    def explain_refusal(self, record: Workflow) -> str:
        if denial := self.find_actor(record).explain_denial(Action.RUN, record.type_id):
            return denial
        if not hasattr(record, "schedule"):
            return "It has no schedule."
        if record.schedule.is_enabled == self.enabled:
            return f"It is already {self.done.lower()}."
        return ""

    def fingerprint_row(self, record: Workflow) -> str:
        # Switching off is safe whatever has been saved since, and may be urgent.
        return fingerprint(record.version_id) if self.enabled else ""

    def act_on(self, record: Workflow) -> Schedule:
        check_confirmation(self.find_confirmation(record), self.fingerprint_row(record))
        return switch_schedule(member=self.find_actor(record), workflow=record, enabled=self.enabled)


class SwitchOff(SwitchOn):
    title = verb = "Switch off"
    done = "Switched off"
    explanation = "Runs that have started continue, and Run Now still works."
    enabled = False


class SwitchSeveralSerializer(InputSerializer):
    workflows = serializers.ListField(
        child=serializers.CharField(), allow_empty=False, max_length=MAX_SELECTED
    )
    enabled = serializers.BooleanField()


class ScheduleSelectionViewSet(viewsets.ViewSet):
    @extend_schema(
        summary="Switch several schedules",
        request=SwitchSeveralSerializer,
        responses=describe_outcomes("Schedule", workflow=serializers.CharField()),
    )
    @action(detail=False, methods=["post"])
    def switch(self, request: Request) -> Response:
        member, body = get_member(request), read(SwitchSeveralSerializer, request.data)
        workflows = Workflow.objects.restrict(member, "view").filter(name__in=body["workflows"])
        outcomes = act_on_each(
            body["workflows"],
            {workflow.name: workflow for workflow in workflows},
            lambda workflow: switch_schedule(member=member, workflow=workflow, enabled=body["enabled"]),
        )
        return present_outcomes(outcomes, "workflow")
