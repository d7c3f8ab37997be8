from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.functional import cached_property

from apps.execution.actions.force_release import explain_no_release, fingerprint_lock, force_release
from apps.execution.worker import rpc
from apps.locks.models import Lock
from apps.locks.web.parts import Locks
from apps.ui.dialogs import Dialog
from apps.ui.requests import TenantRequest


class ForceRelease(Dialog):
    request: TenantRequest
    template_name = "locks/release.html"
    title = verb = "Force release"
    is_destructive = True

    @cached_property
    def lock(self) -> Lock | None:
        """Return the lock, or None if it has been released, which can happen at any moment."""
        self.request.member.require_admin()
        locks = Lock.objects.restrict(self.request.member, "view").select_related("node__run__workflow")
        return locks.filter(pk=self.kwargs["pk"]).first()

    def fingerprint(self) -> str:
        return fingerprint_lock(self.lock) if self.lock else ""

    def get_context(self) -> dict[str, Any]:
        lock = self.lock
        return {
            "lock": lock,
            "refusal": explain_no_release(self.request.member, lock) if lock else "This lock has gone.",
            "trail": [(Locks.title, reverse("tenant:locks"))],
        }

    def act(self, form: Any) -> HttpResponse:
        if self.lock:
            force_release(member=self.request.member, lock=self.lock, confirmation=self.confirmation)
            messages.success(self.request, f"The release of {self.lock} was forced.")
        elif rpc.is_repeat():  # The worker released the lock while the waiting page was shown.
            messages.success(self.request, "The release was forced.")
        else:
            messages.info(self.request, "The lock had already gone.")
        return redirect("tenant:locks")
