"""The two admin sites. Apps add pages, menu entries and model admins to them from their admin.py."""

from collections.abc import Callable, Iterable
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
    order: int
    group: str = ""
    # This only hides the entry: the page checks the permission itself.
    shown: Callable[[Any], bool] = lambda request: True
    args: tuple[str, ...] = ()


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
        self._menu: list[MenuEntry] = []
        self.menu_sources: list[Callable[[Any], Iterable[MenuEntry]]] = []  # entries that vary by request

    def add_page(self, route: str, view: View, *, name: str) -> None:
        self._pages.append(path(route, self.admin_view(view), name=name))

    def add_menu_entry(self, entry: MenuEntry) -> None:
        self._menu.append(entry)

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
        found = [*self._menu, *(entry for source in self.menu_sources for entry in source(request))]
        entries = sorted((entry for entry in found if entry.shown(request)), key=lambda entry: entry.order)
        links = {entry: reverse(f"{self.name}:{entry.url_name}", args=entry.args) for entry in entries}
        current = max((url for url in links.values() if request.path.startswith(url)), key=len, default="")
        menu = [{"entry": entry, "url": url, "current": url == current} for entry, url in links.items()]
        return {**super().each_context(request), "menu": menu, "is_fullwidth": "1"}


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
