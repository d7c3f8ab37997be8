"""The base class of every admin form, and the Tenant admin in the site console."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, cast

from django import forms
from django.contrib import admin, messages
from django.db.models import Q, QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern, reverse
from django.utils.decorators import method_decorator
from django.views.decorators.debug import sensitive_post_parameters
from unfold.widgets import UnfoldAdminSelectWidget

from apps.core.errors import Refused
from apps.permissions.last_admin import list_tenants, report_lost_admins
from apps.permissions.members import find_member
from apps.permissions.models import Member
from apps.permissions.provision import change_tenant, create_tenant
from apps.tenants.models import Tenant, list_time_zones
from apps.tenants.web.views import Delete, Resume, Suspend
from apps.ui.model_admins import BaseAdmin, display_field, format_links
from apps.ui.requests import SignedInRequest
from apps.ui.sites import console, tenant_url


def act_in(tenant: Tenant, request: HttpRequest) -> Member:
    """Return the signed-in user as an actor in the tenant that a form is about."""
    member = find_member(request.user, tenant)
    if member is None:
        raise Http404
    return member


@contextmanager
def warn_of_lost_admins(request: HttpRequest, tenants: Iterable[Tenant]) -> Iterator[None]:
    with report_lost_admins(tenants) as warnings:
        yield
    for warning in warnings:
        messages.warning(request, warning)


class ServiceAdmin(BaseAdmin):
    """An admin whose `save_model` and `delete_model` call a service. A refusal is shown on the form."""

    delete_verb = "Delete"
    delete_warning = "This cannot be undone."
    delete_confirmation_template = "tenants/confirm_delete.html"

    def log_addition(self, request: HttpRequest, *details: Any) -> None:
        """The services write the audit trail, so the admin keeps no log of its own."""

    log_change = log_deletions = log_addition

    @method_decorator(sensitive_post_parameters())
    def changeform_view(
        self,
        request: HttpRequest,
        object_id: str | None = None,
        form_url: str = "",
        extra_context: Any = None,
    ) -> Any:
        context = {
            "show_save_and_continue": False,
            "show_save_and_add_another": False,
            **(extra_context or {}),
        }
        try:
            return super().changeform_view(request, object_id, form_url, context)
        except Refused as refusal:
            # The admin has no way back from saving to its form. So the form is sent through once more,
            # now failing validation with the service's reason, which keeps what the user typed.
            request.refusal = str(refusal)  # type: ignore[attr-defined]
            return super().changeform_view(request, object_id, form_url, context)

    def get_form(self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any) -> Any:
        form_class = super().get_form(request, obj, change=change, **kwargs)
        if not (refusal := getattr(request, "refusal", "")):
            return form_class

        def clean(form: forms.BaseForm) -> NoReturn:
            form_class.clean(form)  # The rest of validation may need what it adds.
            raise forms.ValidationError(refusal)

        return type(form_class.__name__, (form_class,), {"clean": clean})

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        field = super().formfield_for_dbfield(db_field, request, **kwargs)
        if field and db_field.is_relation:
            field.widget = field.widget.widget  # without the pop-ups that add and change related rows
        return field

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        # The service decides what goes with a row, and whether this user may remove it.
        return [], {}, set(), []

    def delete_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> HttpResponse:
        context = {"title": f"{self.delete_verb} {self.opts.verbose_name}", "model_admin": self}
        try:
            return cast(HttpResponse, super().delete_view(request, object_id, context))
        except Refused as refusal:
            messages.error(request, str(refusal))
            return redirect(request.path)


class TenantForm(forms.ModelForm[Tenant]):
    time_zone = forms.ChoiceField(
        choices=lambda: [(name, name) for name in list_time_zones()],
        initial="UTC",
        widget=UnfoldAdminSelectWidget,
        help_text="The tenant's pages show times in this zone.",
    )


@admin.register(Tenant, site=console)
class TenantAdmin(ServiceAdmin):
    route = "tenants"
    form = TenantForm
    fields = ("name", "slug", "time_zone", "max_running_nodes")
    list_display = ("name", "site", "status", "time_zone", "member_count", "has_admin", "controls")
    search_fields = ("name", "slug", "time_zone")
    search_labels = (
        (Q(suspended_at=None), "Active"),
        (Q(suspended_at__isnull=False, deleting_since=None), "Suspended"),
        (Q(deleting_since__isnull=False), "Being deleted"),
    )
    ordering = ("name",)
    empty_hint = "A tenant is a customer or a team, with its own members, connections and workflows."

    member_count = display_field("member_count", "Members", str)
    has_admin = display_field("has_admin", "An admin can sign in", lambda can: "Yes" if can else "No")

    def get_queryset(self, request: HttpRequest) -> QuerySet[Tenant]:
        return list_tenants().order_by("name")

    def get_readonly_fields(self, request: HttpRequest, obj: Tenant | None = None) -> tuple[str, ...]:
        return ("slug",) if obj else ()  # Links and scripts depend on it.

    def has_delete_permission(self, request: HttpRequest, obj: Tenant | None = None) -> bool:
        return False  # `Delete` takes the place of the admin's own page.

    def has_change_permission(self, request: HttpRequest, obj: Tenant | None = None) -> bool:
        return not (obj and obj.deleting_since) and super().has_change_permission(request, obj)

    def save_model(self, request: SignedInRequest, obj: Tenant, form: Any, change: bool) -> None:
        tenant = (
            obj
            if change
            else create_tenant(slug=obj.slug, name=obj.name, time_zone=obj.time_zone, by=request.user)
        )
        if change or tenant.max_running_nodes != obj.max_running_nodes:
            change_tenant(
                member=act_in(tenant, request),
                name=obj.name,
                time_zone=obj.time_zone,
                max_running_nodes=obj.max_running_nodes,
            )
        obj.pk = tenant.pk

    @admin.display(ordering="slug")
    def site(self, tenant: Tenant) -> str:
        url = tenant_url(tenant.slug)
        return url if tenant.deleting_since else format_links({url: url})

    @admin.display(ordering="suspended_at")
    def status(self, tenant: Tenant) -> str:
        return "Being deleted" if tenant.deleting_since else tenant.state.title()

    @admin.display(description="Actions")
    def controls(self, tenant: Tenant) -> str:
        verbs = () if tenant.deleting_since else ("resume" if tenant.suspended_at else "suspend", "delete")
        return format_links(
            {verb.title(): reverse(f"admin:{verb}_tenant", args=[tenant.pk]) for verb in verbs}
        )

    def get_urls(self) -> list[URLPattern]:
        return [url for url in super().get_urls() if not (url.name or "").endswith("_delete")]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        for tenant in Tenant.objects.exclude(deletion_note=""):
            messages.warning(request, f"“{tenant}” is not deleted yet. {tenant.deletion_note}")
        return super().changelist_view(request, extra_context)


console.add_page("tenants/<int:pk>/suspend/", Suspend.as_view(), name="suspend_tenant")
console.add_page("tenants/<int:pk>/resume/", Resume.as_view(), name="resume_tenant")
console.add_page("tenants/<int:pk>/delete/", Delete.as_view(), name="delete_tenant")
