"""The page of one cause, with its runs, and the dialog that restarts them together."""

from typing import Any

from django import forms
from django.core import signing
from django.http import HttpRequest, HttpResponse
from django.urls import reverse

from apps.core.errors import Invalid
from apps.execution.actions.restart.service import RESTART
from apps.health.causes import Cause, find_cause
from apps.health.restart_cause import make_confirmation, restart_batch
from apps.health.web.fleet import REFRESH_SECONDS, Fleet, list_outages
from apps.runs.models import RunQuerySet
from apps.runs.web.bulk_actions import RestartSeveralForm
from apps.runs.web.filters import SiteRunFilterSet
from apps.runs.web.parts import AllJobHistories
from apps.runs.web.tables import run_url
from apps.tenants.admin import act_in
from apps.ui.dialogs import Dialog
from apps.ui.pagination import among
from apps.ui.panels import Panel
from apps.ui.views import Page, render_page

GONE = "No workflow is failing for this cause any more."
LISTED_RUNS = 500


def _lead_to_fleet() -> list[tuple[str, str]]:
    return [(Fleet.title, reverse("admin:index"))]


class CauseRunFilterSet(SiteRunFilterSet):
    def filter_queryset(self, queryset: Any) -> Any:
        """Hide none of the group's runs. A stream that keeps failing has a routine run in it."""
        self.form.cleaned_data.update(routine=True, all_scopes=True)
        return super().filter_queryset(queryset)


class CauseRuns(AllJobHistories):
    title = "Runs with this cause"
    template_name = "health/cause_runs.html"
    filterset_class = CauseRunFilterSet
    optional_columns = (
        *AllJobHistories.optional_columns,
        *("status", "duration", "execution_type", "scope", "for_date", "restarts"),
    )
    is_exportable = False
    empty_title = GONE
    empty_hint = "Its runs have been restarted, or later runs have done their work."

    def __init__(self, request: HttpRequest, cause: Cause | None) -> None:
        super().__init__(request, whole_page=True)
        self.cause = cause

    def get_runs(self) -> RunQuerySet:
        return (
            super()
            .get_runs()
            .filter(among([one.run_id for one in self.cause.failures] if self.cause else []))
        )

    def get_context(self) -> dict[str, Any]:
        own = {"cause": self.cause, "refresh_seconds": REFRESH_SECONDS}
        return {**super().get_context(), **own}


class CausePage(Page):
    template_name = "health/fleet_page.html"

    def get_panels(self) -> list[Panel]:
        return [CauseRuns(self.request, find_cause(self.kwargs["cause_id"]))]

    def get_context(self) -> dict[str, Any]:
        return {"title": "Cause", "trail": _lead_to_fleet()}


class RestartCause(Dialog):
    """Each POST restarts one batch. Until the last, its answer is a form that sends itself for the next."""

    template_name = "health/restart_cause.html"
    form_class = RestartSeveralForm
    title = verb = RESTART.label

    def get_context(self) -> dict[str, Any]:
        cause = find_cause(self.kwargs["cause_id"])
        if not (cause and cause.is_restartable):
            return {"refusal": cause.refusal if cause else GONE, "trail": _lead_to_fleet()}
        return {
            "cause": cause,
            "failures": sorted(cause.failures, key=lambda one: one.tenant_name.casefold())[:LISTED_RUNS],
            "unlisted": len(cause.failures[LISTED_RUNS:]),
            "confirmation": make_confirmation(cause),
            "explanation": RESTART.bulk_explanation,
            "outages": list_outages(),
            "trail": _lead_to_fleet(),
        }

    def act(self, form: forms.Form) -> HttpResponse:
        report, definition = self._read_report(), form.cleaned_data["definition"]
        batch = restart_batch(
            confirmation=self.confirmation,
            find_actor=lambda tenant: act_in(tenant, self.request),
            newest=bool(definition),
        )
        for one in batch.outcomes:
            if not one.refusal:
                report["restarted"] += 1
            else:
                run = one.record
                link = (f"{run.tenant}: {run}", run_url(run)) if run else (f"#{one.key}", "")
                report["refused"].setdefault(one.refusal, []).append(link)
        context = {
            "title": self.title,
            "trail": _lead_to_fleet(),
            "batch": batch,
            "definition": definition,
            "restarted": report["restarted"],
            "refusals": list(report["refused"].items()),
            "refused_count": sum(map(len, report["refused"].values())),
            "report": signing.dumps(report, salt=__name__, compress=True),
        }
        return render_page(self.request, "health/restart_report.html", context)

    def _read_report(self) -> Any:
        """Return the outcomes of the earlier batches."""
        if not (text := self.request.POST.get("report")):
            return {"restarted": 0, "refused": {}}
        try:
            return signing.loads(text, salt=__name__)
        except signing.BadSignature:
            raise Invalid("The report so far is damaged. Confirm again to restart the rest.") from None
