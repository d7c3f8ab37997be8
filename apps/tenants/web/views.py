"""The console's dialogs that suspend, resume and delete a tenant."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.utils.functional import cached_property

from apps.cdc.models import Subscription
from apps.ops.tenants.deletion import delete_tenant
from apps.ops.tenants.summary import describe_deletion
from apps.ops.tenants.suspension import resume_tenant, suspend_tenant
from apps.runs.models import Trigger
from apps.tenants.models import Tenant
from apps.ui.dialogs import Dialog
from apps.ui.requests import SignedInRequest

TENANTS = "admin:tenants_tenant_changelist"
MAX_NOTES = 10  # The audit trail has them all.


class TenantDialog(Dialog):
    request: SignedInRequest
    states: tuple[str, ...]  # those of a tenant in which the dialog applies

    @cached_property
    def tenant(self) -> Tenant:
        return get_object_or_404(Tenant, pk=self.kwargs["pk"])

    def get_context(self) -> dict[str, Any]:
        tenant = self.tenant
        refusal = tenant.explain_inactive() or f"The tenant {tenant.slug} is not suspended."
        return {
            "tenant": tenant,
            "trail": [("Tenants", reverse(TENANTS))],
            "refusal": "" if tenant.state in self.states else refusal,
        }


class Suspend(TenantDialog):
    template_name = "tenants/suspend.html"
    title = verb = "Suspend"
    is_destructive = True
    states = ("active",)

    def get_context(self) -> dict[str, Any]:
        active = self.tenant.runs.active().exclude(trigger=Trigger.EXTERNAL)
        return super().get_context() | {"active_runs": active.count()}

    def act(self, form: forms.Form) -> HttpResponse:
        count = suspend_tenant(tenant=self.tenant, by=self.request.user)
        messages.success(self.request, f"{self.tenant} is suspended. Runs told to stop: {count:,}.")
        return redirect(TENANTS)


class Resume(TenantDialog):
    template_name = "tenants/resume.html"
    title = verb = "Resume"
    states = ("suspended",)

    def act(self, form: forms.Form) -> HttpResponse:
        notes = resume_tenant(tenant=self.tenant, by=self.request.user).notes
        messages.success(self.request, f"{self.tenant} is active again.")
        for note in notes[:MAX_NOTES]:
            messages.warning(self.request, note)
        if more := len(notes[MAX_NOTES:]):
            messages.warning(self.request, f"The entry tenant.resume in the audit trail names {more:,} more.")
        return redirect(TENANTS)


class DeleteForm(forms.Form):
    slug = forms.CharField(
        label="To confirm, type the tenant’s slug",
        widget=forms.TextInput({"autocomplete": "off", "autocapitalize": "none", "spellcheck": "false"}),
    )


class Delete(TenantDialog):
    template_name = "tenants/delete.html"
    form_class = DeleteForm
    title = verb = "Delete"
    is_destructive = True
    states = ("active", "suspended")

    def get_context(self) -> dict[str, Any]:
        return super().get_context() | {"summary": describe_deletion(tenant=self.tenant)}

    def act(self, form: forms.Form) -> HttpResponse:
        tenant, request = self.tenant, self.request
        if delete_tenant(tenant=tenant, slug=form.cleaned_data["slug"], by=request.user):
            messages.success(request, f"{tenant} has been deleted.")
        else:
            messages.success(
                request, f"{tenant} is being deleted. It leaves this list when a worker is done."
            )
        if Subscription.objects.filter(tenant_slug=tenant.slug, has_slot=True).exists():
            messages.warning(
                request, "Any replication slot that cannot be dropped appears under Leftover slots."
            )
        return redirect(TENANTS)
