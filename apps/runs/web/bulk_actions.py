"""The dialogs that take a run action on several runs at once."""

from collections.abc import Sequence
from typing import Any

from django import forms
from django.db.models import QuerySet

from apps.execution.actions.registry import RunAction
from apps.execution.actions.restart.preview import preview_restart
from apps.execution.actions.restart.service import RESTART
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.runs.web.views import bind_dialog
from apps.tenants.admin import act_in
from apps.ui.bulk_actions import SelectionDialog
from apps.ui.dialogs import Dialog
from apps.ui.requests import TenantRequest


class OwnedSelection(SelectionDialog):
    """Rows of one tenant on its site, and of any tenant in the site console."""

    request: TenantRequest
    model: Any

    @property
    def is_in_console(self) -> bool:
        return self.request.current_app == "admin"

    def get_queryset(self) -> QuerySet[Any]:
        rows = self.model.objects.select_related("tenant")
        visible: QuerySet[Any] = rows if self.is_in_console else rows.restrict(self.request.member, "view")
        return visible

    def find_actor(self, record: Any) -> Member:
        return act_in(record.tenant, self.request) if self.is_in_console else self.request.member


class RunSelection(OwnedSelection):
    model = Run
    noun = "run"
    list_page = ("Runs", "tenant:runs")
    action: RunAction

    def get_queryset(self) -> QuerySet[Run]:
        return super().get_queryset().select_related("workflow")

    def explain_refusal(self, record: Run) -> str:
        return self.action.explain_refusal(self.find_actor(record), record)

    def fingerprint_row(self, record: Run) -> str:
        return self.action.fingerprint(record)

    def act_on(self, record: Run, **options: Any) -> Run | None:
        member, confirmation = self.find_actor(record), self.find_confirmation(record)
        return self.action.service(member=member, run=record, confirmation=confirmation, **options)


class RestartSeveralForm(forms.Form):
    definition = forms.ChoiceField(
        choices=[("", "Each run's own"), ("newest", "Each workflow's newest")], required=False
    )


class RestartSelection(RunSelection):
    form_class = RestartSeveralForm

    def list_warnings(self, record: Run) -> Sequence[str]:
        return preview_restart(record, member=self.find_actor(record)).warnings

    def act_on(self, record: Run, **options: Any) -> Run | None:
        return super().act_on(record, newest=bool(self.request.POST.get("definition")))


def make_bulk_dialog(action: RunAction) -> type[Dialog]:
    base = RestartSelection if action is RESTART else RunSelection
    return bind_dialog(base, action, done=action.done, explanation=action.bulk_explanation)
