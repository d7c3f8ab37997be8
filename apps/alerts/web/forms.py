from django import forms

from apps.alerts.models import Channel, Kind, Medium
from apps.permissions.models import WorkflowType
from apps.workflows.models import Workflow

HOURS = [(1, "1 hour"), (8, "8 hours"), (24, "1 day"), (168, "1 week"), (720, "30 days"), (0, "Not muted")]


class ChannelForm(forms.Form):
    name = forms.CharField(max_length=100)
    medium = forms.ChoiceField(label="Sends by", choices=Medium.choices)
    recipients = forms.CharField(required=False, help_text="For email: addresses, with commas between them.")
    url = forms.CharField(
        label="URL",
        required=False,
        # A form with errors shows the URL just typed, never the saved one. Empty would keep the saved one.
        widget=forms.PasswordInput({"autocomplete": "new-password"}, render_value=True),
        help_text="For Slack, Teams or a webhook. Once saved, it is never shown. Leave it empty to keep it.",
    )


class RuleForm(forms.Form):
    channel = forms.ModelChoiceField(Channel.objects.none(), empty_label=None)
    kinds = forms.MultipleChoiceField(
        label="Alerts",
        choices=Kind.choices,
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text="With none ticked, every kind but Schema change is sent.",
    )
    types = forms.MultipleChoiceField(
        label="Workflow types",
        choices=lambda: WorkflowType.objects.values_list("name", "name"),
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text="With none ticked, every type is sent.",
    )


class MuteForm(forms.Form):
    kind = forms.ChoiceField(label="Alert", choices=[("", "Every kind"), *Kind.choices], required=False)
    hours = forms.TypedChoiceField(
        label="For", choices=HOURS, coerce=int, help_text="Muted alerts still show here, but are not sent."
    )


class ChooseMuteForm(MuteForm):
    field_order = ["workflow"]
    workflow = forms.ModelChoiceField(Workflow.objects.none(), to_field_name="name")
