from typing import Any

from django import forms
from unfold.widgets import (
    UnfoldAdminCheckboxSelectMultipleWidget,
    UnfoldAdminPasswordWidget,
    UnfoldAdminSelectWidget,
    UnfoldAdminTextareaWidget,
    UnfoldAdminTextInputWidget,
)

from apps.connections.credentials import MAX_CHARACTERS, list_parts
from apps.connections.models import Connection
from apps.connections.services import read_endpoint
from apps.engine.catalogue import Part, get_kind, list_kinds
from apps.workflows.models import DEFAULT_AGENT, Agent

SECRET_HELP = "It is stored encrypted, and never shown again."
AGENT_HELP = (
    "For a system that only one agent can reach. Give its host or folder as that agent knows it. "
    "A remote agent may keep the password on its own machine."
)


def list_agent_choices(tenant_id: int | None, current: str = "") -> list[tuple[str, str]]:
    """Return the choices for a connection's agent, or none if there is only the default one."""
    agents = Agent.objects.open_to(tenant_id) if tenant_id else Agent.objects.all()
    names = sorted({*agents.values_list("name", flat=True), current} - {DEFAULT_AGENT, ""})
    return [("", "None"), *((name, name) for name in names)] if names else []


def list_sharing_choices(connection: Connection) -> list[tuple[str, str]]:
    """Return the agents that have a connection's secrets, and the remote ones that could."""
    remote = Agent.objects.open_to(connection.tenant_id).filter(is_remote=True).values_list("name", flat=True)
    return [(name, name) for name in sorted({*connection.shared_with, *(() if connection.agent else remote)})]


def make_part_fields(
    area: forms.Widget, password: forms.Widget, line: forms.Widget
) -> dict[str, forms.Field]:
    fields: dict[str, forms.Field] = {}
    for part in list_parts():
        kinds = [kind for kind in list_kinds() if part.name in {own.name for own in kind.parts}]
        notes = (f"For {kinds[0].title}." * (len(kinds) == 1), part.help, SECRET_HELP * part.secret)
        is_hidden = part.is_password or (part.is_line and part.secret)
        field = fields[part.name] = forms.CharField(
            label=part.title,
            required=False,
            strip=not part.is_password,
            max_length=MAX_CHARACTERS,
            widget=password if is_hidden else line if part.is_line else area,
            help_text=" ".join(filter(None, notes)),
        )
        field.widget.attrs |= {"spellcheck": "false", "autocomplete": "new-password" if is_hidden else "off"}
        schemes = " ".join(scheme for kind in kinds for scheme in kind.schemes)
        field.widget.attrs |= {"data-schemes": schemes, "data-needs": part.needs}
        if isinstance(field.widget, forms.Textarea):
            field.widget.attrs["rows"] = 3
    return fields


def read_parts(values: dict[str, Any]) -> dict[str, str]:
    """Return the parts that a form submitted. A secret is never shown, so an empty one is left as stored."""
    shown = (part for part in list_parts() if part.name in values)
    typed = {part.name: values[part.name] for part in shown if values[part.name] or not part.secret}
    return dict.fromkeys(values.get("removed_parts", ()), "") | typed


def read_address(values: dict[str, Any]) -> dict[str, Any]:
    """Return where a form's connection leads, and its secrets, as the services take them."""
    return {**{name: values[name] for name in ("url", "password", "agent")}, "parts": read_parts(values)}


def list_part_names(connection: Connection | None) -> tuple[str, ...]:
    kind = get_kind(connection.scheme) if connection else None
    names = tuple(part.name for part in (kind.parts if kind else list_parts()))
    return (*names, "removed_parts") if connection and list_stored_parts(connection) else names


def list_stored_parts(connection: Connection) -> list[Part]:
    stored = read_endpoint(connection).secrets
    return [part for part in list_parts() if part.name in stored]


class ConnectionForm(forms.ModelForm[Connection]):
    url = forms.CharField(
        label="URL",
        max_length=2000,
        widget=UnfoldAdminTextInputWidget({"autocomplete": "off", "spellcheck": "false"}),
        help_text=f"Such as {list_kinds()[0].example.replace(':password', '')}. It can start with "
        f"{', '.join(f'{kind.scheme}://' for kind in list_kinds())}",
    )
    password = forms.CharField(
        required=False,
        strip=False,
        max_length=2000,
        widget=UnfoldAdminPasswordWidget({"autocomplete": "new-password"}, render_value=True),
        help_text=SECRET_HELP,
    )

    removed_parts = forms.MultipleChoiceField(
        label="Remove stored secrets", required=False, widget=UnfoldAdminCheckboxSelectMultipleWidget
    )
    # The admin sets the choices.
    agent = forms.ChoiceField(required=False, widget=UnfoldAdminSelectWidget, help_text=AGENT_HELP)
    shared_agents = forms.MultipleChoiceField(
        label="Share its secrets with",
        required=False,
        widget=UnfoldAdminCheckboxSelectMultipleWidget,
        help_text="Whoever runs one of these agents can read its password or key. A site admin chooses them.",
    )

    # TenantConnectionAdmin sets the choices.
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
        # The declared fields serve every kind, and the admin shows only some of them.
        shown = list_part_names(self.instance if self.instance.pk else None)
        for part in list_parts():
            if part.name not in shown:
                self.fields.pop(part.name, None)
            elif not part.secret:
                self.initial[part.name] = self.instance.options.get(part.name, "")
        if self.instance.pk:
            self.initial["url"] = self.instance.display_url
            self.initial["shared_agents"] = self.instance.shared_with
            self.initial["role_names"] = [role.name for role in self.instance.roles.all()]
        if self.instance.sealed_secrets:
            stored = "Leave this empty to keep what is stored. If you change the address, enter it again."
            if "token_url" not in self.instance.options:
                self.fields["password"].help_text = stored
            parts = list_stored_parts(self.instance)
            self.fields["removed_parts"].choices = [(part.name, part.title) for part in parts]  # type: ignore[attr-defined]
            for name in {part.name for part in parts} & self.fields.keys():
                self.fields[name].help_text = stored

    def clean_role_names(self) -> list[str]:
        names: list[str] = self.cleaned_data["role_names"]
        if names and not self.cleaned_data.get("is_limited"):
            raise forms.ValidationError("Switch on “Limit it to some roles”, or tick no role.")
        return names


ConnectionForm.declared_fields.update(
    make_part_fields(
        UnfoldAdminTextareaWidget(),
        UnfoldAdminPasswordWidget(render_value=True),
        UnfoldAdminTextInputWidget(),
    )
)
