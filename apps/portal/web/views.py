from collections.abc import Sequence
from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils.functional import cached_property
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from apps.core.errors import Refused
from apps.health.web.status import HealthLine
from apps.portal.models import HOME, Layout
from apps.portal.web import layouts
from apps.portal.web.switcher import list_places
from apps.ui import webparts
from apps.ui.dialogs import Dialog
from apps.ui.panels import Panel
from apps.ui.requests import SignedInRequest, TenantRequest
from apps.ui.views import Page, go_back


@never_cache
@login_required
def go_home(request: SignedInRequest) -> HttpResponse:
    places = list_places(request)
    if request.user.is_superuser or len(places) == 1:
        return redirect(places[0].url)
    return render(request, "portal/choose_tenant.html", {"places": places})


def page_url(slug: str) -> str:
    return reverse("tenant:index") if slug == HOME else reverse("tenant:page", args=[slug])


def get_mode_key(request: TenantRequest) -> str:
    """Return the session key for Page Admin Mode, which is separate for each tenant."""
    return f"page_admin:{request.tenant.pk}"


class LayoutPage(Page):
    request: TenantRequest
    template_name = "portal/page.html"

    @cached_property
    def layout(self) -> Layout:
        pages = layouts.list_shown_pages(self.request)
        return layouts.find_page(self.request.member, self.kwargs.get("slug", HOME), pages)

    def get_panels(self) -> Sequence[Panel]:
        parts = map(webparts.registry.get, self.layout.parts)
        # The home page's line is no web part, so that no layout can lack it.
        line = [HealthLine(self.request)] if self.layout.is_home else []
        return [*line, *(part.panel_class(self.request) for part in parts if part)]

    def get_context(self) -> dict[str, Any]:
        request, placed = self.request, self.layout.parts
        return {
            "title": self.layout.title,
            "layout": self.layout,
            "is_arranging": request.member.is_admin and get_mode_key(request) in request.session,
            "placed": [(name, webparts.registry.get(name)) for name in placed],
            "has_parts": any(name in webparts.registry for name in placed),
            "offered": sorted((p.title, name) for name, p in webparts.registry.items() if name not in placed),
            # The button that was pressed gets the focus back, so that it can be pressed again.
            "focus": request.session.pop("page_admin_focus", ""),
        }


@require_POST
def switch_mode(request: TenantRequest) -> HttpResponse:
    request.member.require_admin()
    if request.POST.get("mode") == "enter":
        request.session[get_mode_key(request)] = True
    else:
        request.session.pop(get_mode_key(request), None)
    request.session["page_admin_focus"] = "mode"
    return go_back(request, otherwise="tenant:index")


@require_POST
def arrange(request: TenantRequest, slug: str) -> HttpResponse:
    part, change = request.POST.get("part", ""), request.POST.get("change", "")
    try:
        layouts.arrange_part(member=request.member, slug=slug, part=part, change=change)
    except Refused as refusal:
        messages.error(request, str(refusal))
    else:
        request.session["page_admin_focus"] = f"{change}:{part}" if change in ("up", "down") else "add"
    return redirect(page_url(slug))


class PageForm(forms.Form):
    title = forms.CharField(
        label="Name",
        max_length=40,
        widget=forms.TextInput({"autofocus": True}),
        help_text="Every member sees it in the menu.",
    )


class PageDialog(Dialog):
    request: TenantRequest

    @cached_property
    def layout(self) -> Layout:
        self.request.member.require_admin()
        return layouts.find_page(self.request.member, self.kwargs.get("slug", HOME))

    def get_context(self) -> dict[str, Any]:
        return {"layout": self.layout, "trail": [(self.layout.title, page_url(self.layout.slug))]}


class AddPage(PageDialog):
    title = verb = "Add page"
    form_class = PageForm

    def act(self, form: Any) -> HttpResponse:
        return redirect(page_url(layouts.add_page(member=self.request.member, **form.cleaned_data).slug))


class RenamePage(PageDialog):
    title, verb = "Rename page", "Rename"

    def make_form(self, data: Any) -> PageForm:
        return PageForm(data, initial={"title": self.layout.title})

    def act(self, form: Any) -> HttpResponse:
        layouts.change_page(member=self.request.member, slug=self.layout.slug, **form.cleaned_data)
        return redirect(page_url(self.layout.slug))


class DeletePage(PageDialog):
    template_name = "portal/delete_page.html"
    title, verb = "Delete page", "Delete"
    is_destructive = True

    def act(self, form: Any) -> HttpResponse:
        layouts.delete_page(member=self.request.member, slug=self.layout.slug)
        messages.success(self.request, f"The page {self.layout} was deleted.")
        return redirect("tenant:index")
