"""The dialogs in which a tenant's admins invite members and set the sign-in rule."""

from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.views.decorators.http import require_POST

from apps.core.mail import can_mail
from apps.permissions.invitations import invite, withdraw_invitation
from apps.permissions.models import Invitation
from apps.signin.requirements import set_requirement
from apps.signin.web.forms import InviteForm, RequirementForm
from apps.signin.web.requirements import attach_checks
from apps.tenants.admin import warn_of_lost_admins
from apps.ui.dialogs import Dialog
from apps.ui.requests import TenantRequest
from apps.ui.resends import only_once
from apps.ui.views import render_page

MEMBERS = "tenant:permissions_member_changelist"
RESENT = (
    "This invitation has been made already, and its link cannot be shown again. "
    "Inviting again makes a new link, and ends the first."
)


class MembersDialog(Dialog):
    request: TenantRequest

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        self.request.member.require_admin()
        return super().dispatch(request, *args, **kwargs)

    def get_context(self) -> dict[str, Any]:
        return {"trail": [("Members", reverse(MEMBERS))]}


class Invite(MembersDialog):
    title = "Invite someone"
    verb = "Invite"

    def make_form(self, data: Any) -> InviteForm:
        return InviteForm(data, self.request.tenant)

    def act(self, form: Any) -> HttpResponse:
        with only_once(self.request, RESENT):
            sent = invite(member=self.request.member, **form.cleaned_data)
        link = self.request.build_absolute_uri(sent.link)
        context = {"title": self.title, "sent": sent, "link": link, "can_mail": can_mail()}
        return render_page(self.request, "signin/invited.html", context | self.get_context())


class Require(MembersDialog):
    title = "Sign-in rule"
    verb = "Save"

    def make_form(self, data: Any) -> RequirementForm:
        return RequirementForm(data, self.request.tenant)

    def act(self, form: Any) -> HttpResponse:
        with warn_of_lost_admins(self.request, [self.request.tenant]):
            set_requirement(member=attach_checks(self.request), requirement=form.cleaned_data["requirement"])
        messages.success(self.request, "The sign-in rule was saved.")
        return redirect(MEMBERS)


@require_POST
def withdraw(request: Any, pk: int) -> HttpResponse:
    request.member.require_admin()
    invitation = get_object_or_404(Invitation.objects.restrict(request.member), pk=pk)
    withdraw_invitation(member=request.member, invitation=invitation)
    messages.success(request, f"The invitation to {invitation} was withdrawn.")
    return redirect(MEMBERS)
