"""Health on a tenant's pages: the home page's line, a workflow's own panel, and the badge of both."""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from typing import Any
from weakref import WeakKeyDictionary

from django.db.models import Q
from django.urls import reverse
from django.utils.html import format_html

from apps.core.db.locks import database_now
from apps.core.formats import format_data_age
from apps.health.assess import Assessment, Health, assess_for, classify, explain_to
from apps.portal.web import watches as watch
from apps.ui.panels import IDLE_REFRESH_SECONDS, Panel
from apps.ui.requests import TenantRequest
from apps.ui.templatetags.ui import icon, render_badge
from apps.workflows.models import Freshness, Workflow

# Each has an icon of its own, so that colour is never the only sign.
LOOKS = {
    Health.FAILING: ("bad", "cancel"),
    Health.STALE: ("warning", "history"),
    Health.PAUSED: ("muted", "pause_circle"),
    Health.NEVER_RUN: ("muted", "schedule"),
    Health.OK: ("good", "check_circle"),
}
MAX_NAMED = 3
MAX_EXPLAINED = 25  # of each health, which covers the first page of the grid below the line

_found_by_line: WeakKeyDictionary[TenantRequest, dict[int, Assessment]] = WeakKeyDictionary()


def assess_rows(request: TenantRequest, ids: Collection[int]) -> dict[int, Assessment]:
    """Assess a grid's workflows by id, unless the home page's line has just done it."""
    if (found := _found_by_line.get(request, {})).keys() >= set(ids):
        return found
    return {one.workflow_id: one for one in assess_for(request.member, database_now(), Q(pk__in=ids))}


def render_health(health: Health, url: str, *, text: str = "", title: str = "") -> str:
    tone, symbol = LOOKS[health]
    markup = '<a class="tp-status tp-{}" href="{}" title="{}">{}{}</a>'
    return format_html(markup, tone, url, title, icon(symbol), text or health.label)


def render_age(data_as_of: datetime | None) -> str:
    return format_data_age(data_as_of) if data_as_of else "No data"


class HealthLine(Panel):
    request: TenantRequest
    id = "freshness"
    title = "Freshness"
    template_name = "health/line.html"
    watches = watch.HEALTH

    def get_context(self) -> dict[str, Any]:
        member, now = self.request.member, database_now()
        found = classify(Workflow.objects.restrict(member), now)
        groups = defaultdict(list)
        for one in found:
            groups[one.health].append(one)
        first = [one for group in groups.values() for one in group[:MAX_EXPLAINED]]
        explained = {one.workflow_id: one for one in explain_to(member, first, now)}
        _found_by_line[self.request] = explained
        dated = [(one.data_as_of, one.workflow_name) for one in found if one.data_as_of]
        as_of, oldest = min(dated, default=(None, ""))
        return {
            "groups": [
                self._describe(health, groups[health], explained) for health in Health if health in groups
            ],
            "oldest": oldest,
            "age": render_age(as_of),
            "refresh_seconds": IDLE_REFRESH_SECONDS,
        }

    def _describe(
        self, health: Health, found: list[Assessment], explained: dict[int, Assessment]
    ) -> dict[str, Any]:
        url = reverse("tenant:workflows", query={"health": health})
        label = health.label if health == Health.OK else health.label.lower()
        first = found[:MAX_NAMED] if health not in (Health.OK, Health.NEVER_RUN) else []
        named = [explained[one.workflow_id] for one in first]
        return {
            "badge": render_health(health, url, text=f"{len(found):,} {label}"),
            "named": [(one, one.find_url(self.request.tenant.slug)) for one in named],
            "has_more": len(found) > len(named),
        }


class WorkflowHealth(Panel):
    request: TenantRequest
    id = "health"
    title = "Health"
    template_name = "health/workflow.html"
    watches = watch.HEALTH

    def __init__(self, request: TenantRequest, workflow: Workflow) -> None:
        super().__init__(request)
        self.workflow = workflow

    def get_context(self) -> dict[str, Any]:
        now = database_now()
        if not (found := assess_for(self.request.member, now, Q(pk=self.workflow.pk))):
            return {}  # It was archived a moment ago.
        [assessment] = found
        tone, symbol = LOOKS[assessment.health]
        row = Freshness.objects.filter(workflow=self.workflow).first()
        is_ahead = row and (row.max_age or row.fresh_by) and row.stale_at and row.stale_at > now
        return {
            "assessment": assessment,
            "badge": render_badge(tone, symbol, assessment.health.label),
            "age": render_age(assessment.data_as_of),
            "expect": row,
            "stale_at": row.stale_at if row and is_ahead else None,
            "refresh_seconds": IDLE_REFRESH_SECONDS,
        }
