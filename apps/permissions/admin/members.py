from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import reverse

from apps.core.formats import format_ago
from apps.permissions.members import find_member, remove_member, set_member
from apps.permissions.models import Invitation, Member, Role
from apps.permissions.web.forms import MemberForm
from apps.signin.requirements import get_provider_name
from apps.tenants.admin import ServiceAdmin, act_in, warn_of_lost_admins
from apps.ui.model_admins import display_field, format_links
from apps.ui.requests import TenantRequest
from apps.ui.sites import console, tenant_site


@admin.register(Member, site=console)
class MemberAdmin(ServiceAdmin):
    route = "members"
    form = MemberForm
    fields = ("user", "tenant", "role_name")
    list_display = ("user", "tenant", "role")
    list_select_related = ("user", "tenant", "role")
    search_fields = ("user__username", "tenant__name", "tenant__slug", "role__name")
    ordering = ("tenant__name", "user__username")
    empty_hint = "A member is a user with a role in one tenant."
    delete_verb = "Remove"
    delete_warning = "They lose access to the tenant at once, and their API tokens for it are revoked."

    def get_readonly_fields(self, request: HttpRequest, obj: Member | None = None) -> tuple[str, ...]:
        return ("user", "tenant") if obj else ()

    def save_model(self, request: HttpRequest, obj: Member, form: Any, change: bool) -> None:
        member, role = act_in(obj.tenant, request), form.cleaned_data["role_name"]
        with warn_of_lost_admins(request, [obj.tenant]):
            obj.pk = set_member(member=member, user=obj.user, role=role).pk

    def delete_model(self, request: HttpRequest, obj: Member) -> None:
        with warn_of_lost_admins(request, [obj.tenant]):
            remove_member(member=act_in(obj.tenant, request), user=obj.user)


@admin.register(Member, site=tenant_site)
class TenantMemberAdmin(ServiceAdmin):
    route = "members"
    list_display = ("user", "email", "role", "added", "remove")
    list_select_related = ("user", "role")
    fields = ("username", "role")
    readonly_fields = ("username",)
    search_fields = ("user__username", "user__email", "role__name")
    change_list_template = "permissions/members.html"
    empty_hint = "Invite someone, and they show here once they have accepted."
    delete_verb = "Remove"
    delete_warning = "They lose this tenant's pages, and their tokens, exports and invitations, at once."

    email = display_field("user.email", "Email", str)
    added = display_field("created_at", "Added", format_ago)

    def changelist_view(self, request: Any, extra_context: Any = None) -> Any:
        pending = Invitation.objects.restrict(request.member).pending()
        context = {
            "invitations": pending.select_related("role").order_by("id"),
            "provider": get_provider_name(),
        }
        return super().changelist_view(request, context)

    def delete_model(self, request: TenantRequest, obj: Member) -> None:
        with warn_of_lost_admins(request, [obj.tenant]):
            remove_member(member=request.member, user=obj.user)

    def response_delete(self, request: HttpRequest, obj_display: str, obj_id: Any) -> HttpResponse:
        self.message_user(request, f"{obj_display} was removed.")
        is_member = find_member(request.user, request.tenant)  # type: ignore[attr-defined]
        return HttpResponseRedirect(reverse("tenant:permissions_member_changelist" if is_member else "home"))

    @admin.display(description="")
    def remove(self, member: Member) -> str:
        return format_links({"Remove": reverse("tenant:permissions_member_delete", args=[member.pk])})

    def get_queryset(self, request: TenantRequest) -> QuerySet[Member]:
        return Member.objects.restrict(request.member, "view").order_by("user__username")

    def has_view_permission(self, request: TenantRequest, obj: Member | None = None) -> bool:
        return request.member.is_admin

    def has_add_permission(self, request: TenantRequest, obj: Member | None = None) -> bool:
        return False

    has_change_permission = has_delete_permission = has_view_permission

    def formfield_for_foreignkey(self, db_field: Any, request: TenantRequest, **kwargs: Any) -> Any:
        roles = Role.objects.restrict(request.member, "view")
        return super().formfield_for_foreignkey(db_field, request, queryset=roles, **kwargs)

    def save_model(self, request: TenantRequest, obj: Member, form: Any, change: bool) -> None:
        with warn_of_lost_admins(request, [obj.tenant]):
            set_member(member=request.member, user=obj.user, role=obj.role.name)

    def username(self, member: Member) -> str:
        return str(member)
