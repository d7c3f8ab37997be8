"""The shapes of the dashboard's figures and of tables, for the API's description."""

from typing import Any

from drf_spectacular.utils import PolymorphicProxySerializer, extend_schema_serializer
from rest_framework import serializers

from apps.locks.api.serializers import LockSerializer
from apps.ops.retention import MAX_KEPT_DAYS
from apps.runs.api.serializers import ChangesSerializer, RowsSerializer
from apps.runs.status import DISPLAY_CHOICES, Status
from apps.ui.api.base import InputSerializer
from apps.verification.api.serializers import VerificationSerializer


class FiguresSerializer(serializers.Serializer[Any]):
    received = serializers.IntegerField()
    ingested = serializers.IntegerField()
    skipped = serializers.IntegerField()
    failed = serializers.IntegerField()
    undone = serializers.IntegerField(help_text="Those of the ingested records that Undo has taken back.")
    rate = serializers.FloatField(allow_null=True, help_text="Ingested divided by received.")
    ingested_rate = serializers.FloatField(
        allow_null=True,
        help_text="The page's rate. It leaves out skipped records, and is never 1 if a run failed.",
    )


class TotalSerializer(FiguresSerializer):
    failed_workflows = serializers.IntegerField()


class BarSerializer(FiguresSerializer):
    start = serializers.DateTimeField()


class LineSerializer(FiguresSerializer):
    tenant = serializers.CharField(required=False, allow_null=True, help_text="Only in the site API.")


class SourceLineSerializer(LineSerializer, TotalSerializer):
    source = serializers.CharField(allow_null=True)  # type: ignore[assignment]
    kind = serializers.CharField(allow_null=True)
    category = serializers.CharField()
    last_failed_run = serializers.IntegerField(allow_null=True)


class WorkflowLineSerializer(LineSerializer):
    workflow = serializers.CharField()
    sources = serializers.ListField(child=serializers.CharField())
    targets = serializers.ListField(child=serializers.CharField())
    data_type = serializers.CharField()
    last_active = serializers.DateTimeField(allow_null=True)
    failed_runs = serializers.IntegerField()
    last_failed_run = serializers.IntegerField(allow_null=True)


class SumsSerializer(serializers.Serializer[Any]):
    total = TotalSerializer()
    chart = BarSerializer(many=True)


@extend_schema_serializer(many=False)
class DashboardSerializer(SumsSerializer):
    start = serializers.DateTimeField()
    end = serializers.DateTimeField()
    filtered = SumsSerializer(help_text="As on the page: of the lines that the filters find.")
    results = PolymorphicProxySerializer(
        component_name="DashboardLine",
        serializers=[SourceLineSerializer, WorkflowLineSerializer],
        resource_type_field_name=None,
        many=True,
    )
    next = serializers.URLField(allow_null=True)


class TableSerializer(serializers.Serializer[Any]):
    id = serializers.CharField()
    name = serializers.CharField()
    written_by = serializers.ListField(child=serializers.CharField())
    read_by = serializers.ListField(child=serializers.CharField())
    loaded_at = serializers.DateTimeField(allow_null=True)
    verified_at = serializers.DateTimeField(allow_null=True)
    equal_at = serializers.DateTimeField(allow_null=True, help_text="When it was last proved equal.")
    differs = serializers.BooleanField(
        allow_null=True, help_text="null if it has not been verified, or not since Undo or Truncate."
    )


class TableDetailSerializer(TableSerializer):
    locks = LockSerializer(many=True)
    starts = serializers.ListField(child=serializers.CharField(), help_text="Workflows that wait for it.")
    verification = VerificationSerializer(allow_null=True)


class LoadCountsSerializer(RowsSerializer, ChangesSerializer):
    files = serializers.IntegerField()
    bytes = serializers.IntegerField()


class LoadSerializer(serializers.Serializer[Any]):
    run = serializers.IntegerField()
    node = serializers.IntegerField()
    path = serializers.CharField()
    status = serializers.ChoiceField(Status.choices)
    display_status = serializers.ChoiceField(DISPLAY_CHOICES)
    finished_at = serializers.DateTimeField(allow_null=True)
    rows = LoadCountsSerializer()
    is_sql = serializers.BooleanField(help_text="If so, its rows are not among the run's records.")
    is_shared = serializers.BooleanField(
        help_text="Whether `rows` includes those of the step's other tables."
    )


def _make_days_field() -> serializers.IntegerField:
    return serializers.IntegerField(
        min_value=1,
        max_value=MAX_KEPT_DAYS,
        allow_null=True,
        required=False,
        help_text="null keeps for ever.",
    )


class RetentionSerializer(InputSerializer):
    keep_runs_days = _make_days_field()
    keep_logs_days = _make_days_field()
    keep_rejects_days = _make_days_field()
