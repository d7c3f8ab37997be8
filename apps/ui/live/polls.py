"""Answers an open page's poll, which asks after all of its panels that are due."""

import json
import time
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any

from django.core.exceptions import BadRequest
from django.http import HttpRequest, QueryDict

from apps.ui.live import pace as pacing
from apps.ui.live import renderings as store
from apps.ui.live.pieces import Pieces
from apps.ui.live.renderings import Rendering
from apps.ui.live.rights import name_audience
from apps.ui.live.watches import Watch, read_stamp
from apps.ui.panels import Panel, fill_in_tokens, write_version

HEADER = "Towpath-Live"
MAX_PANELS = 40
# However quickly rows change, viewers share a rendering for this long. It is less than the shortest pause.
SHARED_SECONDS = 0.9
BEHIND_SECONDS = 10  # A browser is told when a panel has waited this long for its turn.

FindPanel = Callable[[HttpRequest, str], Panel | None]


@dataclass(frozen=True)
class Copy:
    """What a browser holds of a panel. The last three are its version, and are absent if it holds nothing."""

    id: str
    query: str
    made_by: float = 0  # It is no newer than this.
    digest: str = ""
    hashes: str = ""  # They are long, so they are left out until the browser expects a change.


@dataclass(frozen=True)
class Poll:
    rights: str  # a digest of those that the page was made for
    copies: list[Copy]


def is_poll(request: HttpRequest) -> bool:
    return "HTTP_TOWPATH_LIVE" in request.META and request.method == "GET"


def read_poll(request: HttpRequest) -> Poll:
    try:
        rights, *panels = json.loads(request.META["HTTP_TOWPATH_LIVE"])
        copies = [
            Copy(str(name), str(query), float(made_by), *map(str, version))
            for name, query, made_by, *version in panels
        ]
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise BadRequest(f"The header {HEADER} cannot be read.") from None
    if len(copies) > MAX_PANELS:
        raise BadRequest(f"A poll may name {MAX_PANELS} panels at most.")
    return Poll(str(rights), copies)


class Updater:
    """Brings a browser's copies up to date, and renders only where it must."""

    def __init__(self, request: HttpRequest, find_panel: FindPanel) -> None:
        self.request, self.find_panel = request, find_panel
        self.now = time.time()
        self.audiences = name_audience(request)
        self.stamp: dict[Watch, int] = {}

    def update(self, copies: list[Copy]) -> dict[str, dict[str, Any]]:
        """Return the news of each panel that has any, by id."""
        found = {one: self._find(one) for one in copies}
        self.stamp = read_stamp(watch for one in found.values() if one for watch in one.watches)
        news, outdated = {}, []
        for one, rendering in found.items():
            if rendering and self._is_current(rendering, one):
                news[one.id] = self._compare(rendering, one)
            else:
                outdated.append(one)
        if outdated:
            tenant = getattr(self.request, "tenant", None)
            # A log's next lines have no earlier rendering, and are not behind for that.
            is_behind = any(one.digest and self._is_behind(found[one]) for one in outdated)
            with pacing.pace.take_turn(tenant and tenant.pk, is_behind=is_behind) as may_render:
                for one in outdated:
                    news[one.id] = (self._render if may_render else self._make_do)(found[one], one)
        return {name: one for name, one in news.items() if one}

    def _list_keys(self, held: Copy) -> list[tuple[object, ...]]:
        return [(audience, self.request.path, held.id, held.query) for audience in self.audiences]

    def _find(self, held: Copy) -> Rendering | None:
        own, shared = self._list_keys(held)
        return store.renderings.find(own) or store.renderings.find(shared)

    def _is_current(self, rendering: Rendering, held: Copy) -> bool:
        # A page that was loaded later may show a change that no watch covers, which must not be undone.
        if rendering.made_at < held.made_by and rendering.pieces.digest != held.digest:
            return False
        age = abs(self.now - rendering.made_at)  # The clock may have been set back.
        is_same = all(rendering.stamp.get(watch) == self.stamp[watch] for watch in rendering.watches)
        if is_same and age < rendering.max_age_seconds:
            rendering.checked_at = self.now
            return True
        return age < SHARED_SECONDS

    def _is_behind(self, earlier: Rendering | None) -> bool:
        return earlier is None or self.now - earlier.checked_at > BEHIND_SECONDS

    def _make_do(self, earlier: Rendering | None, held: Copy) -> dict[str, Any]:
        if earlier is None or self._is_behind(earlier):
            return {"behind": True}
        return self._compare(earlier, held) if earlier.made_at >= held.made_by else {}

    def _render(self, earlier: Rendering | None, held: Copy) -> dict[str, Any]:
        request = self._make_request(held.query)
        # Making a panel can read rows, so the one that is rendered is made after the watches are read.
        if earlier is None and (first := self.find_panel(request, held.id)):
            self.stamp |= read_stamp(set(first.list_watches()) - self.stamp.keys())
        if (panel := self.find_panel(request, held.id)) is None:
            return {"gone": True}
        panel.stamp = self.stamp
        pieces, watches = Pieces(panel.draw()), panel.list_watches()
        # A lock that was taken meanwhile is shown, and releasing it would bring the first answer back.
        steady = dict(read_stamp(watches).items() & self.stamp.items())
        rendering = Rendering(
            pieces,
            made_at=self.now,
            checked_at=self.now,
            max_age_seconds=panel.max_age_seconds if watches else 0,
            watches=watches,
            stamp=steady,
        )
        own, shared = self._list_keys(held)
        store.renderings.drop(own)
        store.renderings.store(shared if watches and not panel.is_personal else own, rendering)
        return self._compare(rendering, held)

    def _make_request(self, query: str) -> HttpRequest:
        """Return the request as if it were for one panel alone, and held no secret of the user's."""
        request = copy(self.request)
        request.META = {name: value for name, value in request.META.items() if name != "CSRF_COOKIE"}
        request.META["QUERY_STRING"], request.GET = query, QueryDict(query)
        return request

    def _compare(self, rendering: Rendering, held: Copy) -> dict[str, Any]:
        pieces = rendering.pieces
        if pieces.digest == held.digest:
            return {}
        if held.digest and not held.hashes:
            return {"changed": True}
        return {
            "patches": [fill_in_tokens(one, self.request) for one in pieces.make_patches(held.hashes)],
            # The rendering's own time would tell when something changed that the user may not see.
            "version": write_version(pieces, self.now),
        }
