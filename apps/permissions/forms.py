from datetime import timedelta
from typing import Any

from django import forms
from unfold.widgets import UnfoldAdminSelectWidget

from apps.permissions.models import Member, Role, Token
from apps.permissions.roles import BUILT_IN_ROLES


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
        roles = Role.objects.all()
        if self.instance.pk:
            roles = roles.filter(tenant=self.instance.tenant_id)
            self.initial["role_name"] = self.instance.role.name
        names = dict.fromkeys([*BUILT_IN_ROLES, *roles.values_list("name", flat=True)])
        self.fields["role_name"].choices = [(name, name) for name in names]  # type: ignore[attr-defined]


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
            "read_only": "It can look, but cannot start or change anything.",
        }
