import django_tables2 as tables
from django.template.loader import render_to_string
from django.urls import reverse

from apps.runs.models import Run
from apps.runs.templatetags.runs import status_badge
from apps.ui.columns import TextColumn, TimeColumn, styled
from apps.workflows.models import Workflow


class WorkflowTable(tables.Table):  # type: ignore[misc]
    name = TextColumn("Name", linkify=("tenant:workflow", [tables.A("name")]), attrs=styled("tp-name"))
    source = TextColumn("Source Module", accessor="source_module")
    status = tables.Column(
        "Last Status",
        accessor="latest__run",
        order_by="last_status",
        default="Never run",
        attrs=styled("tp-status-cell"),
    )
    success = TimeColumn(
        "Successful Run",
        accessor="latest__success__finished_at",
        order_by="last_success_at",
        linkify=("tenant:run", [tables.A("latest__success__pk")]),
    )
    checked = TimeColumn("Checked", accessor="checked_at")
    actions = tables.Column("Actions", empty_values=(), orderable=False, attrs=styled("tp-action"))

    def render_status(self, value: Run) -> str:
        return status_badge(value.status, reverse("tenant:run", args=[value.pk]))

    def render_actions(self, record: Workflow) -> str:
        context = {"workflow": record, "may_run": self.request.member.may("run", record.type_id)}
        return render_to_string("workflows/run_now.html", context, self.request)
