from datetime import datetime
from typing import Any

from django.contrib import admin
from django.contrib.auth.admin import UserAdmin as BaseUserAdmin
from django.contrib.auth.models import User
from django.db.models import Count, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html
from unfold.forms import AdminPasswordChangeForm, UserChangeForm, UserCreationForm

from apps.permissions import audit
from apps.permissions.forms import MemberForm, RoleForm, TokenForm
from apps.permissions.members import find_member, remove_member, set_member
from apps.permissions.models import Invitation, Member, Role, Token, WorkflowType
from apps.permissions.provisioning import create_user
from apps.permissions.roles import add_workflow_type, delete_role, save_role
from apps.permissions.tokens import create_token, revoke_token
from apps.tenants.admin import ServiceAdmin, act_in
from apps.ui.formats import format_time
from apps.ui.requests import TenantRequest
from apps.ui.sites import MenuEntry, console, tenant_site


def show_time(moment: datetime | None) -> str:
    return format_time(moment) if moment else "Never"


@admin.register(User, site=console)
class UserAdmin(ServiceAdmin, BaseUserAdmin[User]):  # type: ignore[misc]
    route = "users"
    form = UserChangeForm
    add_form = UserCreationForm
    change_password_form = AdminPasswordChangeForm
    add_form_template = None
    add_fieldsets = ((None, {"fields": ("username", "email", "password1", "password2", "is_superuser")}),)
    fieldsets = ((None, {"fields": ("username", "email", "password", "is_active", "is_superuser")}),)
    list_display = ("username", "email", "access", "last_sign_in")
    list_filter = ()
    search_fields = ("username", "email")

    def get_readonly_fields(self, request: HttpRequest, obj: User | None = None) -> tuple[str, ...]:
        # Nobody can lock themselves out, so the site always keeps an admin.
        return ("is_active", "is_superuser") if obj == request.user else ()

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        if db_field.name == "is_superuser":
            kwargs.update(
                label="Site admin", help_text="May use this console, and do everything in every tenant."
            )
        if db_field.name == "is_active":
            kwargs.update(help_text="Switch it off to end the user's access to pages and the API at once.")
        return super().formfield_for_dbfield(db_field, request, **kwargs)

    def has_delete_permission(self, request: HttpRequest, obj: User | None = None) -> bool:
        return False  # Switching a user off keeps the record of what they did.

    def save_model(self, request: HttpRequest, obj: User, form: Any, change: bool) -> None:
        if change:
            obj.is_staff = obj.is_superuser
            obj.save()
        else:
            password = form.cleaned_data["password1"]
            obj.pk = create_user(
                username=obj.username, password=password, email=obj.email, site_admin=obj.is_superuser
            ).pk

    def record(self, request: Any, verb: str, obj: User, **details: Any) -> None:
        state = {"site_admin": obj.is_superuser, "active": obj.is_active}
        audit.record_on_account(request.user, f"user.{verb}", obj, **details, **state)

    def response_add(self, request: HttpRequest, obj: User, post_url_continue: Any = None) -> HttpResponse:
        if obj.is_superuser:
            self.message_user(request, f"{obj} was added as a site admin.")
            return HttpResponseRedirect(reverse("admin:auth_user_changelist"))
        self.message_user(request, f"{obj} was added. Now give them a role in a tenant.")
        return HttpResponseRedirect(f"{reverse('admin:permissions_member_add')}?user={obj.pk}")

    @admin.display(description="Access")
    def access(self, user: User) -> str:
        return "Switched off" if not user.is_active else "Site admin" if user.is_superuser else "Own tenants"

    @admin.display(description="Last sign-in", ordering="last_login")
    def last_sign_in(self, user: User) -> str:
        return show_time(user.last_login)


