"""A table's page."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest
from django.shortcuts import get_object_or_404
from django.urls import reverse

from apps.locks.models import Lock
from apps.locks.web.parts import Locks
from apps.monitoring import lineage
from apps.monitoring.web.parts import Tables
from apps.monitoring.web.tables import LoadTable, load_url
from apps.nodes.models import Node
from apps.ui.grid import Grid
from apps.ui.panels import IDLE_REFRESH_SECONDS, Panel
from apps.ui.requests import TenantRequest
from apps.ui.views import Page
from apps.workflows.models import TableUse


class TablePanel(Panel):
    request: TenantRequest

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
        return {"last_load": found.last_load, "users": users, "refresh_seconds": IDLE_REFRESH_SECONDS}


class TableLoads(TablePanel, Grid):
    id = "loads"
    title = "Loads"
    table_class = LoadTable
    default_sort = "-run"
    empty_title = "No loads"
    empty_hint = "No run that you may see has written this table."

    def get_queryset(self) -> QuerySet[Node]:
        return lineage.find_loads(self.request.member, self.use.identity).select_related("run")

    def get_row_url(self, record: Node) -> str:
        return load_url(record)

    def is_busy(self, record: Node) -> bool:
        return record.is_active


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
        kinds = (TableFacts, TableLoads, TableLocks)
        return [kind(self.request, self.use) for kind in kinds]

    def get_context(self) -> dict[str, Any]:
        return {"title": self.use.name, "trail": [(Tables.title, reverse("tenant:tables"))]}
