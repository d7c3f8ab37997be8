from collections.abc import Iterator
from typing import Any

from allauth.account.adapter import get_adapter
from django import forms
from django.contrib.auth import forms as auth_forms
from django.contrib.auth.models import User

from apps.permissions.first_password import awaits_password
from apps.permissions.unique_accounts import find_holder
from apps.signin.requirements import get_provider_name, list_stopped_tokens
from apps.tenants.models import Requirement, Tenant

MAX_NAMED = 20


class ChangePasswordForm(auth_forms.PasswordChangeForm):
    def clean_old_password(self) -> str:
        # A wrong password here counts toward the same limit as on the sign-in page.
        if not get_adapter().reauthenticate(self.user, password := self.cleaned_data["old_password"]):
            raise forms.ValidationError("That is not your present password.")
        return str(password)


class AskForResetForm(auth_forms.PasswordResetForm):
    def get_users(self, email: str) -> Iterator[Any]:
        yield from super().get_users(email)
        yield from filter(awaits_password, User.objects.filter(email__iexact=email, is_active=True))


class NewAccountForm(auth_forms.UserCreationForm[User]):
    username = forms.RegexField(
        r"^[A-Za-z0-9._-]+\Z",
        max_length=150,
        widget=forms.TextInput({"autocomplete": "username"}),
        error_messages={"invalid": "Use letters, digits, dots, - and _."},
    )
    email = forms.EmailField(label="Your email address")

    class Meta:
        model = User
        fields = ("username", "email")

    def __init__(self, *args: Any, mailed_to: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.mailed_to = mailed_to
        if not mailed_to:
            del self.fields["email"]

    def clean_email(self) -> str:
        # The address is typed, not shown: a sender could pass on a link mailed to themselves, and
        # later reset the password.
        if self.cleaned_data["email"].lower() != self.mailed_to:
            raise forms.ValidationError("The invitation went to another address. Ask for one to yours.")
        if find_holder("email", self.mailed_to):
            raise forms.ValidationError("This address has an account already. Sign in to accept.")
        return self.mailed_to


class InviteForm(forms.Form):
    email = forms.EmailField(label="Email address", widget=forms.EmailInput({"autofocus": True}))
    role = forms.ChoiceField(initial="viewer")

    def __init__(self, data: Any, tenant: Tenant) -> None:
        super().__init__(data)
        self.fields["role"].choices = [(one.name, one.name) for one in tenant.roles.all()]  # type: ignore[attr-defined]


class RequirementForm(forms.Form):
    requirement = forms.ChoiceField(
        label="Members sign in with",
        choices=Requirement.choices,
        required=False,
        help_text="It holds at once, for those who are signed in and for the API tokens that members make. "
        "Tokens that a site admin made are exempt, and are marked so under Tokens.",
    )

    def __init__(self, data: Any, tenant: Tenant) -> None:
        super().__init__(data, initial={"requirement": tenant.required_sign_in})
        if not get_provider_name() and tenant.required_sign_in != Requirement.OIDC:
            field: Any = self.fields["requirement"]
            field.widget.choices = [one for one in Requirement.choices if one[0] != Requirement.OIDC]
            field.help_text += " To require single sign-on, a site admin must first set up a provider."
        chosen = (data or {}).get("requirement", "")
        is_new = chosen in Requirement.values and chosen != tenant.required_sign_in
        # Scripts that run at night would fail unnoticed, so the form first names their tokens.
        if is_new and (stopped := list_stopped_tokens(tenant, chosen)):
            names = ", ".join(f"{token} ({token.user})" for token in stopped[:MAX_NAMED])
            more = f" and {len(stopped) - MAX_NAMED} more" if stopped[MAX_NAMED:] else ""
            warning = (
                f"These API tokens were made without that check, and will stop working: {names}{more}. "
                "Have their owners sign in that way and replace them first, or tick the box."
            )
            self.fields["stop_tokens"] = forms.BooleanField(
                label="Stop these tokens", error_messages={"required": warning}
            )
