"""The dialog Change a table."""

from collections.abc import Sequence
from typing import Any

from django import forms
from django.http import HttpResponse

from apps.engine.definition.alter import AlterSpec
from apps.engine.definition.placeholders import dump
from apps.execution.actions import alter_table
from apps.permissions.actions import Action
from apps.workflows.confirmations import fingerprint
from apps.workflows.web.views import WorkflowDialog


class AlterForm(forms.Form):
    table = forms.ChoiceField()
    operation = forms.ChoiceField(
        label="Change",
        choices=[
            ("add", "Add a column"),
            ("rename", "Rename a column"),
            ("retype", "Change a column’s type"),
            ("drop_not_null", "Let a column take NULL"),
            ("drop", "Drop a column"),
        ],
    )
    column = forms.CharField()
    new_name = forms.CharField(required=False, help_text="For a rename.")
    type = forms.CharField(
        required=False, help_text="For a new column or a new type, such as text, integer or decimal(12,2)."
    )

    def __init__(self, data: Any, tables: Sequence[tuple[str, str]]) -> None:
        super().__init__(data)
        self.tables = {f"{connection}: {table}": (connection, table) for connection, table in tables}
        field: Any = self.fields["table"]
        field.choices = [(name, name) for name in self.tables]

    def make_change(self) -> AlterSpec:
        values = {name: value for name, value in self.cleaned_data.items() if value}
        values["connection"], values["table"] = self.tables[values["table"]]
        return alter_table.read_change(values)


class AlterTable(WorkflowDialog):
    template_name = "workflows/alter.html"
    title = "Change a table"
    verb = "Change the table"
    action = Action.EDIT
    is_busy = False
    warnings: Sequence[str] = ()
    agreement = ""  # binds the user's answer to one change and its warnings

    def make_form(self, data: Any) -> AlterForm:
        self.tables = alter_table.list_tables(self.workflow)
        return AlterForm(data, self.tables)

    def get_context(self) -> dict[str, Any]:
        missing = alter_table.explain_missing_tables(self.workflow)
        refusal = "" if self.tables else missing or "This workflow names no table that it writes."
        return {**super().get_context(), "refusal": refusal, "missing": missing}

    @property
    def has_agreed(self) -> bool:
        return self.request.POST.get("agreed") == self.agreement

    def act(self, form: Any) -> HttpResponse:
        change = form.make_change()

        def agree(warnings: list[str]) -> bool:
            self.warnings, self.agreement = warnings, fingerprint(dump(change), warnings)
            return self.has_agreed

        try:
            return self.queue_run(
                alter_table.alter_table,
                change=change,
                agree=agree,
                when_free="when_free" in self.request.POST,
                confirmation=self.confirmation,
            )
        except alter_table.TableBusy:
            self.is_busy = True
            raise
