from typing import Any

from django.contrib import admin
from django.db.models import Count, QuerySet
from django.http import HttpRequest

from apps.permissions.models import Role, WorkflowType
from apps.permissions.roles import add_workflow_type, change_workflow_type, delete_role, save_role
from apps.permissions.web.forms import RoleForm
from apps.tenants.admin import ServiceAdmin
from apps.ui.model_admins import display_field
from apps.ui.requests import SignedInRequest, TenantRequest
from apps.ui.sites import console, tenant_site


@admin.register(Role, site=tenant_site)
class RoleAdmin(ServiceAdmin):
    route = "roles"
    form = RoleForm
    list_display = ("name", "rights", "runs", "member_count")
    delete_warning = "Connections that are limited to it stay limited."

    member_count = display_field("member_count", "Members", str)

    def get_queryset(self, request: TenantRequest) -> QuerySet[Role]:
        roles = Role.objects.restrict(request.member, "view").prefetch_related("grants")
        return roles.annotate(member_count=Count("members")).order_by("id")

    def get_fields(self, request: HttpRequest, obj: Role | None = None) -> tuple[str, ...]:
        return ("name", "rights") if obj and obj.is_admin else ("name", "permissions", "own_runs_only")

    def has_view_permission(self, request: TenantRequest, obj: Role | None = None) -> bool:
        return request.member.is_admin

    has_add_permission = has_view_permission

    def has_change_permission(self, request: TenantRequest, obj: Role | None = None) -> bool:
        return request.member.is_admin and not (obj and obj.is_admin)

    has_delete_permission = has_change_permission

    def save_model(self, request: TenantRequest, obj: Role, form: Any, change: bool) -> None:
        obj.pk = save_role(
            member=request.member,
            role=obj if change else None,
            name=obj.name,
            grants=form.cleaned_data["permissions"],
            own_runs_only=obj.own_runs_only,
        ).pk

    def delete_model(self, request: TenantRequest, obj: Role) -> None:
        delete_role(member=request.member, role=obj)

    @admin.display(description="May")
    def rights(self, role: Role) -> str:
        if role.is_admin:
            return "Do everything, and manage the tenant. This role cannot be changed."
        grouped: dict[str, list[str]] = {}
        for name, actions in role.matrix.items():
            grouped.setdefault(", ".join(actions).replace("_", " ").capitalize(), []).append(name)
        return " ".join(f"{actions}: {', '.join(types)}." for actions, types in grouped.items()) or "Nothing."

    def runs(self, role: Role) -> str:
        return "Own" if role.own_runs_only else "All"


@admin.register(WorkflowType, site=console)
class WorkflowTypeAdmin(ServiceAdmin):
    route = "types"
    fields = list_display = ("name", "description")

    def get_readonly_fields(self, request: HttpRequest, obj: WorkflowType | None = None) -> tuple[str, ...]:
        return ("name",) if obj else ()  # Definitions refer to the name.

    def has_delete_permission(self, request: HttpRequest, obj: WorkflowType | None = None) -> bool:
        return False  # Runs keep their type for good.

    def save_model(self, request: SignedInRequest, obj: WorkflowType, form: Any, change: bool) -> None:
        if change:
            change_workflow_type(workflow_type=obj, description=obj.description, by=request.user)
        else:
            add_workflow_type(name=obj.name, description=obj.description, by=request.user)
