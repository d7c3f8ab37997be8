from typing import Any

from django.contrib import admin, messages
from django.contrib.auth.admin import UserAdmin as BaseUserAdmin
from django.contrib.auth.models import User
from django.db.models import Q
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import reverse
from unfold.forms import AdminPasswordChangeForm, UserChangeForm, UserCreationForm

from apps.core.formats import format_ago
from apps.permissions.unique_accounts import list_duplicates
from apps.permissions.users import add_user, change_user, finish_password_change
from apps.tenants.admin import ServiceAdmin, warn_of_lost_admins
from apps.tenants.models import Tenant
from apps.ui.requests import SignedInRequest
from apps.ui.sites import console

ACCOUNT_FIELDS = ("username", "email", "is_active", "is_superuser")
DUPLICATES = {
    "username": "have one name but for its capitals, and are easily mistaken for each other.",
    "email": "have one email address, so single sign-on cannot tell which is meant.",
}
MAX_DUPLICATES = 5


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
    search_labels = (
        (Q(is_active=False), "Switched off"),
        (Q(is_active=True, is_superuser=True), "Site admin"),
        (Q(is_active=True, is_superuser=False), "Own tenants"),
    )

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        for field, problem in DUPLICATES.items():
            for names in list_duplicates(field, MAX_DUPLICATES):
                messages.warning(request, f"The users {' and '.join(names)} {problem} Change one of them.")
        return super().changelist_view(request, extra_context)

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

    def save_model(self, request: Any, obj: User, form: Any, change: bool) -> None:
        fields = {name: form.cleaned_data[name] for name in ACCOUNT_FIELDS if name in form.changed_data}
        if change:
            with warn_of_lost_admins(request, Tenant.objects.filter(members__user=obj)):
                change_user(by=request.user, user=obj, **fields)
        else:
            obj.pk = add_user(by=request.user, password=form.cleaned_data["password1"], **fields).pk

    def user_change_password(self, request: HttpRequest, id: str, form_url: str = "") -> HttpResponse:
        # The form can also take a password away.
        tenants = Tenant.objects.filter(members__user=self.get_object(request, id))
        with warn_of_lost_admins(request, tenants):
            return super().user_change_password(request, id, form_url)

    def log_change(self, request: SignedInRequest, obj: User, message: Any) -> None:  # type: ignore[override]
        """Django's password form saves by itself, so its change is recorded here."""
        if message == [{"changed": {"fields": ["password"]}}]:
            finish_password_change(by=request.user, user=obj)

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
        return format_ago(user.last_login) if user.last_login else "Never"
