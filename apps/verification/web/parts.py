"""The Verification tab of a verify run's page."""

from collections.abc import Sequence
from typing import Any

import django_tables2
from django.db.models import QuerySet
from django.urls import reverse
from django.utils.html import format_html

from apps.core.db.search import label_values
from apps.core.formats import format_count
from apps.nodes.models import Node
from apps.nodes.web.replicated_tables import RowsColumn
from apps.permissions.models import Member
from apps.runs.models import Run, Scope
from apps.runs.web.parts import RunPanel
from apps.ui import filters
from apps.ui.columns import styled
from apps.ui.grid import Grid
from apps.ui.templatetags.ui import render_badge
from apps.verification import reports
from apps.verification.models import COUNTS, Verification
from apps.verification.reports import Outcome
from apps.verification.samples import format_key, list_values
from apps.workflows.models import TableUse

SKIPPED_SHOWN = 20
TABLES_UNFOLDED = 3
LOOKS = {
    Outcome.DIFFERENT: ("warning", "warning"),
    Outcome.FAILED: ("bad", "cancel"),
    Outcome.EXPLAINED: ("muted", "info"),
    Outcome.ACTIVE: ("busy", "progress_activity"),
    Outcome.EQUAL: ("good", "check_circle"),
}
PROBLEMS = {
    "missing": "Missing",
    "extra": "Extra",
    "different": "Different",
    "rejected": "Rejected by the load",
    "changed_since": "Changed since the load",
    "kept": "Deleted, but kept",
}


def render_outcome(outcome: Outcome, label: str = "") -> str:
    return render_badge(*LOOKS[outcome], label or outcome.label)


def render_verification(verification: Verification) -> str:
    return render_outcome(reports.find_outcome(verification))


def describe_details(member: Member, verifications: Sequence[Verification]) -> dict[int, dict[str, Any]]:
    """Return the context of verification/details.html for each verification, by its id."""
    readable = reports.list_readable_samples(member, verifications)
    return {
        one.pk: {
            "verification": one,
            "columns": sorted(one.columns.items(), key=lambda pair: (-pair[1], pair[0])),
            "left_out": sorted(one.left_out.items()),
            "may_see_values": one.pk in readable,
            "samples": [
                (PROBLEMS[sample["problem"]], format_key(sample), list_values(sample))
                for sample in (one.read_samples() if one.pk in readable else [])
            ],
        }
        for one in verifications
    }


def _count(name: str, label: str) -> RowsColumn:
    return RowsColumn(label, accessor=f"verification__{name}", default="")


class VerifiedTableTable(django_tables2.Table):  # type: ignore[misc]
    outcome = django_tables2.Column(attrs=styled("tp-status-cell"))
    table = django_tables2.Column(attrs=styled("tp-name"))
    rows = _count("rows", "Rows")
    missing = _count("missing", "Missing")
    extra = _count("extra", "Extra")
    different = _count("different", "Different")
    rejected = _count("rejected", "Rejected")
    changed_since = _count("changed_since", "Changed since")
    kept = _count("kept", "Kept")

    def render_outcome(self, value: str) -> str:
        return render_outcome(Outcome(value))

    def render_table(self, record: Any) -> str:
        name = format_html('<span title="{}">{}</span>', record.path, record.table)
        return format_html('<a href="{}">{}</a>', record.table_url, name) if record.table_url else name


class VerifiedTableFilterSet(filters.FilterSet):
    q = filters.SearchFilter(
        fields=("table", "error", "error_code", "skip_reason", "warning", "verification__notes"),
        labels=label_values("outcome", Outcome.choices),
        placeholder="Search tables",
    )
    outcome = filters.ValueListFilter(label="Outcome", column="outcome", choices=Outcome.choices)
    sort = filters.SortFilter(
        {"outcome": "urgency", "table": "table", **{name: f"verification__{name}" for name in COUNTS}},
        default="outcome,table",
    )


class RunVerification(RunPanel, Grid):
    id = "verification"
    title = "Verification"
    template_name = "verification/run.html"
    table_class = VerifiedTableTable
    filterset_class = VerifiedTableFilterSet
    default_sort = "outcome"
    toolbar_filters = ("q", "outcome")
    shared_page_size = 50
    empty_title = "No table has been verified"
    no_match_title = "No tables found"

    @classmethod
    def applies_to(cls, run: Run, member: Member) -> bool:
        return run.scope == Scope.VERIFY

    def get_queryset(self) -> QuerySet[Node]:
        return reports.find_tables(self.request.member, self.run)

    def add_details(self, records: Sequence[Any]) -> None:
        member = self.request.member
        verified = {node.pk: node.verification for node in records if hasattr(node, "verification")}
        details = describe_details(member, list(verified.values()))
        uses = TableUse.objects.restrict(member).filter(
            identity__in=[one.identity for one in verified.values()]
        )
        with_pages = set(uses.exclude(name="").values_list("identity", flat=True))
        for place, node in enumerate(records):
            one = verified.get(node.pk)
            node.table_url = (
                one and one.identity in with_pages and reverse("tenant:table", args=[one.identity])
            )
            node.details = one and details[one.pk]
            node.is_unfolded = node.outcome == Outcome.DIFFERENT and place < TABLES_UNFOLDED
            node.problem = reports.explain_unverified(node) if node.outcome == Outcome.FAILED else ""

    def get_context(self) -> dict[str, Any]:
        counts = reports.count_outcomes(self.get_queryset())
        skipped = reports.find_skipped(self.request.member, self.run)
        chosen = self.get_state().getlist(f"{self.prefix}outcome")
        return {
            **super().get_context(),
            "total": sum(counts.values()),
            "all_url": self.url_with(outcome=None, page=None),
            "outcomes": [
                {
                    "badge": render_outcome(one, f"{format_count(count)} {one.label.lower()}"),
                    "url": self.url_with(outcome=None if one in chosen else one.value, page=None),
                    "is_chosen": one in chosen,
                }
                for one, count in counts.items()
            ],
            "skipped": skipped[:SKIPPED_SHOWN],
            "skipped_count": skipped.count(),
        }
