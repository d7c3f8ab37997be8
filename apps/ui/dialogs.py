"""A page that asks for a few values or for a confirmation, and then calls a service."""

from typing import Any

from django import forms
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.views import View

from apps.core.errors import Refused
from apps.ui.views import read_next_url, render_page


class Dialog(View):
    """A dialog's template extends ui/dialog.html. If the service refuses, the form shows why."""

    template_name = "ui/dialog.html"
    form_class: type[forms.Form] = forms.Form
    title: str
    verb: str  # on the button
    is_destructive = False

    @property
    def next_url(self) -> str:
        return read_next_url(self.request)

    @property
    def confirmation(self) -> str:
        """Return the fingerprint of the confirmed page, for the service to check."""
        return self.request.POST.get("confirmation", "")

    def fingerprint(self) -> str:
        """Return a fingerprint of the facts on the page that can change before the user confirms."""
        return ""

    def make_form(self, data: Any) -> forms.Form:
        return self.form_class(data)

    def get_context(self) -> dict[str, Any]:
        """Return the context. Cancel leads to the last page of `trail`; a `refusal` replaces the form."""
        raise NotImplementedError

    def check_applies(self) -> None:
        """Raise `Refused` if there is nothing to confirm, as when the address is opened again later."""

    def act(self, form: forms.Form) -> HttpResponse:
        raise NotImplementedError

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        try:
            return super().dispatch(request, *args, **kwargs)
        except Refused as refusal:
            return render_page(request, "ui/dialog.html", {"title": self.title, "refusal": str(refusal)})

    def get(self, request: HttpRequest, **kwargs: Any) -> HttpResponse:
        return self._render(self.make_form(None))

    def post(self, request: HttpRequest, **kwargs: Any) -> HttpResponse:
        form = self.make_form(request.POST)
        if form.is_valid():
            try:
                return self.act(form)
            except Refused as refusal:
                form.add_error(None, str(refusal))
        return self._render(form)

    def _render(self, form: forms.Form) -> HttpResponse:
        # Taken first, so that a change made during rendering does not count as confirmed.
        context: dict[str, Any] = {"confirmation": self.fingerprint()}
        context |= {"dialog": self, "title": self.title, "form": form, **self.get_context()}
        try:
            self.check_applies()
        except Refused as refusal:
            context["refusal"] = str(refusal)
        return render_page(self.request, self.template_name, context)
