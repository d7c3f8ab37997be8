"""The page on which a tenant's admins set its retention."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import reverse

from apps.monitoring.retention import MAX_DAYS, PERIODS, set_retention
from apps.ui.dialogs import Dialog
from apps.ui.requests import TenantRequest


def _ask_days(label: str, help_text: str) -> forms.IntegerField:
    return forms.IntegerField(
        label=label, help_text=help_text, required=False, min_value=1, max_value=MAX_DAYS
    )


class RetentionForm(forms.Form):
    keep_runs_days = _ask_days("Days to keep runs", "A run takes its log and rejected rows with it.")
    keep_logs_days = _ask_days("Days to keep logs", "The run’s error and counts stay.")
    keep_rejects_days = _ask_days("Days to keep rejected rows", "After that, they cannot be loaded again.")


class RetentionPage(Dialog):
    request: TenantRequest
    template_name = "monitoring/retention.html"
    title, verb = "Retention", "Save"

    def make_form(self, data: Any) -> RetentionForm:
        self.request.member.require_admin()
        return RetentionForm(data, initial={name: getattr(self.request.tenant, name) for name in PERIODS})

    def get_context(self) -> dict[str, Any]:
        return {"trail": [("Home", reverse("tenant:index"))]}

    def act(self, form: forms.Form) -> HttpResponse:
        set_retention(member=self.request.member, **form.cleaned_data)
        messages.success(self.request, "Saved. A change takes effect in an hour.")
        return redirect("tenant:retention")
