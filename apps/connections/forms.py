from typing import Any

from django import forms
from unfold.widgets import (
    UnfoldAdminCheckboxSelectMultipleWidget,
    UnfoldAdminPasswordWidget,
    UnfoldAdminTextInputWidget,
)

from apps.connections.models import Connection
from apps.engine.endpoints import EXAMPLES


class ConnectionForm(forms.ModelForm[Connection]):
    url = forms.CharField(
        label="URL",
        max_length=2000,
        widget=UnfoldAdminTextInputWidget({"autocomplete": "off", "spellcheck": "false"}),
        help_text=f"Such as {', '.join(EXAMPLES.values()).replace(':password', '')}",
    )
    password = forms.CharField(
        required=False,
        strip=False,
        max_length=2000,
        widget=UnfoldAdminPasswordWidget({"autocomplete": "new-password"}),
        help_text="It is stored encrypted, and never shown again.",
    )

    # The admin gives it the choices, where the user may set it.
    role_names = forms.MultipleChoiceField(
        label="Roles",
        required=False,
        widget=UnfoldAdminCheckboxSelectMultipleWidget,
        help_text="Other roles cannot see a limited connection, or save a workflow that uses it.",
    )

    class Meta:
        labels = {"is_limited": "Limit it to some roles"}
        help_texts = {"name": "What workflows call it."}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.instance.pk:
            self.initial["url"] = self.instance.display_url
            self.initial["role_names"] = [role.name for role in self.instance.roles.all()]
        if self.instance.sealed_secrets:
            self.fields[
                "password"
            ].help_text = (
                "A password is stored. Leave this empty to keep it. If you change the URL, enter it again."
            )

    def clean_role_names(self) -> list[str]:
        names: list[str] = self.cleaned_data["role_names"]
        if names and not self.cleaned_data.get("is_limited"):
            raise forms.ValidationError("Switch on “Limit it to some roles”, or tick no role.")
        return names
