"""The Tables tab of a run's page, which lists the tables of its replicate steps."""

from collections.abc import Sequence
from typing import Any

import django_tables2
from django.db.models import QuerySet
from django.urls import reverse
from django.utils.functional import cached_property
from django.utils.html import format_html

from apps.core.db.search import label_values
from apps.core.formats import format_count
from apps.execution.models import TableLoad
from apps.nodes.metrics import replicated_tables
from apps.nodes.metrics.replicated_tables import HAS_SCHEMA_CHANGES, TABLE_ADDED, Outcome
from apps.nodes.models import NODE_SEARCH_FIELDS, Node
from apps.permissions.models import Member
from apps.runs.figures import ELAPSED
from apps.runs.models import Run, Scope
from apps.runs.status import Status
from apps.runs.templatetags.runs import LOOKS as STATUS_LOOKS
from apps.runs.templatetags.runs import status_badge
from apps.runs.web.parts import RunPanel
from apps.ui import filters
from apps.ui.columns import CountColumn, DurationColumn, styled
from apps.ui.grid import Grid
from apps.ui.templatetags.ui import icon, render_badge
from apps.workflows.models import TableUse
from apps.workflows.validity import get_valid_definition

CHANGES_SHOWN = 100
CHANGES_UNFOLDED = 3
LOOKS = {
    Outcome.FAILED: STATUS_LOOKS[Status.FAILED],
    Outcome.WARNING: STATUS_LOOKS[Status.WARNING],
    Outcome.RUNNING: STATUS_LOOKS[Status.RUNNING],
    Outcome.WAITING: STATUS_LOOKS[Status.QUEUED],
    Outcome.STOPPED: STATUS_LOOKS[Status.CANCELLED],
    Outcome.NOT_APPLIED: STATUS_LOOKS[Status.CANCELLED],
    Outcome.SKIPPED: STATUS_LOOKS[Status.SKIPPED],
    Outcome.GONE: ("muted", "link_off"),
    Outcome.CHANGED: STATUS_LOOKS[Status.SUCCESS],
    Outcome.UNCHANGED: ("muted", "equal"),
}
SORT_KEYS = {
    "outcome": "urgency",
    "table": "label",
    "rejected": "failed",
    "rows": "received",
    **{name: name for name in ("inserted", "updated", "deleted")},
    "duration": ELAPSED,
}


class SchemaChangeFilter(filters.SwitchFilter):
    def match(self, value: bool) -> Any:
        return HAS_SCHEMA_CHANGES


class TableFilterSet(filters.FilterSet):
    q = filters.SearchFilter(
        fields=(*NODE_SEARCH_FIELDS, "outputs__schema_changes"),
        labels=label_values("outcome", Outcome.choices),
        placeholder="Table or error",
    )
    outcome = filters.ValueListFilter(label="Outcome", column="outcome", choices=Outcome.choices)
    schema_changed = SchemaChangeFilter(label="Schema changed")
    inserted = filters.RangeFilter(label="Inserted", column="inserted")
    updated = filters.RangeFilter(label="Updated", column="updated")
    deleted = filters.RangeFilter(label="Deleted", column="deleted")
    rejected = filters.RangeFilter("failed", label="Rejected", column="rejected")
    sort = filters.SortFilter(SORT_KEYS, default="outcome,table")


class RowsColumn(CountColumn):
    """A count of rows. Zero is faint, and a card leaves it out."""

    def render(self, value: int) -> str:
        return format_count(value) if value else format_html('<span class="tp-zero">{}</span>', value)


class ReplicatedTableTable(django_tables2.Table):  # type: ignore[misc]
    outcome = django_tables2.Column(attrs=styled("tp-status-cell"))
    table = django_tables2.Column("Table", accessor="label", attrs=styled("tp-name"))
    inserted = RowsColumn()
    updated = RowsColumn()
    deleted = RowsColumn()
    rejected = RowsColumn("Rejected", accessor="failed")
    rows = RowsColumn("Read", accessor="received")
    duration = DurationColumn("Took", accessor="elapsed", default="")
    log = django_tables2.Column(accessor="pk", verbose_name="Log", attrs=styled("tp-action"))

    def render_outcome(self, value: str, record: Node) -> str:
        if record.undo_status:
            return status_badge(record.display_status)
        outcome = Outcome(value)
        return render_badge(*LOOKS[outcome], outcome.value.capitalize())

    def render_table(self, record: Any) -> str:
        name = format_html('<span title="{}">{}</span>', record.path, record.label)
        if record.table_url:
            name = format_html('<a href="{}">{}</a>', record.table_url, name)
        return format_html("{} <small>{}</small>", name, ", ".join(record.remarks))

    def render_log(self, record: Node) -> str:
        return format_html(
            '<button type="button" class="tp-ghost" data-node="{}" aria-label="Select {}" '
            'title="Select the table, to see its log or restart it">{}</button>',
            *(record.pk, record.label, icon("notes")),
        )


