from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.utils.functional import cached_property

from apps.cdc.models import Subscription
from apps.cdc.services import forget_leftover
from apps.cdc.web.parts import Leftovers
from apps.ui.dialogs import Dialog
from apps.ui.requests import SignedInRequest


class Forget(Dialog):
    request: SignedInRequest
    template_name = "cdc/forget.html"
    title = verb = "Forget"
    is_destructive = True

    @cached_property
    def leftover(self) -> Subscription:
        return get_object_or_404(Subscription.objects.leftovers(), pk=self.kwargs["pk"])

    def get_context(self) -> dict[str, Any]:
        return {"leftover": self.leftover, "trail": [(Leftovers.title, reverse("admin:leftover_slots"))]}

    def act(self, form: Any) -> HttpResponse:
        forget_leftover(subscription=self.leftover, by=self.request.user)
        messages.success(self.request, f"Towpath has forgotten the slot {self.leftover}.")
        return redirect("admin:leftover_slots")
