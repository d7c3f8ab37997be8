"""The alerts' pages. Those of channels and rules serve both a tenant's site and the console."""

from collections.abc import Sequence
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.utils.functional import cached_property
from django.views import View

from apps.alerts import services
from apps.alerts.causes import attach_causes
from apps.alerts.models import Channel, Incident, Medium, Rule
from apps.alerts.web.forms import ChannelForm, ChooseMuteForm, MuteForm, RuleForm
from apps.alerts.web.parts import Alerts, Channels, Deliveries, Mutes, Rules, get_actor
from apps.alerts.web.tables import page_url
from apps.core.errors import Refused
from apps.core.mail import NO_MAIL, can_mail
from apps.permissions.actions import Action
from apps.runs.models import Run
from apps.ui.dialogs import Dialog
from apps.ui.panels import Panel
from apps.ui.requests import TenantRequest, is_from_htmx
from apps.ui.views import Page
from apps.workflows.models import Workflow

RUNS_LISTED = 20


def get_admin_actor(request: HttpRequest) -> services.Actor:
    services.require_admin(actor := get_actor(request))
    return actor


class AlertsPage(Page):
    title = Alerts.title

    def get_panels(self) -> Sequence[Panel]:
        alerts, mutes = Alerts(self.request, whole_page=True), Mutes(self.request)
        return [alerts, mutes] if is_from_htmx(self.request) or mutes.get_queryset().exists() else [alerts]


class ChannelsPage(Page):
    title = "Alert channels"

    def get_panels(self) -> Sequence[Panel]:
        get_admin_actor(self.request)
        return [panel(self.request) for panel in (Channels, Rules, Deliveries)]


class SetupDialog(Dialog):
    verb = "Save"

    @cached_property
    def actor(self) -> services.Actor:
        return get_admin_actor(self.request)

    def find_channel(self) -> Channel:
        return get_object_or_404(services.list_channels(self.actor), pk=self.kwargs["pk"])

    def find_rule(self) -> Rule:
        return get_object_or_404(services.list_rules(self.actor), pk=self.kwargs["pk"])

    def get_context(self) -> dict[str, Any]:
        get_admin_actor(self.request)
        return {"trail": [(ChannelsPage.title, page_url(self.request, "channels"))]}

    def finish(self, notice: str) -> HttpResponse:
        messages.success(self.request, notice)
        return redirect(page_url(self.request, "channels"))


class SaveChannel(SetupDialog):
    title = "Channel"

    def make_form(self, data: Any) -> ChannelForm:
        self.channel = one = self.find_channel() if self.kwargs else None
        kept = (
            {"name": one.name, "medium": one.medium, "recipients": ", ".join(one.recipients)} if one else {}
        )
        return ChannelForm(data, initial=kept)

    def act(self, form: Any) -> HttpResponse:
        values = {**form.cleaned_data, "recipients": [form.cleaned_data["recipients"]]}
        channel = services.save_channel(actor=self.actor, channel=self.channel, **values)
        hint = "" if channel.rules.exists() else " Add a rule to send alerts to it."
        if channel.medium == Medium.EMAIL and not can_mail():
            messages.warning(self.request, NO_MAIL)
        return self.finish(f"The channel {channel} was saved.{hint}")


class DeleteChannel(SetupDialog):
    title = "Delete a channel"
    verb = "Delete"
    is_destructive = True

    def get_context(self) -> dict[str, Any]:
        return {**super().get_context(), "title": f"Delete {self.find_channel()} and its rules?"}

    def act(self, form: Any) -> HttpResponse:
        services.delete_channel(actor=self.actor, channel=self.find_channel())
        return self.finish("The channel was deleted.")


class SendTest(View):
    def post(self, request: HttpRequest, pk: int) -> HttpResponse:
        channel = get_object_or_404(services.list_channels(actor := get_admin_actor(request)), pk=pk)
        try:
            services.send_test(actor=actor, channel=channel)
            messages.info(request, f"A test is on its way to {channel}. Deliveries shows how it went.")
        except Refused as refusal:
            messages.error(request, str(refusal))
        return redirect(page_url(request, "channels"))


