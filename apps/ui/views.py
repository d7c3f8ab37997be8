"""Pages made of panels, and the few pages that belong to neither site."""

from collections.abc import Sequence
from copy import copy
from typing import Any
from urllib.parse import urlsplit

from django.contrib import messages
from django.db import DatabaseError, connection
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect, JsonResponse, QueryDict
from django.shortcuts import render
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme
from django.views import View
from django.views.decorators.cache import never_cache

from apps.ui.live.polls import Updater, is_poll, read_poll
from apps.ui.panels import Panel
from apps.ui.requests import is_from_htmx


def render_page(request: HttpRequest, template_name: str, context: dict[str, Any]) -> HttpResponse:
    """Render a template with the menu and header of the requested site."""
    frame = request.admin_site.each_context(request)  # type: ignore[attr-defined]
    return render(request, template_name, {**frame, **context})


def go_back(request: HttpRequest, *, otherwise: str) -> HttpResponse:
    """Return to the page that sent the request, with its filters as they were."""
    origin = request.headers.get("Referer", "")
    is_ours = url_has_allowed_host_and_scheme(origin, request.get_host())
    return HttpResponseRedirect(origin if is_ours else reverse(otherwise))


def read_next_url(request: HttpRequest) -> str:
    """Return the `next` parameter, the list that an action was chosen in, if it is a path on this site."""
    url = request.GET.get("next", "")
    is_ours = url.startswith("/") and url.isprintable() and url_has_allowed_host_and_scheme(url, None)
    return url if is_ours else ""


class Page(View):
    """Serves the whole page to a browser, the one panel that it asks for to htmx, and changes to a poll."""

    template_name = "ui/page.html"
    title = ""
    panel_class: type[Panel] | None = None
    # What an open page says, and the page that it goes to, once its subject is not found.
    gone_message = "What you had open has been deleted or renamed, or you may no longer see it."
    gone_url_name = "index"

    def get_panels(self) -> Sequence[Panel]:
        return [self.panel_class(self.request, whole_page=True)] if self.panel_class else []

    def get_context(self) -> dict[str, Any]:
        return {"title": self.title or (self.panel_class.title if self.panel_class else "")}

    def get(self, request: HttpRequest, **kwargs: Any) -> HttpResponse:
        if is_poll(request):
            return self._answer_poll()
        panels = {panel.id: panel for panel in self.get_panels()}
        if not is_from_htmx(request):
            rendered = {name: panel.render() for name, panel in panels.items()}
            return render_page(request, self.template_name, {"panels": rendered, **self.get_context()})

        panel = panels.get(request.headers.get("HX-Target", ""))
        if panel is None:
            raise Http404
        return HttpResponse(panel.render(), headers={"HX-Replace-Url": self._build_browser_url(panel)})

    def _answer_poll(self) -> HttpResponse:
        try:
            news = Updater(self.request, self._find_panel).update(read_poll(self.request).copies)
        except Http404:
            messages.warning(self.request, self.gone_message)
            return JsonResponse({"go": reverse(f"{self.request.current_app}:{self.gone_url_name}")})
        return JsonResponse({"panels": news}) if news else HttpResponse(status=204)

    def _find_panel(self, request: HttpRequest, name: str) -> Panel | None:
        page = copy(self)  # so that its cached properties are read again
        page.request = request
        return next((panel for panel in page.get_panels() if panel.id == name), None)

    def _build_browser_url(self, panel: Panel) -> str:
        """Return the browser's URL with this panel's new state and the other panels' old state."""
        query = panel.get_state()
        for key, values in QueryDict(urlsplit(self.request.headers.get("HX-Current-URL", "")).query).lists():
            if not key.startswith(panel.prefix):
                query.setlist(key, values)
        return f"{self.request.path}?{query.urlencode()}".removesuffix("?")


@never_cache
def report_health(request: HttpRequest) -> JsonResponse:
    try:
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")
    except DatabaseError:
        return JsonResponse({"status": "The database does not answer."}, status=503)
    return JsonResponse({"status": "ok"})
