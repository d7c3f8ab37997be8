from collections.abc import Sequence

from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.cache import never_cache

from apps.portal.switcher import list_places
from apps.ui import webparts
from apps.ui.panels import Panel
from apps.ui.requests import SignedInRequest
from apps.ui.views import Page


@never_cache
@login_required
def go_home(request: SignedInRequest) -> HttpResponse:
    places = list_places(request)
    if request.user.is_superuser or len(places) == 1:
        return redirect(places[0].url)
    return render(request, "portal/choose_tenant.html", {"places": places})


class HomePage(Page):
    title = "Home"

    def get_panels(self) -> Sequence[Panel]:
        return [part.panel_class(self.request) for part in webparts.list_home_parts()]
