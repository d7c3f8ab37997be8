from rest_framework import serializers

from apps.nodes.models import LogLine, Node
from apps.nodes.rejects import Cause
from apps.runs.serializers import TrackedSerializer


class NodeSerializer(TrackedSerializer):
    class Meta:
        model = Node
        fields = [
            *("id", "parent", "step", "kind", "path", "iteration", "attempt", "previous"),
            *("is_current", "is_automatic", *TrackedSerializer.Meta.fields),
            *("watermark_before", "watermark_after", "skip_reason", "activity", "worker", "trace"),
        ]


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
