from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils import timezone

from apps.core.formats import format_ago
from apps.exports.web.views import StartExport
from apps.permissions.actors import SiteAdmin
from apps.permissions.models import Token
from apps.permissions.tokens import (
    create_site_token,
    create_token,
    list_site_tokens,
    revoke_site_token,
    revoke_token,
)
from apps.permissions.web.exports import AuditSource
from apps.permissions.web.forms import TokenForm
from apps.permissions.web.parts import AuditTrail, SiteAuditTrail
from apps.signin.web import members
from apps.signin.web.requirements import attach_checks, list_checks
from apps.tenants.admin import ServiceAdmin
from apps.ui.model_admins import format_links
from apps.ui.requests import SignedInRequest, TenantRequest
from apps.ui.resends import TOKEN_RESENT, only_once
from apps.ui.sites import console, tenant_site
from apps.ui.views import Page


class TokenAdmin(ServiceAdmin):
    route = "tokens"
    form = TokenForm
    list_display = ("name", "begins_with", "user", "access", "expires", "last_used", "revoke")
    list_display_links = None
    change_list_template = "permissions/tokens.html"
    list_select_related = ("user", "tenant")
    delete_verb = "Revoke"
    delete_warning = "Whatever uses this token stops working at once."

    def create(self, request: Any, **options: Any) -> tuple[Token, str]:
        raise NotImplementedError

    def get_fields(self, request: HttpRequest, obj: Token | None = None) -> tuple[str, ...]:
        return ("name", "expires", "read_only") if obj else ("name", "lifetime", "read_only")

    def has_view_permission(self, request: HttpRequest, obj: Token | None = None) -> bool:
        return True  # `get_queryset` leaves only the tokens that the user may see and revoke.

    has_add_permission = has_delete_permission = has_view_permission

    def has_change_permission(self, request: HttpRequest, obj: Token | None = None) -> bool:
        return False

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        lifetime = form.cleaned_data["lifetime"]
        expires_at = timezone.now() + lifetime if lifetime else None
        with only_once(request, TOKEN_RESENT):
            token, obj.text = self.create(
                request, name=obj.name, read_only=obj.read_only, expires_at=expires_at
            )
        obj.pk = token.pk

    def response_add(self, request: HttpRequest, obj: Token, post_url_continue: Any = None) -> HttpResponse:
        # No redirect: the token's text would have to be stored in the session or in a cookie.
        context = {
            **self.admin_site.each_context(request),
            "title": obj.name,
            "opts": self.opts,
            "token": obj,
        }
        return TemplateResponse(request, "permissions/new_token.html", context)

    def response_delete(self, request: HttpRequest, obj_display: str, obj_id: Any) -> HttpResponse:
        self.message_user(request, f"The token “{obj_display}” was revoked.")
        return HttpResponseRedirect(reverse(f"{self.admin_site.name}:permissions_token_changelist"))

    def begins_with(self, token: Token) -> str:
        return f"{token.prefix}…"

    def access(self, token: Token) -> str:
        rule = token.tenant.required_sign_in if token.tenant else ""
        if not token.meets(rule) and not token.user.is_superuser:
            return "None: it does not meet the sign-in rule"
        access = "Read-only" if token.read_only else "Same as its user"
        is_exempt = rule and (token.is_exempt or token.user.is_superuser)
        return f"{access}, exempt from the sign-in rule" if is_exempt else access

    @admin.display(ordering="expires_at")
    def expires(self, token: Token) -> str:
        if token.expires_at is None:
            return "Never"
        return "Expired" if token.expires_at <= timezone.now() else format_ago(token.expires_at)

    @admin.display(ordering="used_at")
    def last_used(self, token: Token) -> str:
        return format_ago(token.used_at) if token.used_at else "Never"

    @admin.display(description="")
    def revoke(self, token: Token) -> str:
        url = reverse(f"{self.admin_site.name}:permissions_token_delete", args=[token.pk])
        return format_links({"Revoke": url})


@admin.register(Token, site=tenant_site)
class TenantTokenAdmin(TokenAdmin):
    empty_hint = "A token lets a script use the API in this tenant, with your rights."

    def get_queryset(self, request: TenantRequest) -> QuerySet[Token]:
        return Token.objects.restrict(request.member, "view")

    def create(self, request: TenantRequest, **options: Any) -> tuple[Token, str]:
        return create_token(member=attach_checks(request), **options)

    def delete_model(self, request: TenantRequest, obj: Token) -> None:
        revoke_token(member=request.member, token=obj)


@admin.register(Token, site=console)
class SiteTokenAdmin(TokenAdmin):
    empty_hint = "A site token lets a script do all that you can, in this console and in every tenant."

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        return super().changelist_view(request, {"title": "Site tokens"})

    def get_queryset(self, request: HttpRequest) -> QuerySet[Token]:
        return list_site_tokens()

    def create(self, request: SignedInRequest, **options: Any) -> tuple[Token, str]:
        maker = SiteAdmin(request.user, checks=list_checks(request))
        return create_site_token(by=maker, user=request.user, **options)

    def delete_model(self, request: SignedInRequest, obj: Token) -> None:
        revoke_site_token(by=request.user, token=obj)


tenant_site.add_page("members/invite/", members.Invite.as_view(), name="invite")
tenant_site.add_page("members/sign-in/", members.Require.as_view(), name="require")
tenant_site.add_page("invitations/<int:pk>/withdraw/", members.withdraw, name="withdraw")

for site, grid in ((tenant_site, AuditTrail), (console, SiteAuditTrail)):
    site.add_page("audit/", Page.as_view(panel_class=grid), name="audit")
    site.add_page("audit/export/", StartExport.as_view(source_class=AuditSource), name="audit_export")
