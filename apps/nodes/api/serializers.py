from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from apps.nodes.metrics.flat import Metric
from apps.nodes.metrics.replicated_tables import Outcome, SchemaChange, Summary
from apps.nodes.metrics.running_tasks import name_worker
from apps.nodes.models import FileOperation, LogLine, Node
from apps.nodes.rejects import Cause
from apps.runs.api.serializers import TrackedSerializer


class LoopSerializer(serializers.Serializer[Any]):
    iterations = serializers.IntegerField(allow_null=True)
    started = serializers.IntegerField()
    failures = serializers.IntegerField()
    retries = serializers.IntegerField()


class NodeSerializer(TrackedSerializer):
    kind = serializers.CharField(source="display_kind")
    trace = serializers.SerializerMethodField(help_text="For those who may view objects.")
    worker = serializers.SerializerMethodField(help_text="An alias, unless you are a site admin.")
    needs = serializers.ListField(
        child=serializers.CharField(), read_only=True, help_text="What a dbt model or test depends on."
    )
    loop = serializers.SerializerMethodField(
        help_text="The counts of a loop, or of a replicate step's tables."
    )

    class Meta:
        model = Node
        fields = [
            *("id", "parent", "step", "kind", "path", "depth", "iteration", "label", "attempt", "previous"),
            *("is_current", "is_automatic", *TrackedSerializer.Meta.fields),
            *("watermark_before", "watermark_after", "skip_reason", "activity", "worker", "trace"),
            "waits_for",
            *("name", "loop", "needs"),
        ]

    def get_worker(self, node: Node) -> str:
        return name_worker(node.worker, show_host=self.context.get("show_host", False))

    @extend_schema_field(LoopSerializer(allow_null=True))
    def get_loop(self, node: Node) -> dict[str, int | None] | None:
        if (tally := self.context.get("tallies", {}).get(node.pk)) is None:
            return None
        unstarted = (node.iterations or 0) - node.iterations_started
        started = node.iterations_started if unstarted else node.loop_size or 0
        counts = {"iterations": node.loop_size, "started": started}
        return {**counts, "failures": tally.failures, "retries": tally.retries}

    def get_trace(self, node: Node) -> str | None:
        types = f"{node.run.type_id} {node.nested_types}"
        return node.trace if self.context["member"].may_all("view_objects", types) else None


class SchemaChangeSerializer(serializers.Serializer[SchemaChange]):
    node = serializers.IntegerField()
    kind = serializers.CharField()
    table = serializers.CharField()
    column = serializers.CharField()
    message = serializers.CharField()


class ReplicatedTableSerializer(TrackedSerializer):
    table = serializers.CharField(source="label")
    outcome = serializers.ChoiceField(Outcome.choices)

    class Meta:
        model = Node
        fields = ["id", "step", "path", "table", "outcome", "attempt", *TrackedSerializer.Meta.fields]


class TableSummarySerializer(serializers.Serializer[Summary]):
    total = serializers.IntegerField()
    outcomes = serializers.DictField(child=serializers.IntegerField(), help_text="Tables, by outcome.")
    not_started = serializers.IntegerField(help_text="These have no node, and so no outcome.")


class ReplicationSerializer(serializers.Serializer[Any]):
    tables = TableSummarySerializer()
    schema_changes = SchemaChangeSerializer(many=True)


class LogLineSerializer(serializers.ModelSerializer[LogLine]):
    step = serializers.CharField(source="node.path", allow_null=True)
    level = serializers.SerializerMethodField()

    class Meta:
        model = LogLine
        fields = ["id", "at", "node", "step", "level", "message"]

    def get_level(self, line: LogLine) -> str:
        return line.get_level_display().lower()


class CauseSerializer(serializers.Serializer[list[Cause]]):
    step = serializers.CharField()
    code = serializers.CharField()
    column = serializers.CharField()
    reason = serializers.CharField()
    rows = serializers.IntegerField()


class MetricSerializer(serializers.Serializer[Any]):
    workflow = serializers.CharField()
    step = serializers.CharField()
    node = serializers.IntegerField()
    executions = serializers.IntegerField()
    started_at = serializers.DateTimeField(allow_null=True)
    finished_at = serializers.DateTimeField(allow_null=True)
    duration_seconds = serializers.SerializerMethodField()
    extracted = serializers.IntegerField()
    loaded = serializers.IntegerField()
    is_sql = serializers.BooleanField(help_text="If so, its rows are not among the run's records.")
    status = serializers.CharField()
    display_status = serializers.CharField()
    watermark = serializers.CharField()
    warning = serializers.CharField()
    error = serializers.CharField()

    def get_duration_seconds(self, metric: Metric) -> float | None:
        return None if metric.duration is None else metric.duration.total_seconds()


class FileOperationSerializer(serializers.ModelSerializer[Any]):
    step = serializers.CharField(source="node.path")

    class Meta:
        model = FileOperation
        fields = [
            "id",
            "at",
            "node",
            "step",
            "operation",
            "connection",
            "path",
            "destination",
            "bytes",
            "rows",
        ]


class TaskSerializer(serializers.Serializer[Any]):
    run = serializers.IntegerField(source="node.run_id")
    workflow = serializers.CharField(source="node.run.workflow_name")
    node = serializers.IntegerField(source="node.pk")
    step = serializers.CharField(source="node.path")
    activity = serializers.CharField(source="node.activity")
    started_at = serializers.DateTimeField(allow_null=True)
    extracted = serializers.IntegerField(source="node.received")
    loaded = serializers.IntegerField(source="node.loaded")
    rows_per_second = serializers.IntegerField(allow_null=True)
    worker = serializers.CharField()


class ErrorCountSerializer(serializers.Serializer[Any]):
    code = serializers.CharField()
    counts = serializers.CharField(help_text="What is counted: steps, tables or rows.")
    count = serializers.IntegerField()
    node = serializers.IntegerField()
    step = serializers.CharField()
    column = serializers.CharField()
    message = serializers.CharField()


class ErrorCountsSerializer(serializers.Serializer[Any]):
    results = ErrorCountSerializer(many=True)
    next = serializers.URLField(allow_null=True)
    is_partial = serializers.BooleanField(help_text="Not every rejected row was counted.")


class RejectSerializer(serializers.Serializer[Any]):
    step = serializers.CharField()
    file = serializers.CharField()
    line = serializers.IntegerField(allow_null=True)
    column = serializers.CharField()
    value = serializers.CharField(allow_null=True)
    code = serializers.CharField()
    reason = serializers.CharField()
    row = serializers.DictField(child=serializers.CharField(allow_null=True))
