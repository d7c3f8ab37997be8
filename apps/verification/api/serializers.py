from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from apps.permissions.models import Member
from apps.runs.models import Run
from apps.runs.status import Status
from apps.verification import reports
from apps.verification.models import COUNTS, SchemaChange, Verification
from apps.verification.reports import Outcome


class SampleSerializer(serializers.Serializer[Any]):
    key = serializers.DictField()
    problem = serializers.CharField()
    columns = serializers.DictField(help_text="For each column, the source's value and the target's.")


class VerificationSerializer(serializers.ModelSerializer[Verification]):
    """The context's `readable` holds the ids of the verifications whose samples may be shown."""

    source = serializers.CharField()  # type: ignore[assignment]
    is_equal = serializers.BooleanField()
    columns = serializers.DictField(child=serializers.IntegerField(), help_text="Differing rows by column.")
    left_out = serializers.DictField(
        child=serializers.CharField(), help_text="Columns not compared, and why."
    )
    notes = serializers.ListField(child=serializers.CharField())
    samples = serializers.SerializerMethodField(help_text="null without the permission view objects.")

    class Meta:
        model = Verification
        fields = [
            *("table", *COUNTS, "is_equal", "source", "columns", "left_out", "notes", "samples"),
            *("run", "node", "verified_at"),
        ]

    @extend_schema_field(SampleSerializer(many=True, allow_null=True))
    def get_samples(self, verification: Verification) -> list[dict[str, Any]] | None:
        return verification.read_samples() if verification.pk in self.context["readable"] else None


class ReportedTableSerializer(VerificationSerializer):
    step = serializers.CharField(source="node.path", help_text="Tells apart tables that have one name.")

    class Meta(VerificationSerializer.Meta):
        fields = [*VerificationSerializer.Meta.fields, "step"]


class UnverifiedSerializer(serializers.Serializer[Any]):
    step = serializers.CharField()
    reason = serializers.CharField()


class VerifyReportSerializer(serializers.Serializer[Any]):
    tables = ReportedTableSerializer(many=True, help_text="Those with differences come first.")
    failed = UnverifiedSerializer(many=True, help_text="What could not be verified this time.")
    skipped = UnverifiedSerializer(many=True, help_text="The copies that Verify does not cover.")
    run = serializers.IntegerField()
    status = serializers.ChoiceField(Status.choices)
    ok = serializers.BooleanField(
        help_text="The run has ended, verified its tables and found no differences."
    )


class TableSchemaChangeSerializer(serializers.ModelSerializer[SchemaChange]):
    class Meta:
        model = SchemaChange
        fields = ["kind", "table", "column", "message", "at", "run", "node"]


def serialize_verifications(member: Member, verifications: list[Verification]) -> list[dict[str, Any]]:
    context = {"readable": reports.list_readable_samples(member, verifications)}
    return list(VerificationSerializer(verifications, many=True, context=context).data)


def serialize_report(member: Member, run: Run) -> dict[str, Any]:
    """Return a verify run's report, for the API and the command line."""
    nodes: list[Any] = list(reports.find_tables(member, run))
    verified = [node.verification for node in nodes if hasattr(node, "verification")]
    failed = [node for node in nodes if node.outcome == Outcome.FAILED]
    context = {"readable": reports.list_readable_samples(member, verified)}
    return {
        "tables": list(ReportedTableSerializer(verified, many=True, context=context).data),
        "failed": [{"step": node.path, "reason": reports.explain_unverified(node)} for node in failed],
        "skipped": [
            {"step": one.path, "reason": one.skip_reason} for one in reports.find_skipped(member, run)
        ],
        "run": run.pk,
        "status": run.status,
        "ok": run.status == Status.SUCCESS and not failed,
    }
