from typing import Any

from rest_framework import serializers

from apps.execution.wait_reasons import CODES, WaitReason
from apps.locks.waits import Wait
from apps.runs.models import Run, Tracked
from apps.runs.status import DISPLAY_CHOICES


class RowsSerializer(serializers.Serializer[Tracked]):
    received = serializers.IntegerField()
    loaded = serializers.IntegerField()
    skipped = serializers.IntegerField()
    failed = serializers.IntegerField()


class RecordsSerializer(RowsSerializer):
    sql_rows = serializers.IntegerField(help_text="Rows that SQL wrote, which the other four leave out.")


class ChangesSerializer(serializers.Serializer[Tracked]):
    inserted = serializers.IntegerField()
    updated = serializers.IntegerField()
    deleted = serializers.IntegerField()


class HolderSerializer(serializers.Serializer[Run]):
    id = serializers.IntegerField()
    workflow = serializers.CharField(source="workflow_name")


class WaitSerializer(serializers.Serializer[Wait]):
    table = serializers.CharField()
    holder = HolderSerializer(allow_null=True, help_text="Null if you may not see it.")
    since = serializers.DateTimeField()
    is_releasing = serializers.BooleanField()


class WaitReasonSerializer(serializers.Serializer[WaitReason]):
    code = serializers.CharField(help_text=f"One of {', '.join(CODES)}.")
    reason = serializers.CharField()
    advice = serializers.CharField()
    ahead = HolderSerializer(allow_null=True, help_text="The run that it waits for, if you may see it.")


class TrackedSerializer(serializers.ModelSerializer[Any]):
    """The fields that runs and nodes share."""

    display_status = serializers.ChoiceField(
        DISPLAY_CHOICES,
        read_only=True,
        help_text="As the pages show it: `status`, unless a success is undone.",
    )
    records = RecordsSerializer(read_only=True, help_text="As the pages show them.")
    rows = RowsSerializer(source="*", read_only=True, help_text="Records and the rows of SQL together.")
    changes = ChangesSerializer(source="*", read_only=True)
    duration_seconds = serializers.SerializerMethodField(help_text="From `started_at` to `finished_at`.")
    elapsed_seconds = serializers.SerializerMethodField(
        help_text="The duration as the pages show it: so far, and without the pause before a restart."
    )

    class Meta:
        fields = [
            "is_counted",
            *("status", "error", "error_code", "warning", "rows", "changes", "files", "bytes"),
            *("queued_at", "started_at", "finished_at", "duration_seconds"),
            *("display_status", "records", "elapsed_seconds"),
        ]

    def get_duration_seconds(self, tracked: Tracked) -> float | None:
        if tracked.shifted_start and tracked.started_at and tracked.finished_at:
            return (tracked.finished_at - tracked.started_at).total_seconds()
        return None if tracked.duration is None else tracked.duration.total_seconds()

    def get_elapsed_seconds(self, tracked: Tracked) -> float | None:
        return None if (elapsed := tracked.elapsed) is None else elapsed.total_seconds()


class RunSerializer(TrackedSerializer):
    workflow = serializers.CharField(source="workflow_name")
    execution_type = serializers.CharField()
    version = serializers.IntegerField(source="version.number", allow_null=True)

    class Meta:
        model = Run
        fields = [
            *("id", "workflow", "version", "type", *TrackedSerializer.Meta.fields),
            *("error_step", "scope", "window", "trigger", "started_by", "parameters", "for_date", "restarts"),
            "backfill",
            *("log_removed_at", "rejects_removed_at"),
            *("execution_type", "agent", "external_id", "note", "undone_at"),
        ]


class ListedRunSerializer(RunSerializer):
    wait_reasons = WaitReasonSerializer(many=True, help_text="Why it waits, the most pressing first.")

    class Meta(RunSerializer.Meta):
        fields = [*RunSerializer.Meta.fields, "wait_reasons"]


class TargetSerializer(serializers.Serializer[Any]):
    step = serializers.CharField()
    connection = serializers.CharField()
    dataset = serializers.CharField()
    format = serializers.CharField()
    mode = serializers.CharField()
    max_error_percent = serializers.FloatField()
    diagnostics = serializers.BooleanField()


class RunDetailSerializer(ListedRunSerializer):
    progress_percent = serializers.IntegerField(
        allow_null=True, help_text="Of the time that it usually takes. Null unless it is at work."
    )
    targets = TargetSerializer(many=True, allow_null=True, help_text="For those who may view objects.")
    trace = serializers.CharField(allow_null=True, help_text="For those who may view objects.")
    waits = WaitSerializer(many=True, required=False, help_text="While it is active.")
    causes = HolderSerializer(many=True, help_text="The runs whose new data started it.")

    class Meta(RunSerializer.Meta):
        fields = [*ListedRunSerializer.Meta.fields, "progress_percent", "targets", "trace", "waits", "causes"]


class RestartPreviewSerializer(serializers.Serializer[Any]):
    confirmation = serializers.CharField(help_text="Send it with the call, to bind that to this preview.")
    refusal = serializers.CharField(help_text="Why it would be refused. Empty if it would not.")
    warnings = serializers.ListField(child=serializers.CharField())


class UndoneTableSerializer(ChangesSerializer):
    connection = serializers.CharField()
    table = serializers.CharField()


class UndoPreviewSerializer(serializers.Serializer[Any]):
    confirmation = serializers.CharField(help_text="Send it with the call, to bind that to this preview.")
    refusal = serializers.CharField(help_text="Why it would be refused. Empty if it would not.")
    tables = UndoneTableSerializer(many=True, help_text="The changes that the undo would make.")
    staying = serializers.ListField(child=serializers.CharField(), help_text="Steps whose work stays.")
    warnings = serializers.ListField(child=serializers.CharField())