@admin.register(Member, site=console)
class MemberAdmin(ServiceAdmin):
    route = "members"
    form = MemberForm
    fields = ("user", "tenant", "role_name")
    list_display = ("user", "tenant", "role")
    list_select_related = ("user", "tenant", "role")
    search_fields = ("user__username", "tenant__name", "tenant__slug")
    ordering = ("tenant__name", "user__username")
    empty_hint = "A member is a user with a role in one tenant."
    delete_verb = "Remove"
    delete_warning = "They lose access to the tenant at once, and their API tokens for it are revoked."

    def get_readonly_fields(self, request: HttpRequest, obj: Member | None = None) -> tuple[str, ...]:
        return ("user", "tenant") if obj else ()

    def save_model(self, request: HttpRequest, obj: Member, form: Any, change: bool) -> None:
        obj.pk = set_member(
            member=act_in(obj.tenant, request), user=obj.user, role=form.cleaned_data["role_name"]
        ).pk

    def delete_model(self, request: HttpRequest, obj: Member) -> None:
        remove_member(member=act_in(obj.tenant, request), user=obj.user)


@admin.register(Member, site=tenant_site)
class TenantMemberAdmin(ServiceAdmin):
    route = "members"
    list_display = ("user", "user__email", "role", "added", "remove")
    list_select_related = ("user", "role")
    fields = ("username", "role")
    readonly_fields = ("username",)
    search_fields = ("user__username", "user__email")
    change_list_template = "permissions/members.html"
    empty_hint = "Invite someone, and they show here once they have accepted."
    delete_verb = "Remove"
    delete_warning = "They lose this tenant's pages, and their tokens, exports and invitations, at once."

    def changelist_view(self, request: Any, extra_context: Any = None) -> Any:
        waiting = Invitation.objects.restrict(request.member).filter(expires_at__gt=timezone.now())
        return super().changelist_view(
            request, {"invitations": waiting.select_related("role").order_by("id")}
        )

    def delete_model(self, request: TenantRequest, obj: Member) -> None:
        remove_member(member=request.member, user=obj.user)

    def response_delete(self, request: HttpRequest, obj_display: str, obj_id: Any) -> HttpResponse:
        self.message_user(request, f"{obj_display} was removed.")
        is_still_in = find_member(request.user, request.tenant)  # type: ignore[attr-defined]
        return HttpResponseRedirect(
            reverse("tenant:permissions_member_changelist" if is_still_in else "home")
        )

    @admin.display(description="")
    def remove(self, member: Member) -> str:
        url = reverse("tenant:permissions_member_delete", args=[member.pk])
        return format_html('<a class="tp-link" href="{}">Remove</a>', url)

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
        set_member(member=request.member, user=obj.user, role=obj.role.name)

    def username(self, member: Member) -> str:
        return str(member)

    @admin.display(ordering="created_at")
    def added(self, member: Member) -> str:
        return format_time(member.created_at)


@admin.register(Role, site=tenant_site)
class RoleAdmin(ServiceAdmin):
    route = "roles"
    form = RoleForm
    list_display = ("name", "rights", "runs", "member_count")
    delete_warning = "Connections that are limited to it stay limited."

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
        alike: dict[str, list[str]] = {}
        for name, actions in role.matrix.items():
            alike.setdefault(", ".join(actions).replace("_", " ").capitalize(), []).append(name)
        return " ".join(f"{actions}: {', '.join(types)}." for actions, types in alike.items()) or "Nothing."

    def runs(self, role: Role) -> str:
        return "Own" if role.own_runs_only else "All"

    @admin.display(description="Members", ordering="member_count")
    def member_count(self, role: Any) -> int:
        return int(role.member_count)


@admin.register(WorkflowType, site=console)
class WorkflowTypeAdmin(ServiceAdmin):
    route = "types"
    audited_as = "type"
    fields = list_display = ("name", "description")

    def get_readonly_fields(self, request: HttpRequest, obj: WorkflowType | None = None) -> tuple[str, ...]:
        return ("name",) if obj else ()  # Definitions name it.

    def has_delete_permission(self, request: HttpRequest, obj: WorkflowType | None = None) -> bool:
        return False  # Runs keep their type for good.

    def save_model(self, request: HttpRequest, obj: WorkflowType, form: Any, change: bool) -> None:
        if change:
            obj.save(update_fields=["description"])
        else:
            add_workflow_type(name=obj.name, description=obj.description)


