from collections.abc import Sequence
from io import BytesIO
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from django import forms
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.urls import reverse

from apps.connections.models import Connection
from apps.interop.labkey import uploads
from apps.interop.labkey.convert import MAX_FILES, STATUSES, Conversion, count_statuses
from apps.permissions.actions import Action
from apps.ui.dialogs import Dialog
from apps.ui.requests import TenantRequest
from apps.ui.templatetags.ui import render_badge

# Well within what Django takes in a form's fields. XML is far smaller than this once it is packed.
MAX_KEPT_LENGTH = 2_000_000
LOOKS = {
    "ready": ("good", "check_circle"),
    "needs_person": ("warning", "warning"),
    "unreadable": ("bad", "cancel"),
}


class FilesInput(forms.FileInput):
    allow_multiple_selected = True


class FilesField(forms.FileField):
    def clean(self, data: Any, initial: Any = None) -> list[Any]:
        clean_one = super().clean
        return [clean_one(one) for one in data or [None] * self.required]


class ImportForm(forms.Form):
    chosen = FilesField(label="ETL files", allow_empty_file=True, widget=FilesInput({"accept": ".xml"}))
    schemas = forms.CharField(
        required=False,
        widget=forms.Textarea({"rows": 3, "placeholder": "study=warehouse"}),
        help_text="A line of SCHEMA=CONNECTION for each. Any other schema becomes a connection's name.",
    )


class ImportLabKey(Dialog):
    request: TenantRequest
    template_name = "labkey/import.html"
    title, verb = "Import from LabKey", "Convert"
    results: Sequence[Conversion] = ()
    files: uploads.Files = ()

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        self.request.member.require_any(Action.EDIT)
        return super().dispatch(request, *args, **kwargs)

    def make_form(self, data: Any) -> ImportForm:
        form = ImportForm(data, None if data is None else self.request.FILES)
        if data and data.get("kept"):
            self.files = uploads.unpack(data["kept"])
            form.fields["chosen"].required = False
        return form

    def get_context(self) -> dict[str, Any]:
        needed = {name for result in self.results for name in result.connections}
        usable = Connection.objects.restrict(self.request.member, Action.EDIT).values_list("name", flat=True)
        kept = uploads.pack(self.files) if self.files else ""
        return {
            "results": [(one, render_badge(*LOOKS[one.status], one.status_label)) for one in self.results],
            "counts": [
                render_badge(*LOOKS[status], f"{STATUSES[status]}: {count}")
                for status, count in count_statuses(self.results).items()
            ],
            "missing": sorted(needed.difference(usable)),
            "kept": kept if len(kept) <= MAX_KEPT_LENGTH else "",
            "trail": [("Data Transforms", reverse("tenant:workflows"))],
        }

    def _render(self, form: forms.Form) -> HttpResponse:
        if self.files:
            field = form["chosen"]
            field.label, field.field.required = "More ETL files", False
            field.help_text = "One that has the name of an earlier file takes its place."
        return super()._render(form)

    def act(self, form: forms.Form) -> HttpResponse:
        files = uploads.read_uploads(form.cleaned_data["chosen"], self.files)
        if len(files) <= MAX_FILES:
            self.files = files  # Also if a schema's line is refused.
        schemas = form.cleaned_data["schemas"]
        self.results = uploads.convert_uploads(member=self.request.member, files=files, schemas=schemas)
        if "download" not in self.request.POST:
            return self._render(form)
        buffer = BytesIO()
        with ZipFile(buffer, "w", ZIP_DEFLATED) as archive:
            for result in self.results:
                for name, text in result.outputs.items():
                    archive.writestr(name, text)
        headers = {"Content-Disposition": 'attachment; filename="workflows.zip"'}
        return HttpResponse(buffer.getvalue(), content_type="application/zip", headers=headers)
