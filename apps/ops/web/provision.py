"""The console's page on which a provisioning file is pasted, checked and applied."""

from typing import Any

from django import forms
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.debug import sensitive_post_parameters

from apps.core.errors import Refused
from apps.ops.provision.inputs import RequestInputs
from apps.ops.provision.problems import InvalidFile
from apps.ops.provision.service import provision
from apps.ui.requests import SignedInRequest
from apps.ui.views import render_page
from apps.workflows.keep_or_reset import KEEP, RESET

EXAMPLE = """tenants:
  acme:
    name: Acme
    members: {ada: admin}
    connections:
      shop:
        url: postgresql://etl@db.example.com/shop
        password_env: ACME_SHOP"""
CODE = {"spellcheck": "false", "autocomplete": "off", "autocapitalize": "off", "wrap": "off"}


class ProvisionForm(forms.Form):
    file = forms.CharField(strip=False, widget=forms.Textarea({"rows": 14, "placeholder": EXAMPLE, **CODE}))
    secrets = forms.CharField(
        required=False,
        strip=False,
        widget=forms.Textarea({"rows": 3, "placeholder": "ACME_SHOP=…", **CODE}),
        help_text="A line of NAME=VALUE, without quotes, for each _env or _file key. "
        "The server’s own environment and files are not read.",
    )
    watermarks = forms.ChoiceField(
        label="Watermarks of connections that move",
        choices=[("", "Ask"), (KEEP, "Keep"), (RESET, "Reset")],
        required=False,
    )
    prune = forms.BooleanField(label="Remove what the file’s lists leave out", required=False)

    def clean_secrets(self) -> dict[str, str]:
        secrets = {}
        for number, line in enumerate(self.cleaned_data["secrets"].split("\n"), 1):
            name, equals, value = line.rstrip("\r").partition("=")
            if not line.strip() or line.startswith("#"):
                continue
            if not equals:
                raise forms.ValidationError(f"Write line {number} as NAME=VALUE.")
            if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
                raise forms.ValidationError(
                    f"Take the quotes off line {number}. A secret that has its own goes in the file."
                )
            secrets[name.strip().removeprefix("export ")] = value
        return secrets


@method_decorator(sensitive_post_parameters(), name="dispatch")
class ProvisionPage(View):
    """A post is answered with only the result, so that what was typed is never sent back."""

    request: SignedInRequest

    def get(self, request: HttpRequest) -> HttpResponse:
        return render_page(request, "ops/provision.html", {"title": "Provision", "form": ProvisionForm()})

    def post(self, request: HttpRequest) -> HttpResponse:
        return render(request, "ops/provision_result.html", self._act(ProvisionForm(request.POST)))

    def _act(self, form: ProvisionForm) -> dict[str, Any]:
        if not form.is_valid():
            problems = [f"{field.label}: {error}" for field in form for error in field.errors]
            return {"refusal": "Nothing was saved.", "problems": problems}
        values, confirmation = form.cleaned_data, self.request.POST.get("confirmation", "")
        try:
            result = provision(
                text=values["file"],
                inputs=RequestInputs(values["secrets"]),
                by=self.request.user,
                check=not confirmation,
                prune=values["prune"],
                watermarks=values["watermarks"],
                confirmation=confirmation,
            )
        except InvalidFile as error:
            return {"refusal": error.headline, "problems": list(map(str, error.problems))}
        except Refused as refusal:
            return {"refusal": str(refusal)}
        lines = [(change.action, change.describe(is_saved=result.is_saved)) for change in result.changes]
        return {"result": result, "lines": lines}
