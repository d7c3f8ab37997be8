"""A panel is a part of a page that can be rendered again on its own, which is how pages update themselves."""

import pickle
import re
import time
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from typing import Any, TypeVar, cast

from django.core.cache.backends.locmem import LocMemCache
from django.http import HttpRequest, QueryDict
from django.middleware.csrf import get_token
from django.template.loader import render_to_string
from django.utils.functional import cached_property
from django.utils.safestring import SafeString
from django.utils.timezone import get_current_timezone_name

from apps.ui.live.pieces import Pieces
from apps.ui.live.rights import name_audience
from apps.ui.live.watches import Stamp, Watch

BUSY_REFRESH_SECONDS = 1
IDLE_REFRESH_SECONDS = 5
BACKSTOP_SECONDS = 60
TOKEN = '<input type="hidden" name="csrfmiddlewaretoken" value="{}">'
ANY_TOKEN = re.compile(TOKEN.format(r"\w+"))
NO_VERSION = ' data-version=""'

T = TypeVar("T")
Watcher = Callable[[Any], Iterable[Watch]]  # It is given the panel.

fragments = LocMemCache("fragments", {"TIMEOUT": BACKSTOP_SECONDS, "OPTIONS": {"MAX_ENTRIES": 4000}})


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

    stamp: Stamp | None = None  # what its watches answered, if it is being rendered for a poll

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

    @cached_property
    def _scope(self) -> tuple[object, ...]:
        own, shared = name_audience(self.request)
        address = (self.request.path, self.id, self.get_state().urlencode())
        return own if self.is_personal else shared, address, get_current_timezone_name()

    def reuse(self, key: object, make: Callable[[], T]) -> T:
        """Return what `make` does, or what it lately did for an equal key, this address and these rights."""
        # The key can be far longer than the value, so only its digest is kept.
        digest = blake2b(pickle.dumps((self._scope, key))).hexdigest()
        return cast(T, fragments.get_or_set(digest, make))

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
