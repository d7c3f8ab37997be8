from typing import Any

from django import forms
from unfold.widgets import UnfoldAdminPasswordWidget, UnfoldAdminTextInputWidget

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

    class Meta:
        help_texts = {"name": "What workflows call it."}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.instance.pk:
            self.initial["url"] = self.instance.display_url
        if self.instance.sealed_secrets:
            self.fields[
                "password"
            ].help_text = (
                "A password is stored. Leave this empty to keep it. If you change the URL, enter it again."
            )
