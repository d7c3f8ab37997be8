from typing import Any

from django import forms

from apps.permissions.models import Member
from apps.runs.models import Run


class RestartForm(forms.Form):
    """Asks which version to use, but only if the workflow has changed since the run started."""

    def __init__(self, data: Any, run: Run, member: Member) -> None:
        super().__init__(data)
        has_changed = run.version_id != run.workflow.version_id and not run.system_steps
        if has_changed and member.may("run", run.workflow.type_id):
            choices = [("", f"Its own, {run.version}"), ("newest", f"The newest, {run.workflow.version}")]
            self.fields["definition"] = forms.ChoiceField(choices=choices, required=False)


class RestartSeveralForm(forms.Form):
    definition = forms.ChoiceField(
        choices=[("", "Each run's own"), ("newest", "Each workflow's newest")], required=False
    )
