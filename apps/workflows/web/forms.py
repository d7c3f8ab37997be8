from collections.abc import Mapping
from typing import Any

from django import forms

from apps.engine.definition.parameters import TYPES, Parameter
from apps.engine.definition.workflow import Definition
from apps.runs.models import Scope
from apps.workflows.keep_or_reset import ANSWERS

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
        """The entered values. An empty field means None, except for a text parameter with a default."""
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


class OptionsForm(ParametersForm):
    first_step = forms.ChoiceField(label="Step", required=False)
    last_step = forms.ChoiceField(
        label="Up to and including", required=False, help_text="From the step above, or else from the first."
    )
    for_date = forms.DateField(
        label="For the date",
        required=False,
        widget=forms.DateInput({"type": "date"}),
        help_text="Leave it empty for today.",
    )
    test = forms.BooleanField(
        label="Test",
        required=False,
        help_text="Each step runs, reports and rolls back. A step that cannot be rolled back is skipped.",
    )

    def __init__(self, data: Any, definition: Definition) -> None:
        super().__init__(data, definition.parameters)
        steps = [(step.id, step.id) for step in definition.steps]
        for name, unset in ("first_step", "The whole workflow"), ("last_step", "No further step"):
            field: Any = self.fields[name]
            field.choices = [("", unset), *steps]

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments for `start_run`."""
        options = {name: self.cleaned_data[name] for name in ("first_step", "last_step", "for_date")}
        return {**options, "scope": Scope.TEST if self.cleaned_data["test"] else Scope.WORKFLOW}


class RangeForm(ParametersForm):
    start = forms.CharField(label="From", required=False, help_text="Rows with this value are loaded.")
    end = forms.CharField(label="Before", required=False, help_text="Rows with this value are not.")


class WatermarkForm(forms.Form):
    value = forms.CharField(label="Watermark")


class EditorForm(forms.Form):
    source = forms.CharField(strip=False, error_messages={"required": "The definition is empty."})
    base_version = forms.IntegerField(min_value=0)
    watermarks = forms.ChoiceField(choices=[(answer, answer) for answer in ANSWERS], required=False)

    def clean_source(self) -> str:
        source: str = self.cleaned_data["source"]
        return source.replace("\r\n", "\n")  # as browsers send every line break
