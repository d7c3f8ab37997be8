"""The pages outside both admin sites: sign-in, invitations and account settings."""

from typing import Any

from allauth.account import views as account_views
from allauth.account.internal.flows.login import perform_login, record_authentication
from allauth.account.models import Login
from allauth.core import ratelimit
from allauth.mfa.totp.views import ActivateTOTPView
from allauth.socialaccount.providers.openid_connect import views as provider_views
from django.conf import settings
from django.contrib import messages
from django.contrib.auth import views as auth_views
from django.db import transaction
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import redirect, render
from django.urls import reverse_lazy
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.cache import never_cache
from django.views.decorators.debug import sensitive_post_parameters
from requests import RequestException

from apps.core.errors import Invalid, Refused
from apps.core.mail import can_mail
from apps.permissions import audit
from apps.permissions.invitations import GONE, AlreadyMember, accept_invitation, came_by_mail, find_invitation
from apps.permissions.lockouts import lift_lockout
from apps.permissions.unique_accounts import save_account
from apps.signin.requirements import get_provider_name
from apps.signin.web.adapters import INVITATION, render_notice
from apps.signin.web.forms import AskForResetForm, ChangePasswordForm, NewAccountForm
from apps.tenants.models import Requirement
from apps.ui.sites import tenant_url

NO_ADDRESS = "To be able to reset your password, add an address: choose Email address, under your name."


class SignIn(account_views.LoginView):  # type: ignore[misc]
    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        return {**super().get_context_data(**kwargs), "provider": get_provider_name()}


def visit_provider(request: HttpRequest, provider_id: str, view: Any = provider_views.login) -> Any:
    if not get_provider_name():
        raise Http404
    try:
        return view(request, provider_id)
    except RequestException:
        text = "The sign-in provider does not answer. Try again later, or tell a site admin."
        return render_notice(request, "You cannot sign in", text, 502)


def return_from_provider(request: HttpRequest, provider_id: str) -> Any:
    return visit_provider(request, provider_id, provider_views.callback)


class ChangePassword(auth_views.PasswordChangeView):
    template_name = "ui/change_password.html"
    form_class = ChangePasswordForm
    success_url = reverse_lazy("home")

    def form_valid(self, form: Any) -> HttpResponse:
        messages.success(self.request, "Your password was changed.")
        audit.record_on_account(form.user, "password.change", form.user)
        return super().form_valid(form)


class AskForReset(auth_views.PasswordResetView):
    template_name = "signin/reset.html"
    form_class = AskForResetForm

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        if not can_mail():
            text = "This site cannot send mail. Ask a site admin to set a new password for you."
            return render_notice(request, "Reset your password", text, 200)
        return super().dispatch(request, *args, **kwargs)

    def form_valid(self, form: Any) -> HttpResponse:
        email = form.cleaned_data["email"].lower()
        if not ratelimit.consume(self.request, action="reset_password", key=email):
            return render_notice(
                self.request, "Please wait", "Too many links were requested. Try later.", 429
            )
        form.save(
            domain_override=settings.TOWPATH_URL,
            subject_template_name="signin/reset_subject.txt",
            email_template_name="signin/reset_mail.txt",
        )
        text = "If an account has that address, a link is on its way. It works once, within an hour."
        messages.success(self.request, text)
        return redirect("account_login")


class Reset(auth_views.PasswordResetConfirmView):
    """Sets a new password. It signs nobody in, so access to a mailbox cannot replace the second factor."""

    template_name = "signin/new_password.html"
    success_url = reverse_lazy("account_login")

    def form_valid(self, form: Any) -> HttpResponse:
        messages.success(self.request, "Your password was changed. Sign in with it.")
        audit.record_on_account(form.user, "password.reset", form.user)
        lift_lockout(form.user)
        return super().form_valid(form)


class ActivateTOTP(ActivateTOTPView):  # type: ignore[misc]
    def form_valid(self, form: Any) -> Any:
        response = super().form_valid(form)
        record_authentication(self.request, self.request.user, "mfa", type="totp", reauthenticated=True)
        return response


@method_decorator([never_cache, sensitive_post_parameters()], name="dispatch")
class Join(View):
    def get(self, request: Any, key: str) -> Any:
        if (invitation := find_invitation(key)) is None:
            return render_notice(request, "This link no longer works", GONE, 404)
        is_post, tenant = request.method == "POST", invitation.tenant
        mailed_to = invitation.email if came_by_mail(invitation, key) else ""
        form = NewAccountForm(request.POST if is_post else None, mailed_to=mailed_to)
        takes_password = tenant.required_sign_in != Requirement.OIDC
        try:
            if is_post and request.user.is_authenticated:
                accept_invitation(invitation=invitation, user=request.user)
                return redirect(tenant_url(tenant.slug))
            if is_post and takes_password and form.is_valid():
                user = form.save(commit=False)
                with transaction.atomic():
                    save_account(user)
                    accept_invitation(invitation=invitation, user=user)
                if can_mail() and not user.email:
                    messages.info(request, NO_ADDRESS)
                record_authentication(request, user, "password", reauthenticated=True)
                return perform_login(request, Login(user=user, redirect_url=tenant_url(tenant.slug)))
        except AlreadyMember as refusal:
            messages.info(request, str(refusal))
            return redirect(tenant_url(tenant.slug))
        except Invalid as error:  # Someone has just taken the username or the address.
            form.add_error(None, str(error))
        except Refused as refusal:
            return render_notice(request, "This link no longer works", str(refusal), 404)
        if provider := get_provider_name():
            request.session[INVITATION] = key
        context = {"invitation": invitation, "form": takes_password and form, "provider": provider}
        return render(request, "signin/join.html", context)

    post = get