@admin.register(Token, site=tenant_site)
class TokenAdmin(ServiceAdmin):
    route = "tokens"
    form = TokenForm
    list_display = ("name", "begins_with", "user", "access", "expires", "last_used", "revoke")
    list_display_links = None
    list_select_related = ("user",)
    empty_hint = "A token lets a script use the API in this tenant, with your rights."
    delete_verb = "Revoke"
    delete_warning = "Whatever uses this token stops working at once."

    def get_queryset(self, request: TenantRequest) -> QuerySet[Token]:
        return Token.objects.restrict(request.member, "view")

    def get_fields(self, request: HttpRequest, obj: Token | None = None) -> tuple[str, ...]:
        return ("name", "expires", "read_only") if obj else ("name", "lifetime", "read_only")

    def has_view_permission(self, request: HttpRequest, obj: Token | None = None) -> bool:
        return True  # `restrict` leaves a member their own tokens, and an admin the tenant's.

    has_add_permission = has_delete_permission = has_view_permission

    def has_change_permission(self, request: HttpRequest, obj: Token | None = None) -> bool:
        return False

    def save_model(self, request: TenantRequest, obj: Any, form: Any, change: bool) -> None:
        lifetime = form.cleaned_data["lifetime"]
        token, obj.text = create_token(
            member=request.member,
            name=obj.name,
            read_only=obj.read_only,
            expires_at=timezone.now() + lifetime if lifetime else None,
        )
        obj.pk = token.pk

    def response_add(self, request: HttpRequest, obj: Token, post_url_continue: Any = None) -> HttpResponse:
        # No redirect: the token would have to wait for it in the session or in a cookie.
        context = {
            **self.admin_site.each_context(request),
            "title": obj.name,
            "opts": self.opts,
            "token": obj,
        }
        return TemplateResponse(request, "permissions/new_token.html", context)

    def delete_model(self, request: TenantRequest, obj: Token) -> None:
        revoke_token(member=request.member, token=obj)

    def response_delete(self, request: HttpRequest, obj_display: str, obj_id: Any) -> HttpResponse:
        self.message_user(request, f"The token “{obj_display}” was revoked.")
        return HttpResponseRedirect(reverse("tenant:permissions_token_changelist"))

    def begins_with(self, token: Token) -> str:
        return f"{token.prefix}…"

    def access(self, token: Token) -> str:
        return "Read-only" if token.read_only else "Same as its user"

    @admin.display(ordering="expires_at")
    def expires(self, token: Token) -> str:
        return (
            "Expired"
            if token.expires_at and token.expires_at <= timezone.now()
            else show_time(token.expires_at)
        )

    @admin.display(ordering="used_at")
    def last_used(self, token: Token) -> str:
        return show_time(token.used_at)

    @admin.display(description="")
    def revoke(self, token: Token) -> str:
        url = reverse("tenant:permissions_token_delete", args=[token.pk])
        return format_html('<a class="tp-link" href="{}">Revoke</a>', url)


console.add_menu_entry(MenuEntry("Users", "auth_user_changelist", "person", order=110, group="Manage"))
console.add_menu_entry(
    MenuEntry("Members", "permissions_member_changelist", "group", order=120, group="Manage")
)
tenant_site.add_menu_entry(
    MenuEntry(
        "Members",
        "permissions_member_changelist",
        "group",
        order=110,
        group="Manage",
        shown=lambda request: request.member.is_admin,
    )
)
console.add_menu_entry(
    MenuEntry("Workflow Types", "permissions_workflowtype_changelist", "category", order=125, group="Manage")
)
tenant_site.add_menu_entry(
    MenuEntry(
        "Roles",
        "permissions_role_changelist",
        "badge",
        order=115,
        group="Manage",
        shown=lambda request: request.member.is_admin,
    )
)
tenant_site.add_menu_entry(
    MenuEntry("Tokens", "permissions_token_changelist", "key", order=120, group="Manage")
)
