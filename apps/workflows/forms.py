from collections.abc import Mapping
from typing import Any

from django import forms

from apps.engine.definition.parameters import TYPES, Parameter

PREFIX = "parameter_"


class ParametersForm(forms.Form):
    """One field for each of a workflow's parameters. The service checks their types."""

    def __init__(self, data: Any, declared: Mapping[str, Parameter]) -> None:
        super().__init__(data)
        self.declared = declared
        for name, parameter in declared.items():
            self.fields[PREFIX + name] = _make_field(name, parameter)

    @property
    def parameters(self) -> dict[str, str | None]:
        """An empty field means no value, except where text is wanted."""
        typed = {name: self.cleaned_data[PREFIX + name] for name in self.declared}
        keeps_empty = {
            name for name, one in self.declared.items() if one.type == "text" and one.default is not None
        }
        return {name: text if text or name in keeps_empty else None for name, text in typed.items()}


def _make_field(name: str, parameter: Parameter) -> forms.Field:
    options: dict[str, Any] = {
        "label": name,
        "initial": parameter.read(name, parameter.default),
        "required": parameter.is_required,
        "help_text": parameter.description,
    }
    if parameter.type == "boolean":
        unset = [("", "")] if parameter.default is None else []
        return forms.ChoiceField(choices=[*unset, ("True", "true"), ("False", "false")], **options)
    if parameter.type != "text":
        options["help_text"] = f"{parameter.description} Give {TYPES[parameter.type][1]}.".strip()
    return forms.CharField(strip=False, **options)


class RangeForm(ParametersForm):
    start = forms.CharField(label="From", required=False, help_text="Rows with this value are loaded.")
    end = forms.CharField(label="Before", required=False, help_text="Rows with this value are not.")


class WatermarkForm(forms.Form):
    value = forms.CharField(label="Watermark")