class SaveRule(SetupDialog):
    title = "Rule"

    def make_form(self, data: Any) -> RuleForm:
        self.rule = one = self.find_rule() if self.kwargs else None
        kept = {"channel": one.channel_id, "kinds": one.kinds, "types": one.types} if one else {}
        form = RuleForm(data, initial=kept)
        form.fields["channel"].queryset = services.list_channels(self.actor)  # type: ignore[attr-defined]
        return form

    def get_context(self) -> dict[str, Any]:
        refusal = "" if services.list_channels(self.actor).exists() else "Add a channel first."
        return {**super().get_context(), "refusal": refusal}

    def act(self, form: Any) -> HttpResponse:
        services.save_rule(actor=self.actor, rule=self.rule, **form.cleaned_data)
        return self.finish("The rule was saved.")


class DeleteRule(SetupDialog):
    title = "Delete a rule"
    verb = "Delete"
    is_destructive = True

    def get_context(self) -> dict[str, Any]:
        return {**super().get_context(), "title": f"Delete this rule for {self.find_rule().channel}?"}

    def act(self, form: Any) -> HttpResponse:
        services.delete_rule(actor=self.actor, rule=self.find_rule())
        return self.finish("The rule was deleted.")


class MuteDialog(Dialog):
    request: TenantRequest
    title = "Mute alerts"
    verb = "Save"

    def get_context(self) -> dict[str, Any]:
        return {"trail": [(Alerts.title, page_url(self.request, "alerts"))]}

    def mute(self, *, workflow: Workflow, kind: str, hours: int) -> HttpResponse:
        services.mute(member=self.request.member, workflow=workflow, kind=kind, hours=hours)
        messages.success(self.request, f"The alerts of {workflow} were {'muted' if hours else 'unmuted'}.")
        return redirect("tenant:alerts")


class ChooseMute(MuteDialog):
    """Mutes a chosen workflow ahead of planned work, before it has an incident."""

    def make_form(self, data: Any) -> ChooseMuteForm:
        if not (member := self.request.member).may(Action.RUN):
            member.deny("run")
        form = ChooseMuteForm(data, initial={"hours": 24})
        workflows = Workflow.objects.restrict(member, Action.RUN).filter(archived_at=None).order_by("name")
        form.fields["workflow"].queryset = workflows  # type: ignore[attr-defined]
        return form

    def act(self, form: Any) -> HttpResponse:
        return self.mute(**form.cleaned_data)


class MuteWorkflow(MuteDialog):
    @cached_property
    def workflow(self) -> Workflow:
        member = self.request.member
        workflow = get_object_or_404(Workflow.objects.restrict(member, "view"), name=self.kwargs["name"])
        member.require("run", workflow)
        return workflow

    def make_form(self, data: Any) -> MuteForm:
        return MuteForm(data, initial={"hours": 24, **self.request.GET.dict()})

    def get_context(self) -> dict[str, Any]:
        return {**super().get_context(), "title": f"Mute the alerts of {self.workflow}"}

    def act(self, form: Any) -> HttpResponse:
        return self.mute(workflow=self.workflow, **form.cleaned_data)


class Dismiss(Dialog):
    request: TenantRequest
    template_name = "alerts/dismiss.html"
    title = "Dismiss an alert"
    verb = "Dismiss"

    @cached_property
    def incident(self) -> Incident:
        incident = get_object_or_404(Incident.objects.restrict(self.request.member), pk=self.kwargs["pk"])
        self.request.member.require(Action.RUN, incident)
        return incident

    def fingerprint(self) -> str:
        return str(self.incident.run_id)

    def get_context(self) -> dict[str, Any]:
        attach_causes(self.request.member, [self.incident])
        failures = services.find_failures(self.incident) & Run.objects.restrict(self.request.member)
        return {
            "trail": [(Alerts.title, page_url(self.request, "alerts"))],
            "title": f"Dismiss this alert of {self.incident.workflow}?",
            "incident": self.incident,
            "failures": failures[:RUNS_LISTED],
            "more": max(failures.count() - RUNS_LISTED, 0),
        }

    def check_applies(self) -> None:
        services.check_dismissable(self.incident)

    def act(self, form: Any) -> HttpResponse:
        services.dismiss(member=self.request.member, incident=self.incident, shown_run=self.confirmation)
        messages.success(self.request, "The alert was dismissed.")
        return redirect("tenant:alerts")
