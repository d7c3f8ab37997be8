from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from apps.locks.models import Lock
from apps.runs.api.serializers import WaitSerializer


class LockSerializer(serializers.ModelSerializer[Lock]):
    table = serializers.CharField(source="label")
    run = serializers.IntegerField(source="node.run_id")
    workflow = serializers.CharField(source="node.run.workflow_name")
    step = serializers.CharField(source="node.path")
    wait = serializers.SerializerMethodField(help_text="The holder that it waits for.")

    class Meta:
        model = Lock
        fields = [
            *("id", "table", "state", "run", "workflow", "node", "step"),
            *("requested_at", "acquired_at", "wait"),
        ]

    @extend_schema_field(WaitSerializer(allow_null=True))
    def get_wait(self, lock: Lock) -> dict[str, Any] | None:
        wait = self.context["waits"].get(lock.pk)
        return WaitSerializer(wait).data if wait else None
