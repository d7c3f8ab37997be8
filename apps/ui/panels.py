"""A panel is a part of a page that can be rendered again on its own, which is how pages update themselves."""

from typing import Any

from django.http import HttpRequest, QueryDict
from django.template.loader import render_to_string
from django.utils.safestring import SafeString

BUSY_REFRESH_SECONDS = 1
IDLE_REFRESH_SECONDS = 5


class Panel:
    """A panel's template extends ui/panel.html. It updates while its context holds `refresh_seconds`."""

    id: str
    title = ""
    template_name: str

    def __init__(self, request: HttpRequest, *, whole_page: bool = False) -> None:
        self.request = request
        self.whole_page = whole_page
        # Panels that share a page share its query string too.
        self.prefix = "" if whole_page else f"{self.id}-"

    def get_context(self) -> dict[str, Any]:
        return {}

    def get_parameter(self, name: str) -> str:
        return self.request.GET.get(self.prefix + name, "")

    def get_state(self) -> QueryDict:
        """Return the parameters in the page's URL that belong to this panel."""
        state = QueryDict(mutable=True)
        for key, values in self.request.GET.lists():
            if key.startswith(self.prefix) and any(values):
                state.setlist(key, values)
        return state

    def url_with(self, **changes: object) -> str:
        """Return the page's URL with some of this panel's parameters changed. None removes one."""
        state = self.get_state()
        for name, value in changes.items():
            state.setlist(self.prefix + name, [] if value is None else [str(value)])
        return f"{self.request.path}?{state.urlencode()}".removesuffix("?")

    def render(self) -> SafeString:
        context = {"panel": self, **self.get_context()}
        return render_to_string(self.template_name, context, self.request)
