"""A panel is a part of a page that can be rendered again on its own, which is how pages update themselves."""

import re
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from django.http import HttpRequest, QueryDict
from django.middleware.csrf import get_token
from django.template.loader import render_to_string
from django.utils.safestring import SafeString

from apps.ui.live.pieces import Pieces
from apps.ui.live.watches import Stamp, Watch

BUSY_REFRESH_SECONDS = 1
IDLE_REFRESH_SECONDS = 5
BACKSTOP_SECONDS = 60
TOKEN = '<input type="hidden" name="csrfmiddlewaretoken" value="{}">'
ANY_TOKEN = re.compile(TOKEN.format(r"\w+"))
NO_VERSION = ' data-version=""'

T = TypeVar("T")
Watcher = Callable[[Any], Iterable[Watch]]  # It is given the panel.


class Panel:
    """A panel's template extends ui/panel.html. It updates while its context holds `refresh_seconds`."""

    id: str
    title = ""
    template_name: str
    # Without any, every poll renders the panel. With some, a poll renders it only when one of them has
    # changed, and the members of a role share the result.
    watches: Sequence[Watcher] = ()
    # How soon it is rendered again though no watch has changed. Lower it if the panel follows the clock.
    max_age_seconds: float = BACKSTOP_SECONDS

    _earlier: dict[Hashable, Any] | None = None

    def __init__(self, request: HttpRequest, *, whole_page: bool = False) -> None:
        self.request = request
        self.whole_page = whole_page
        # Panels that share a page share its query string too.
        self.prefix = "" if whole_page else f"{self.id}-"

    @property
    def is_personal(self) -> bool:
        """Whether it shows something that depends on the user, and not only on their role."""
        return False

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

    def list_watches(self, watchers: Sequence[Watcher] | None = None) -> tuple[Watch, ...]:
        return tuple(watch for watcher in watchers or self.watches for watch in watcher(self))

    def start_reusing(self, earlier: dict[Hashable, Any], stamp: Stamp) -> None:
        """Prepare to render for a poll. `earlier` is what the rendering before it had `kept`."""
        self._earlier, self.stamp = earlier, stamp
        self.kept: dict[Hashable, Any] = {}

    def reuse(self, make_key: Callable[[], Hashable], make: Callable[[], T]) -> T:
        """Return what `make` does, or in a poll what it did last time if the key is the same."""
        if self._earlier is None:
            return make()
        key = make_key()
        value: T = self._earlier[key] if key in self._earlier else make()
        self.kept[key] = value
        return value

    def draw(self) -> str:
        """Return HTML that lacks the user's CSRF token, and so is the same until the rows change."""
        context = {"panel": self, **self.get_context()}
        return ANY_TOKEN.sub(TOKEN.format(""), render_to_string(self.template_name, context, self.request))

    def render(self) -> SafeString:
        html = self.draw()
        if NO_VERSION in html:
            version = write_version(Pieces(html), time.time())
            html = html.replace(NO_VERSION, f' data-version="{version}"', 1)
        return SafeString(fill_in_tokens(html, self.request))


def write_version(pieces: Pieces, made_by: float) -> str:
    return f"{made_by:.3f} {pieces.digest} {''.join(pieces.hashes)}"


def fill_in_tokens(html: str, request: HttpRequest) -> str:
    blank = TOKEN.format("")
    return html.replace(blank, TOKEN.format(get_token(request))) if blank in html else html
