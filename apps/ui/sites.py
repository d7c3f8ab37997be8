"""The two admin sites. Apps add pages and model admins to them from their admin.py."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

from django.apps import apps
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.urls import URLPattern, URLResolver, get_script_prefix, include, path, register_converter, reverse
from django.urls.converters import StringConverter
from django.utils.module_loading import autodiscover_modules
from django.views.decorators.cache import never_cache
from unfold.sites import UnfoldAdminSite

from apps.ui.requests import is_from_htmx

View = Callable[..., HttpResponseBase]


@dataclass(frozen=True)
class MenuEntry:
    title: str
    url_name: str
    icon: str  # The name of a Material Symbol.
    keywords: str = ""  # other words by which the search finds it
    is_permitted: bool = True  # This only hides the entry: the page checks the permission itself.
    is_listed: bool = True  # If not, only the search offers it.
    args: tuple[str, ...] = ()
    covers: tuple[str, ...] = ()  # It is marked on the pages under these routes, as on those under its own.

    @property
    def url(self) -> str:
        return reverse(self.url_name, args=self.args)


@dataclass(frozen=True)
class MenuGroup:
    title: str
    entries: Sequence[MenuEntry]
    is_folded: bool = False


class NameConverter(StringConverter):
    regex = r"[^/\x00]+"  # PostgreSQL raises an error for a NUL character.


register_converter(NameConverter, "workflow")


def ask_to_sign_in(request: HttpRequest) -> HttpResponse:
    if is_from_htmx(request):
        # htmx would follow a redirect and put the sign-in form inside a table, so it is told to reload.
        return HttpResponse(status=401, headers={"HX-Refresh": "true"})
    return redirect_to_login(request.get_full_path())


class Site(UnfoldAdminSite):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.disable_action("delete_selected")  # It would bypass the services.
        self._pages: list[URLPattern] = []
        self.make_menu: Callable[[Any], Sequence[MenuGroup]] = lambda request: ()

    def add_page(self, route: str, view: View, *, name: str) -> None:
        self._pages.append(path(route, self.admin_view(view), name=name))

    def admin_view(self, view: View, cacheable: bool = False) -> View:
        @wraps(view)
        def guarded(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
            if not request.user.is_authenticated:
                return ask_to_sign_in(request)
            if not self.has_permission(request):
                raise PermissionDenied("The site console is for site admins.")
            request.current_app, request.admin_site = self.name, self  # type: ignore[attr-defined]
            return view(request, *args, **kwargs)

        return guarded if cacheable else never_cache(guarded)

    def get_urls(self) -> list[URLPattern | URLResolver]:
        autodiscover_modules("admin")  # Not at start-up, so that workers and commands load no pages.
        # The stock list also holds a sign-in form, a search whose cache ignores the tenant, and
        # look-ups of any object by its id. None of them is wanted.
        urls: list[URLPattern | URLResolver] = [
            *self._pages,
            path("jsi18n/", self.admin_view(self.i18n_javascript, cacheable=True), name="jsi18n"),
        ]
        for model_admin in map(self.get_model_admin, filter(self.is_registered, apps.get_models())):
            urls.append(path(f"{model_admin.route}/", include(model_admin.urls)))
        return urls

    def get_app_list(self, request: HttpRequest, app_label: str | None = None) -> list[Any]:
        return []

    def each_context(self, request: HttpRequest) -> dict[str, Any]:
        return {**super().each_context(request), "menu": self._describe_menu(request), "is_fullwidth": "1"}

    def _describe_menu(self, request: HttpRequest) -> list[dict[str, Any]]:
        groups = [
            (group, {one.url: one for one in group.entries if one.is_permitted and one.is_listed})
            for group in self.make_menu(request)
        ]
        home = reverse(f"{self.name}:index")
        starts = {
            start: url
            for _, links in groups
            for url, entry in links.items()
            for start in (url, *(home + route for route in entry.covers))
            # Every address begins as the home page's does.
            if request.path == start or (start != home and request.path.startswith(start))
        }
        current = starts[max(starts, key=len)] if starts else ""
        return [
            {"group": group, "links": links.items(), "current": current if current in links else ""}
            for group, links in groups
            if links
        ]


class Console(Site):
    def has_permission(self, request: HttpRequest) -> bool:
        return request.user.is_active and request.user.is_superuser


class TenantSite(Site):
    def has_permission(self, request: HttpRequest) -> bool:
        return hasattr(request, "member")


console = Console("admin")
tenant_site = TenantSite("tenant")


@cache
def _tenant_urlconf() -> Any:
    return (path("", tenant_site.urls),)


def tenant_url(slug: str, name: str = "index", *args: object) -> str:
    """Return the URL of a tenant's page from the console or from any tenant's site."""
    prefix = get_script_prefix()
    # The switcher links to the home pages of hundreds of tenants, and reversing each would be slow.
    page = "" if name == "index" else reverse(f"tenant:{name}", args=args, urlconf=_tenant_urlconf())
    return f"{prefix}t/{slug}/{page.removeprefix(prefix)}"
