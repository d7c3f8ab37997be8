from io import BytesIO
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from django import forms
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.urls import reverse

from apps.interop.labkey import uploads
from apps.interop.labkey.convert import Conversion
from apps.permissions.actions import Action
from apps.ui.dialogs import Dialog
from apps.ui.requests import TenantRequest


class FilesInput(forms.FileInput):
    allow_multiple_selected = True


class FilesField(forms.FileField):
    def clean(self, data: Any, initial: Any = None) -> list[Any]:
        clean_one = super().clean
        return [clean_one(one) for one in data or [None]]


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
    results: list[Conversion] | None = None

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        self.request.member.require_any(Action.EDIT)
        return super().dispatch(request, *args, **kwargs)

    def make_form(self, data: Any) -> ImportForm:
        return ImportForm(data, None if data is None else self.request.FILES)

    def get_context(self) -> dict[str, Any]:
        return {"results": self.results, "trail": [("Data Transforms", reverse("tenant:workflows"))]}

    def act(self, form: forms.Form) -> HttpResponse:
        files, schemas = form.cleaned_data["chosen"], form.cleaned_data["schemas"]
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
