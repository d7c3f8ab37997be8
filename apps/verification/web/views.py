"""The dialog that starts a verify run of a workflow."""

from typing import Any

from django import forms
from django.http import HttpResponse

from apps.execution.actions.verify import explain_nothing_to_verify, start_verify
from apps.execution.orchestration.same_work import uses_date
from apps.permissions.actions import Action
from apps.workflows.confirmations import check_confirmation
from apps.workflows.models import Workflow
from apps.workflows.web.forms import ParametersForm
from apps.workflows.web.views import WorkflowDialog


class VerifyForm(ParametersForm):
    def __init__(self, data: Any, workflow: Workflow) -> None:
        definition = workflow.definition
        super().__init__(data, definition.parameters)
        plan = definition.verify_plan
        if len(steps := [*plan.copies, *plan.calls]) > 1:
            choices = [("", "Every step"), *((step, step) for step in steps)]
            self.fields["first_step"] = forms.ChoiceField(label="Step", choices=choices, required=False)
        self.fields["table"] = forms.CharField(
            required=False, max_length=500, help_text="The name of one target table. Leave it empty for all."
        )
        if uses_date(workflow.version):
            self.fields["for_date"] = forms.DateField(
                label="For the date",
                required=False,
                widget=forms.DateInput({"type": "date"}),
                help_text="Leave it empty for the day that was loaded last.",
            )


class VerifyWorkflow(WorkflowDialog):
    template_name = "verification/verify.html"
    title = verb = "Verify"
    action = Action.RUN

    def make_form(self, data: Any) -> VerifyForm:
        return VerifyForm(data, self.workflow)

    def get_context(self) -> dict[str, Any]:
        refusal = explain_nothing_to_verify(self.workflow)
        return {**super().get_context(), "subject": self.workflow.name, "refusal": refusal}

    def act(self, form: Any) -> HttpResponse:
        check_confirmation(self.confirmation, self.fingerprint())
        chosen = form.cleaned_data
        return self.queue_run(
            start_verify,
            parameters=form.parameters,
            first_step=chosen.get("first_step"),
            tables=[chosen["table"]] if chosen["table"] else [],
            for_date=chosen.get("for_date"),
        )
