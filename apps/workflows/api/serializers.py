from typing import Any

from django.utils.functional import cached_property
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from apps.cdc.models import Subscription
from apps.execution.agents import Health, explain_absence, write_start_command
from apps.execution.triggers.after.links import Links
from apps.permissions.actions import Action
from apps.runs.api.serializers import RunSerializer
from apps.ui.api.base import InputSerializer
from apps.workflows.api.links import AfterSerializer, StartedSerializer
from apps.workflows.keep_or_reset import ANSWERS
from apps.workflows.models import Agent, Schedule, Version, Watermark, Workflow


class ScheduleSerializer(serializers.ModelSerializer[Schedule]):
    workflow = serializers.CharField(source="workflow.name")
    every = serializers.CharField(source="rule.every", default=None, allow_null=True)
    cron = serializers.CharField(source="rule.cron", default=None, allow_null=True)
    enabled = serializers.BooleanField(source="is_enabled")

    class Meta:
        model = Schedule
        fields = ["workflow", "every", "cron", "words", "time_zone", "enabled", "next_slot", "last_slot"]


class SwitchSerializer(InputSerializer):
    enabled = serializers.BooleanField()


class LogSerializer(serializers.ModelSerializer[Subscription]):
    step = serializers.CharField(source="label")
    lag_seconds = serializers.FloatField(help_text="The age of `data_as_of`, or of the first load so far.")
    data_as_of = serializers.DateTimeField(source="synced_at", allow_null=True)
    slot = serializers.SerializerMethodField(help_text="Only a PostgreSQL source has one.")
    retained_bytes = serializers.IntegerField(source="retained", allow_null=True)
    max_retained_bytes = serializers.IntegerField(source="max_retained")

    class Meta:
        model = Subscription
        fields = [
            "step",
            "lag_seconds",
            "data_as_of",
            "slot",
            "retained_bytes",
            "max_retained_bytes",
            "measured_at",
        ]

    def get_slot(self, subscription: Subscription) -> str | None:
        return subscription.slot if subscription.has_slot else None


class WorkflowSerializer(serializers.ModelSerializer[Workflow]):
    version = serializers.IntegerField(source="version.number", allow_null=True)
    schedule = ScheduleSerializer(allow_null=True)
    last_run = serializers.SerializerMethodField()
    lag_seconds = serializers.SerializerMethodField(help_text="The greatest in `logs`.")
    logs = serializers.SerializerMethodField(help_text="Its steps that follow a database's log.")
    managed = serializers.BooleanField(source="managed_from", help_text="Whether it was applied from files.")

    class Meta:
        model = Workflow
        fields = [
            "name",
            "type",
            "description",
            "version",
            "source_module",
            "managed",
            "archived_at",
            "schedule",
            "checked_at",
            "last_run",
            "lag_seconds",
            "logs",
        ]

    def get_lag_seconds(self, workflow: Workflow) -> float | None:
        return max((one.lag_seconds for one in self.context["logs"][workflow.pk]), default=None)

    @extend_schema_field(LogSerializer(many=True))
    def get_logs(self, workflow: Workflow) -> Any:
        return LogSerializer(self.context["logs"][workflow.pk], many=True).data

    @extend_schema_field(RunSerializer(allow_null=True))
    def get_last_run(self, workflow: Workflow) -> dict[str, Any] | None:
        run = self.context["latest"][workflow.pk].run
        return run and RunSerializer(run).data


class WorkflowDetailSerializer(WorkflowSerializer):
    definition = serializers.SerializerMethodField(help_text="The YAML, for those who may view objects.")
    after = serializers.SerializerMethodField(help_text="What it waits for.")
    starts = serializers.SerializerMethodField(help_text="The workflows that wait for its new data.")

    class Meta(WorkflowSerializer.Meta):
        fields = [*WorkflowSerializer.Meta.fields, "definition", "after", "starts"]

    @cached_property
    def _links(self) -> Links:
        return Links(self.context["member"])

    @extend_schema_field(AfterSerializer(allow_null=True))
    def get_after(self, workflow: Workflow) -> Any:
        if not (inputs := self._links.list_inputs(workflow)):
            return None
        return AfterSerializer({"summary": self._links.summarise(workflow, inputs), "inputs": inputs}).data

    @extend_schema_field(StartedSerializer(many=True))
    def get_starts(self, workflow: Workflow) -> Any:
        return [StartedSerializer(one).data for one in self._links.list_started(workflow)]

    def get_definition(self, workflow: Workflow) -> str | None:
        shown = self.context["member"].may(Action.VIEW_OBJECTS, workflow.type_id)
        return workflow.version.source if shown and workflow.version else None


