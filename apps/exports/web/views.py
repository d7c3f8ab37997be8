from typing import Any
from uuid import UUID

from django.contrib import messages
from django.http import FileResponse, HttpRequest, HttpResponseBase, QueryDict, StreamingHttpResponse
from django.shortcuts import redirect
from django.utils.http import content_disposition_header
from django.views import View
from django.views.decorators.http import require_safe

from apps.core.errors import Invalid, Refused
from apps.execution.worker.queue import wake_for_exports
from apps.exports.models import Export, State
from apps.exports.services import Stream, find_export, open_file, start_export
from apps.exports.sources import Source
from apps.portal.web import watches as watch
from apps.ui.panels import BUSY_REFRESH_SECONDS, Panel
from apps.ui.views import Page, go_back
from apps.ui.writers import CONTENT_TYPES

MAX_PAGE_ROWS = 1_000


def read_list(data: QueryDict, name: str) -> list[str]:
    return [word.strip() for text in data.getlist(name) for word in text.split(",") if word.strip()]


def send_text(export: Export, source: Source) -> StreamingHttpResponse:
    headers = {"Content-Disposition": content_disposition_header(True, export.filename)}
    return StreamingHttpResponse(Stream(export, source), CONTENT_TYPES[export.format], headers=headers)


def send_file(export: Export, content: Any) -> FileResponse:
    kind = CONTENT_TYPES[export.format]
    return FileResponse(content, as_attachment=True, filename=export.filename, content_type=kind)


class StartExport(View):
    source_class: type[Source] = Source

    def post(self, request: Any) -> HttpResponseBase:
        source = self.source_class(request.user, getattr(request, "member", None))
        try:
            export = start_export(
                source=source,
                format=request.POST.get("format") or "xlsx",
                query=QueryDict(request.POST.get("query", "").removeprefix("?")),
                columns=read_list(request.POST, "columns"),
                page_ids=_read_page_ids(request.POST),
            )
        except (Invalid, Refused) as refusal:
            messages.error(request, str(refusal))
            return go_back(request, otherwise=f"{request.current_app}:index")
        if export.state == State.STREAMING:
            return send_text(export, source)
        wake_for_exports()
        return redirect(f"{request.current_app}:export_progress", export.pk)


def _read_page_ids(data: QueryDict) -> list[int] | None:
    """Return the ids that the page posted, since newer rows may have changed the page by now."""
    if (rows := data.get("rows") or "all") == "all":
        return None
    ids = read_list(data, "ids")
    if rows != "page" or len(ids) > MAX_PAGE_ROWS or not all(pk.isdecimal() and len(pk) < 19 for pk in ids):
        raise Invalid(f"Export all rows, or a page of up to {MAX_PAGE_ROWS:,} given by their ids.")
    return [int(pk) for pk in ids]


class ExportProgress(Panel):
    id = "export"
    title = "Export"
    template_name = "exports/progress.html"
    watches = (watch.exports,)
    is_personal = True

    def __init__(self, request: HttpRequest, export: Export) -> None:
        super().__init__(request, whole_page=True)
        self.export = export

    def get_context(self) -> dict[str, Any]:
        return {"export": self.export, "refresh_seconds": self.export.is_active and BUSY_REFRESH_SECONDS}


class ProgressPage(Page):
    title = "Export to Excel"

    def get_panels(self) -> list[Panel]:
        request: Any = self.request
        export = find_export(request.user, getattr(request, "member", None), self.kwargs["pk"])
        return [ExportProgress(request, export)]


@require_safe
def download(request: Any, pk: UUID) -> HttpResponseBase:
    member = getattr(request, "member", None)
    export = find_export(request.user, member, pk)
    try:
        return send_file(export, open_file(request.user, member, export))
    except Refused as refusal:
        messages.error(request, str(refusal))
        return redirect(f"{request.current_app}:export_progress", pk)
