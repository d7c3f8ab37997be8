from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse

from apps.connections import uploads
from apps.connections.models import Upload
from apps.permissions.actions import Action
from apps.ui.dialogs import Dialog
from apps.ui.requests import TenantRequest
from apps.workflows.confirmations import check_confirmation, fingerprint
from apps.workflows.web.wizard import source_forms


class Uploads(Dialog):
    request: TenantRequest
    template_name = "wizard/uploads.html"
    title = "Uploads"

    def make_form(self, data: Any) -> source_forms.UploadForm:
        self.request.member.require_any(Action.VIEW_OBJECTS if data is None else Action.EDIT)
        return source_forms.UploadForm(data, self.request.FILES or None)

    def get_context(self) -> dict[str, Any]:
        member = self.request.member
        return {"uploads": Upload.objects.restrict(member), "may_edit": member.may(Action.EDIT)}

    def act(self, form: Any) -> HttpResponse:
        upload = uploads.save_upload(member=self.request.member, **form.cleaned_data)
        messages.success(self.request, f"{upload} is in the connection {upload.connection}.")
        return redirect("tenant:uploads")


class DeleteUpload(Dialog):
    request: TenantRequest
    template_name = "wizard/delete_upload.html"
    title = "Delete an upload"
    verb = "Delete"
    is_destructive = True

    def get_context(self) -> dict[str, Any]:
        member = self.request.member
        upload = get_object_or_404(Upload.objects.restrict(member), pk=self.kwargs["pk"])
        member.require(Action.EDIT, upload)
        return {"upload": upload, "trail": [("Uploads", reverse("tenant:uploads"))]}

    def fingerprint(self) -> str:
        return fingerprint(self.get_context()["upload"].stored_as)

    def act(self, form: Any) -> HttpResponse:
        check_confirmation(self.confirmation, self.fingerprint())
        uploads.delete_upload(member=self.request.member, upload=self.get_context()["upload"])
        return redirect("tenant:uploads")
