from contextlib import suppress
from datetime import timedelta
from typing import Any, cast

from django import forms
from django.contrib.auth.models import User
from unfold.widgets import UnfoldAdminSelectWidget

from apps.permissions.actions import Action
from apps.permissions.models import Member, Role, Token, WorkflowType
from apps.permissions.roles import BUILT_IN_ROLES
from apps.tenants.models import Tenant

# Choosing a tenant fetches the form again, for that tenant's roles.
RELOAD_ROLES = {
    "hx-get": "./",
    "hx-swap": "outerHTML",
    **dict.fromkeys(("hx-include", "hx-select", "hx-target"), "#id_role_name"),
}


def describe_user(user: User) -> str:
    """Anyone who is invited may choose a free username, so the name alone does not say who holds it."""
    tenants = ", ".join(member.tenant.slug for member in user.memberships.all())
    return f"{user} ({user.email or 'no email'}; {f'in {tenants}' if tenants else 'in no tenant'})"


class MemberForm(forms.ModelForm[Member]):
    # Each tenant has its own roles, and the tenant is chosen on this same form, so the choice is by name.
    role_name = forms.ChoiceField(
        label="Role",
        widget=UnfoldAdminSelectWidget,
        help_text="A viewer sees runs. An operator also starts and stops them. An editor also changes "
        "workflows and connections. An admin may do everything in the tenant.",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(user := self.fields.get("user"), forms.ModelChoiceField):
            user.queryset = User.objects.prefetch_related("memberships__tenant").order_by("username")
            user.label_from_instance = describe_user  # type: ignore[method-assign, assignment]
        if self.instance.pk:
            self.initial["role_name"] = self.instance.role.name
        if isinstance(field := self.fields.get("tenant"), forms.ModelChoiceField):
            field.queryset = Tenant.objects.filter(deleting_since=None)
            field.widget.attrs |= RELOAD_ROLES
        tenant = self._find_tenant()
        names = tenant.roles.values_list("name", flat=True) if tenant else BUILT_IN_ROLES
        self.fields["role_name"].choices = [(name, name) for name in names]  # type: ignore[attr-defined]

    def _find_tenant(self) -> Tenant | None:
        if "tenant" not in self.fields:
            return self.instance.tenant
        with suppress(forms.ValidationError):
            return cast(Tenant, self.fields["tenant"].clean(self["tenant"].value()))
        return None


class MatrixWidget(forms.CheckboxSelectMultiple):
    """A row of checkboxes for each group of choices."""

    template_name = "permissions/matrix.html"

    class Media:
        css = {"all": ["permissions/matrix.css"]}
        js = ["permissions/matrix.js"]


class RoleForm(forms.ModelForm[Role]):
    permissions = forms.MultipleChoiceField(
        required=False,
        widget=MatrixWidget,
        help_text="Without View, a type's workflows and runs are hidden. View objects adds definitions, SQL "
        "and rejected values. Arrow keys move between boxes; a heading ticks its whole row or column.",
    )

    class Meta:
        labels = {"own_runs_only": "Only runs that the user started"}
        help_texts = {
            "name": "Letters, digits, - and _, such as lake-operator.",
            "own_runs_only": "Other people's runs, and scheduled ones, are hidden.",
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["permissions"].choices = [  # type: ignore[attr-defined]
            (one.name, [(f"{one}:{action}", label) for action, label in Action.choices])
            for one in WorkflowType.objects.all()
        ]
        if self.instance.pk:
            self.initial["permissions"] = [
                f"{one.type_id}:{one.action}" for one in self.instance.grants.all()
            ]

    def clean_permissions(self) -> dict[str, list[str]]:
        grants: dict[str, list[str]] = {}
        for choice in self.cleaned_data["permissions"]:
            name, _, action = choice.partition(":")
            grants.setdefault(name, []).append(action)
        return grants


class TokenForm(forms.ModelForm[Token]):
    lifetime = forms.TypedChoiceField(
        label="Expires",
        choices=[(30, "In 30 days"), (90, "In 90 days"), (365, "In a year"), ("", "Never")],
        initial=90,
        coerce=lambda days: timedelta(days=int(days)),
        empty_value=None,
        required=False,
        widget=UnfoldAdminSelectWidget,
    )

    class Meta:
        help_texts = {
            "name": "What will use it, such as “nightly report”.",
            "read_only": "It can read, but cannot start or change anything.",
        }
