"""The dialogs that start, stop and retry a back-fill, and its page."""

from collections.abc import Mapping, Sequence
from typing import Any

from django import forms
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.utils.functional import cached_property

from apps.engine.definition.parameters import Parameter
from apps.execution.backfills import service
from apps.execution.backfills.progress import find_backfills
from apps.execution.backfills.traits import find_traits
from apps.permissions.actions import Action
from apps.runs.backfills import Backfill
from apps.runs.web.backfills.panels import BackfillProgress
from apps.ui.dialogs import Dialog
from apps.ui.panels import Panel
from apps.ui.requests import TenantRequest
from apps.ui.views import Page
from apps.workflows.confirmations import fingerprint
from apps.workflows.web.forms import ParametersForm
from apps.workflows.web.views import WorkflowDialog, make_trail

RELOADS = {"": None, "no": False, "yes": True}


class BackfillForm(ParametersForm):
    first_day = forms.DateField(label="From", widget=forms.DateInput({"type": "date"}))
    last_day = forms.DateField(
        label="To", widget=forms.DateInput({"type": "date"}), help_text="It is included."
    )
    parallel = forms.IntegerField(
        label="Days at once",
        initial=1,
        min_value=1,
        max_value=service.MAX_PARALLEL,
        help_text="Keep 1 if a day builds on the day before, or if days share a staging table.",
    )
    reload = forms.ChoiceField(
        label="Days that are already loaded",
        required=False,
        choices=[("", "Run again only if that is harmless"), ("no", "Skip"), ("yes", "Reload")],
    )
    stop_on_error = forms.BooleanField(label="Stop at the first failed day", required=False)
    every_day = forms.BooleanField(
        label="Every day", required=False, help_text="Also the days on which the schedule does not run."
    )

    def __init__(self, data: Any, declared: Mapping[str, Parameter], initial: Mapping[str, str]) -> None:
        super().__init__(data, declared)
        self.initial = {
            name: initial[name] for name in ("first_day", "last_day", "reload") if name in initial
        }

    @property
    def options(self) -> service.Options:
        names = ("first_day", "last_day", "parallel", "stop_on_error", "every_day")
        return service.Options(
            **{name: self.cleaned_data[name] for name in names},
            reload=RELOADS[self.cleaned_data["reload"]],
            parameters=self.parameters,
        )


class Start(WorkflowDialog):
    """Says what a request would do, and starts it once the same request is sent again."""

    template_name = "runs/backfills/start.html"
    title = "Back-fill"
    action = Action.RUN
    plan: service.Plan | None = None
    reviewed = ""

    def make_form(self, data: Any) -> BackfillForm:
        return BackfillForm(data, self.workflow.definition.parameters, self.request.GET.dict())

    def get_context(self) -> dict[str, Any]:
        return {**super().get_context(), "refusal": find_traits(self.workflow).refusal}

    def act(self, form: Any) -> HttpResponse:
        asked = {"member": self.request.member, "workflow": self.workflow, "options": form.options}
        self.reviewed = fingerprint(repr(form.options), self.fingerprint())
        if self.request.POST.get("reviewed") != self.reviewed:
            self.plan = service.plan_backfill(**asked)
            return self._render(form)
        return redirect("tenant:backfill", service.start_backfill(**asked, confirmation=self.confirmation).pk)


def get_backfill(request: TenantRequest, pk: int) -> Backfill:
    return get_object_or_404(find_backfills(request.member), pk=pk)


class BackfillPage(Page):
    request: TenantRequest
    template_name = "runs/backfills/page.html"

    @cached_property
    def backfill(self) -> Backfill:
        return get_backfill(self.request, self.kwargs["pk"])

    def get_panels(self) -> Sequence[Panel]:
        return [BackfillProgress(self.request, self.backfill)]

    def get_context(self) -> dict[str, Any]:
        return {"title": str(self.backfill), "trail": make_trail(self.backfill.workflow)}


class BackfillDialog(Dialog):
    request: TenantRequest
    template_name = "runs/backfills/confirm.html"
    action: str
    explanation: str

    @cached_property
    def backfill(self) -> Backfill:
        backfill = get_backfill(self.request, self.kwargs["pk"])
        self.request.member.require(self.action, backfill)
        return backfill

    def get_context(self) -> dict[str, Any]:
        own = (str(self.backfill), reverse("tenant:backfill", args=[self.backfill.pk]))
        return {"trail": [*make_trail(self.backfill.workflow), own]}


class Stop(BackfillDialog):
    title = verb = "Stop"
    action = Action.STOP
    is_destructive = True
    explanation = (
        "No more days begin, and the running statements of those that have begun are rolled back. "
        "Loaded days stay, and Resume can carry on from there."
    )

    def check_applies(self) -> None:
        service.check_stoppable(self.backfill)

    def act(self, form: Any) -> HttpResponse:
        service.stop_backfill(member=self.request.member, backfill=self.backfill)
        return redirect("tenant:backfill", self.backfill.pk)


class Retry(BackfillDialog):
    title = verb = "Retry failed days"
    action = Action.RUN
    resume = False
    explanation = (
        "Each failed day's run is restarted from its failures, with the newest definition. "
        "Its finished steps, and the days that are loaded, stay as they are."
    )

    def check_applies(self) -> None:
        service.plan_retry(self.backfill, self.backfill.workflow, resume=self.resume)

    def act(self, form: Any) -> HttpResponse:
        service.retry_backfill(member=self.request.member, backfill=self.backfill, resume=self.resume)
        return redirect("tenant:backfill", self.backfill.pk)


class Resume(Retry):
    title = verb = "Resume"
    resume = True
    explanation = (
        "The stopped and failed days run, with the newest definition. A day that had begun carries on "
        "from where it ended."
    )