class RunTables(RunPanel, Grid):
    id = "tables"
    title = "Tables"
    template_name = "nodes/replicated_tables.html"
    table_class = ReplicatedTableTable
    filterset_class = TableFilterSet
    default_sort = "outcome"
    toolbar_filters = ("q", "outcome")
    shared_page_size = 50
    no_match_title = "No tables found"

    @classmethod
    def applies_to(cls, run: Run, member: Member) -> bool:
        """Say whether the run loads replicated tables. One that only verifies them has a tab of its own."""
        if run.scope == Scope.VERIFY:
            return False
        steps = replicated_tables.find_steps(Node.objects.restrict(member).filter(run=run))
        if steps.exclude(status=Status.SKIPPED).exists():
            return True
        # A page that is opened before the step starts needs the tab too.
        definition = get_valid_definition(run) if run.is_active else None
        return bool(definition and any(step.replicate for step in definition.steps_by_id.values()))

    @property
    def empty_title(self) -> str:  # type: ignore[override]
        if self.run.status == Status.NO_WORK:
            return "No table had changed"
        return "No table has changed" if self.summary.unlisted else "No table has started"

    @cached_property
    def summary(self) -> replicated_tables.Summary:
        return replicated_tables.summarise_tables(self.nodes)

    @cached_property
    def nodes(self) -> QuerySet[Node]:
        return Node.objects.restrict(self.request.member).filter(run=self.run)

    def get_queryset(self) -> QuerySet[Node]:
        return replicated_tables.find_tables(self.nodes).defer("trace", "context")

    def add_details(self, records: Sequence[Any]) -> None:
        with_pages = TableUse.objects.restrict(self.request.member).exclude(name="").values("identity")
        loads = TableLoad.objects.filter(node__in=[one.pk for one in records], identity__in=with_pages)
        identities = dict(loads.values_list("node", "identity"))
        has_several_steps = replicated_tables.find_steps(self.nodes).count() > 1
        for node in records:
            changes = replicated_tables.read_schema_changes(node)
            node.schema_changes = [one for one in changes if one.kind != TABLE_ADDED]
            node.table_url = node.pk in identities and reverse("tenant:table", args=[identities[node.pk]])
            remarks = {
                node.path.removesuffix(f"[{node.label}]"): has_several_steps,
                "new": len(changes) > len(node.schema_changes),
                f"attempt {node.attempt}": node.attempt > 1,
            }
            node.remarks = [text for text, applies in remarks.items() if applies]

    def get_context(self) -> dict[str, Any]:
        summary = self.summary
        changes = replicated_tables.list_schema_changes(self.nodes)
        added = sum(one.kind == TABLE_ADDED for one in changes)
        return {
            **super().get_context(),
            "summary": summary,
            "all_url": self.url_with(outcome=None, page=None),
            "outcomes": [self._describe_outcome(*pair) for pair in summary.outcomes.items()],
            "changes": changes[:CHANGES_SHOWN],
            "more_changes": len(changes[CHANGES_SHOWN:]),
            "new_tables": added,
            "other_changes": len(changes) - added,
            "are_changes_unfolded": len(changes) <= CHANGES_UNFOLDED
            and Outcome.FAILED not in summary.outcomes,
        }

    def _describe_outcome(self, outcome: Outcome, count: int) -> dict[str, Any]:
        is_chosen = outcome in self.get_state().getlist(f"{self.prefix}outcome")
        return {
            "badge": render_badge(*LOOKS[outcome], f"{format_count(count)} {outcome.label.lower()}"),
            "url": self.url_with(outcome=None if is_chosen else outcome.value, page=None),
            "is_chosen": is_chosen,
        }
