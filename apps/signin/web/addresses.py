"""The pages on which users add or change their own email address."""

from typing import Any

from allauth.account.decorators import reauthentication_required
from allauth.core import ratelimit
from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods

from apps.core.errors import Refused
from apps.core.mail import can_mail
from apps.signin.addresses import confirm_address, read_key, send_confirmation
from apps.signin.web.adapters import render_notice
from apps.signin.web.requirements import meets
from apps.tenants.models import Requirement, Tenant
from apps.ui.requests import SignedInRequest


class AddressForm(forms.Form):
    email = forms.EmailField(
        label="New address", max_length=254, widget=forms.EmailInput({"autocomplete": "email"})
    )


def _explain_refusal(request: SignedInRequest) -> str:
    if not can_mail():
        return "This site cannot send mail, so it cannot confirm an address. Ask a site admin to set yours."
    # Otherwise a stolen password could give the account to the thief's identity, and so pass the rule.
    strict = Tenant.objects.filter(members__user=request.user, required_sign_in=Requirement.OIDC).first()
    if strict and not request.user.is_superuser and not meets(request, Requirement.OIDC):
        return (
            f"{strict} requires single sign-on, which finds an account by its address. "
            "Sign in that way first, or ask a site admin to set your address."
        )
    return ""


@never_cache
@require_http_methods(["GET", "POST"])
@login_required
@reauthentication_required(enabled=lambda request: not _explain_refusal(request))  # type: ignore[untyped-decorator]
def change_address(request: Any) -> HttpResponse:
    refusal = _explain_refusal(request)
    form = AddressForm(request.POST if request.method == "POST" else None)
    if not refusal and form.is_valid():
        email = form.cleaned_data["email"]
        try:
            if not ratelimit.consume(request, action="change_address", key=email.lower()):
                raise Refused("Too many links were requested. Try again in an hour.")
            send_confirmation(user=request.user, email=email)
        except Refused as error:
            form.add_error("email", str(error))
        else:
            messages.success(request, f"A link is on its way to {email}. Open it within an hour.")
            return redirect("change_email")
    return render(request, "signin/address.html", {"form": form, "refusal": refusal})


@never_cache
@require_http_methods(["GET", "POST"])
@login_required
def confirm(request: Any, key: str) -> HttpResponse:
    """Opening the link changes nothing, since mail scanners open links too."""
    try:
        if refusal := _explain_refusal(request):
            raise Refused(refusal)
        if request.method == "GET":
            return render(request, "signin/confirm_address.html", {"email": read_key(request.user, key)})
        email = confirm_address(user=request.user, key=key)
    except Refused as error:
        return render_notice(request, "The address was not confirmed", str(error))
    messages.success(request, f"Your address is {email}.")
    return redirect("home")  # The address page would ask for the password again.
