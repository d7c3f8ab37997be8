"""A table's page."""

from collections.abc import Sequence
from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.utils.functional import cached_property

from apps.execution.actions.verify import explain_no_table_verify, find_last_copy, verify_table
from apps.execution.triggers.after.links import Links
from apps.locks.models import Lock
from apps.locks.web.parts import Locks
from apps.monitoring import lineage
from apps.monitoring.web.parts import Tables
from apps.monitoring.web.tables import LoadTable, SchemaChangeTable, VerificationTable, load_url
from apps.nodes.models import Node
from apps.portal.web import watches as watch
from apps.ui.dialogs import Dialog
from apps.ui.grid import Grid
from apps.ui.panels import IDLE_REFRESH_SECONDS, Panel
from apps.ui.requests import TenantRequest
from apps.ui.views import Page
from apps.verification.models import DIFFERENCES, EXPLAINED, SchemaChange, Verification
from apps.verification.reports import find_proofs
from apps.verification.web.parts import describe_details
from apps.workflows.models import TableUse


class TablePanel(Panel):
    request: TenantRequest
    watches: watch.Watchers = (*watch.RUNS, watch.steps, watch.counts, watch.locks)

    def __init__(self, request: HttpRequest, use: TableUse) -> None:
        super().__init__(request)
        self.use = use


class TableFacts(TablePanel):
    id = "table"
    title = "Table"
    template_name = "monitoring/table.html"

    def get_context(self) -> dict[str, Any]:
        found = lineage.trace(self.request.member, [self.use])[self.use.identity]
        users = {"Written by": found.writers.values(), "Read by": found.readers.values()}
        context: dict[str, Any] = {
            "last_load": found.last_load,
            "users": users,
            "refresh_seconds": IDLE_REFRESH_SECONDS,
        }
        context["starts"] = Links(self.request.member).list_waiting_for(self.use.identity)
        return context | (self._describe_verification() if found.writers else {})

    def _describe_verification(self) -> dict[str, Any]:
        member, identity = self.request.member, self.use.identity
        context: dict[str, Any] = {
            "verify_url": reverse("tenant:verify_table", args=[identity]),
            "verify_refusal": explain_no_table_verify(member, find_last_copy(member, identity)),
        }
        if proof := find_proofs(member, [identity]).get(identity):
            counts = {
                name.replace("_", " "): getattr(proof.last, name) for name in (*DIFFERENCES, *EXPLAINED)
            }
            context |= {
                "proof": proof,
                "counts": ", ".join(f"{count:,} {name}" for name, count in counts.items() if count),
                "found": describe_details(member, [proof.last])[proof.last.pk],
            }
        return context


class TableLoads(TablePanel, Grid):
    id = "loads"
    title = "Loads"
    table_class = LoadTable
    default_sort = "-run"
    empty_title = "No loads"
    empty_hint = "No run that you may see has written this table."

    def get_queryset(self) -> QuerySet[Node]:
        return lineage.count_loads(self.request.member, self.use.identity).select_related("run")

    def get_row_url(self, record: Node) -> str:
        return load_url(record)

    def is_busy(self, record: Node) -> bool:
        return record.is_active


class TableVerifications(TablePanel, Grid):
    id = "verifications"
    title = "Verifications"
    table_class = VerificationTable
    default_sort = "-run"

    def get_queryset(self) -> QuerySet[Verification]:
        found = Verification.objects.restrict(self.request.member).filter(identity=self.use.identity)
        return found.select_related("run").defer("samples")


class TableSchemaChanges(TablePanel, Grid):
    id = "schema"
    title = "Schema changes"
    table_class = SchemaChangeTable
    default_sort = "-at"

    def get_queryset(self) -> QuerySet[SchemaChange]:
        found = SchemaChange.objects.restrict(self.request.member).filter(identity=self.use.identity)
        return found.select_related("run")


class TableLocks(TablePanel, Locks):
    title = "Lock"
    filterset_class = None  # type: ignore[assignment]
    empty_title = "Not locked"
    empty_hint = ""

    def get_locks(self) -> QuerySet[Lock]:
        return super().get_locks().filter(key=self.use.lock_key)


class TablePage(Page):
    request: TenantRequest

    @cached_property
    def use(self) -> TableUse:
        return get_object_or_404(lineage.find_tables(self.request.member), identity=self.kwargs["identity"])

    def get_panels(self) -> Sequence[Panel]:
        facts, *rest = (kind(self.request, self.use) for kind in (TableFacts, TableLoads, TableLocks))
        histories = (kind(self.request, self.use) for kind in (TableSchemaChanges, TableVerifications))
        return [facts, *(one for one in histories if one.get_queryset().exists()), *rest]

    def get_context(self) -> dict[str, Any]:
        return {"title": self.use.name, "trail": [(Tables.title, reverse("tenant:tables"))]}


class VerifyTable(Dialog):
    request: TenantRequest
    template_name = "verification/verify.html"
    title = verb = "Verify"

    @cached_property
    def use(self) -> TableUse:
        return get_object_or_404(lineage.find_tables(self.request.member), identity=self.kwargs["identity"])

    def get_context(self) -> dict[str, Any]:
        member, use = self.request.member, self.use
        load = find_last_copy(member, use.identity)
        return {
            "trail": [
                (Tables.title, reverse("tenant:tables")),
                (use.name, reverse("tenant:table", args=[use.identity])),
            ],
            "subject": use.name,
            "load": load,
            "refusal": explain_no_table_verify(member, load),
        }

    def act(self, form: Any) -> HttpResponse:
        return redirect("tenant:run", verify_table(member=self.request.member, identity=self.use.identity).pk)
