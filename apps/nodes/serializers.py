from rest_framework import serializers

from apps.nodes.models import LogLine, Node
from apps.nodes.rejects import Cause
from apps.runs.serializers import TrackedSerializer


class NodeSerializer(TrackedSerializer):
    trace = serializers.SerializerMethodField(help_text="For those who may view objects.")

    class Meta:
        model = Node
        fields = [
            *("id", "parent", "step", "kind", "path", "depth", "iteration", "label", "attempt", "previous"),
            *("is_current", "is_automatic", *TrackedSerializer.Meta.fields),
            *("watermark_before", "watermark_after", "skip_reason", "activity", "worker", "trace"),
        ]

    def get_trace(self, node: Node) -> str | None:
        types = f"{node.run.type_id} {node.nested_types}"
        return node.trace if self.context["member"].may_all("view_objects", types) else None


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
