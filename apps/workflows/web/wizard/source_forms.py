"""The forms that add a source: an upload, or a connection."""

from typing import Any

from django import forms

from apps.connections import uploads
from apps.connections.credentials import list_parts
from apps.connections.web.forms import AGENT_HELP, SECRET_HELP, list_agent_choices, make_part_fields
from apps.engine.catalogue import Kind, find_kind, list_kinds
from apps.engine.endpoints import Endpoint
from apps.permissions.models import Member
from apps.workflows.web.wizard.forms import make_name_field


class UploadForm(forms.Form):
    file = forms.FileField(help_text=f"CSV, Excel, JSON or Parquet, up to {uploads.MAX_MEGABYTES} MB.")
    replace = forms.BooleanField(required=False, label="Replace an upload of the same name")


def list_address_labels(kind: Kind) -> dict[str, str]:
    """Return the fields of AddressForm that a kind of connection uses, with their labels."""
    parts = {part.name: part.title for part in kind.parts}
    if kind.is_on_disk:
        return {"path": "Path", **parts}
    if kind.address == "tap":
        return {"database": "Tap", **parts}
    place = {"web": "Base path", "remote_folder": "Folder"}.get(kind.address, "Database")
    usual = {"host": "Host", "port": "Port", "database": place, "username": "User", "password": "Password"}
    return {**usual, **kind.labels, **parts}


class AddressForm(forms.Form):
    name = make_name_field("What workflows call it, such as shop.")
    scheme = forms.ChoiceField(label="Kind")
    agent = forms.ChoiceField(required=False, help_text=AGENT_HELP)
    host = forms.CharField(required=False, max_length=255)
    port = forms.IntegerField(
        required=False, min_value=1, max_value=65535, help_text="Empty for the usual one."
    )
    database = forms.CharField(required=False, max_length=255)
    username = forms.CharField(required=False, max_length=255, label="User")
    password = forms.CharField(
        required=False,
        strip=False,
        max_length=2000,
        # A test must not empty the field. This is what was just typed, never what is stored.
        widget=forms.PasswordInput({"autocomplete": "new-password"}, render_value=True),
        help_text=SECRET_HELP,
    )
    path = forms.CharField(
        required=False, max_length=1024, help_text="In a folder that a site admin has allowed."
    )
    url = forms.CharField(
        label="Or paste a URL",
        required=False,
        max_length=2000,
        widget=forms.TextInput({"autocomplete": "off"}),
        help_text="It takes the place of the address above, and can carry options.",
    )

    def __init__(self, member: Member, data: Any = None) -> None:
        super().__init__(data)
        kinds = (kind for kind in list_kinds() if member.is_trusted or not kind.site_admins_only)
        self.fields["scheme"].choices = [(kind.scheme, kind.title) for kind in kinds]  # type: ignore[attr-defined]
        if agents := list_agent_choices(member.tenant_id):
            self.fields["agent"].choices = agents  # type: ignore[attr-defined]
        else:
            del self.fields["agent"]
        self.fields.update(
            make_part_fields(forms.Textarea(), forms.PasswordInput(render_value=True), forms.TextInput())
        )

    def clean(self) -> None:
        values = self.cleaned_data
        if self.errors or values["url"]:
            return
        kind = find_kind(values["scheme"])
        if kind.address == "web":
            values["database"] = values["database"].lstrip("/")
        # The field of another kind may still hold what was typed before it was hidden.
        for part in list_parts():
            if part.name not in {own.name for own in kind.parts}:
                values[part.name] = ""
        parts: tuple[str, ...] = ("path",) if kind.is_on_disk else ("host", "port", "database", "username")
        if kind.address == "tap":
            parts, values["password"] = ("database",), ""
        if not values[parts[0]]:
            self.add_error(parts[0], "Fill this in, or paste a URL.")
        else:
            values["url"] = Endpoint(
                "", values["scheme"], **{part: values[part] for part in parts}
            ).display_url