class WorkflowQuerySerializer(serializers.Serializer[Any]):
    archived = serializers.BooleanField(default=False, help_text="List the archived ones instead.")


class VersionSerializer(serializers.ModelSerializer[Version]):
    definition = serializers.CharField(source="source")
    difference = serializers.SerializerMethodField(help_text="From the version before, as a unified diff.")

    class Meta:
        model = Version
        fields = ["number", "created_at", "created_by", "definition", "difference"]

    def get_difference(self, version: Version) -> str:
        return str(self.context["differences"][version])


class CheckSerializer(InputSerializer):
    definition = serializers.CharField(trim_whitespace=False, help_text="The workflow, as YAML.")


class AnswerSerializer(InputSerializer):
    watermarks = serializers.ChoiceField(
        ANSWERS,
        required=False,
        help_text="Needed if this changes what a step with a watermark loads, or where.",
    )


class TestSerializer(CheckSerializer, AnswerSerializer):
    parameters = serializers.DictField(default=dict)


class SaveSerializer(AnswerSerializer):
    base_version = serializers.IntegerField(
        min_value=0,
        required=False,
        help_text="The version that you edited. Needed if someone else saved last.",
    )


class RevertSerializer(SaveSerializer):
    version = serializers.IntegerField(min_value=1, max_value=2**31 - 1)


class ApplySerializer(CheckSerializer, SaveSerializer):
    source_module = serializers.CharField(max_length=300, default="", allow_blank=True)


class RangeSerializer(InputSerializer):
    start = serializers.CharField(
        default=None, allow_null=True, help_text="The first value inside the range."
    )
    end = serializers.CharField(default=None, allow_null=True, help_text="The first value after it.")


class StartSerializer(InputSerializer):
    parameters = serializers.DictField(default=dict)
    range = RangeSerializer(required=False)


class ConfirmationSerializer(InputSerializer):
    confirmation = serializers.CharField(
        required=False, help_text="From the preview. The call is refused if the preview is out of date."
    )


class ResetQuerySerializer(InputSerializer):
    truncate = serializers.BooleanField(default=False)
    table = serializers.CharField(
        required=False, help_text="Reset only this table, by its source's or its target's name."
    )


class ResetSerializer(ResetQuerySerializer, ConfirmationSerializer):
    pass


class WatermarkSerializer(serializers.ModelSerializer[Watermark]):
    step = serializers.CharField(source="stream")

    class Meta:
        model = Watermark
        fields = ["step", "target", "column", "value", "moved_at"]


class SetWatermarkSerializer(InputSerializer):
    step = serializers.CharField()
    value = serializers.CharField()


class DoomedTableSerializer(serializers.Serializer[Any]):
    connection = serializers.CharField()
    table = serializers.CharField()
    rows = serializers.IntegerField(allow_null=True)
    problem = serializers.CharField()
    scopes = serializers.ListField(
        child=serializers.DictField(child=serializers.CharField()),
        help_text="If any, only their rows are deleted.",
    )


class ResetPreviewSerializer(serializers.Serializer[Any]):
    refusal = serializers.CharField(help_text="Why it would be refused. Empty if it would not.")
    tables = DoomedTableSerializer(many=True, help_text="What would be emptied.")
    repeats = serializers.ListField(child=serializers.CharField(), help_text="What would get its rows twice.")
    confirmation = serializers.CharField(help_text="Send it with the reset, which is refused if stale.")


class AgentSerializer(serializers.Serializer[Any]):
    name = serializers.CharField()
    description = serializers.CharField()
    is_remote = serializers.BooleanField()
    version = serializers.CharField(help_text="Of a remote agent, at its last contact.")
    command = serializers.CharField(help_text="It starts one of the agent's processes.")
    status = serializers.ChoiceField(["online", "lost", "offline", "wrong_version"])
    problem = serializers.CharField(help_text="Why it takes no work. Empty if it does.")
    workers = serializers.IntegerField()
    concurrency = serializers.IntegerField()
    seen_at = serializers.DateTimeField(allow_null=True)
    queued = serializers.IntegerField()
    running = serializers.IntegerField()


def describe_agent(agent: Agent, health: Health, site_url: str) -> dict[str, Any]:
    return {
        **{name: getattr(agent, name) for name in ("name", "description", "is_remote", "version")},
        "command": write_start_command(agent, site_url),
        "status": health.status,
        "problem": explain_absence(agent, health),
        **{
            name: getattr(health, name) for name in ("workers", "concurrency", "seen_at", "queued", "running")
        },
    }
