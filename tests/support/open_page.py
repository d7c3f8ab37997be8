"""An open page without a browser. It sends what static/ui/live.js and static/nodes/log.js send."""

import json
import re
from dataclasses import dataclass, field
from html import unescape
from urllib.parse import urlsplit

from apps.ui.live import pace, renderings
from apps.ui.panels import fragments

SECTION = re.compile(r'<section id="([^"]+)"[^>]*>')
LINES = re.compile(r'<div data-lines data-cursor="(\d+)"[^>]*>')


@dataclass
class OpenPanel:
    every: float
    query: str
    version: list[str] = field(default_factory=lambda: ["0"])
    has_changed: bool = False


def read_attribute(tag, name):
    return unescape(found[1]) if (found := re.search(f' data-{name}="([^"]*)"', tag)) else None


class OpenPage:
    """`get(url, headers=...)` returns a response with `status_code` and `text`."""

    def __init__(self, get, url):
        self.get, self.path = get, urlsplit(url).path
        response = get(url, headers={})
        assert response.status_code == 200, f"{url} answered {response.status_code}"
        self.html = html = response.text
        self.rights = re.search(r'<meta id="tp-rights"[^>]* data-digest="([^"]+)"', html)[1]
        self.panels = {
            tag[1]: OpenPanel(
                float(every), *(read_attribute(tag[0], "query"), read_attribute(tag[0], "version").split())
            )
            for tag in SECTION.finditer(html)
            if (every := read_attribute(tag[0], "every"))
        }
        if lines := LINES.search(html):
            self._follow_log(lines)

    def _follow_log(self, lines):
        self.panels["log-tail"] = OpenPanel(1 if "data-live" in lines[0] else 5, f"after={lines[1]}")

    def poll(self, names=None):
        """Poll once, for these panels or for all, and return the answer."""
        panels = {name: self.panels[name] for name in (self.panels if names is None else names)}
        asked = [[name, one.query, *one.version[: 2 + one.has_changed]] for name, one in panels.items()]
        header = json.dumps([self.rights, *asked], separators=(",", ":"))
        self.response = self.get(self.path, headers={"HX-Request": "true", "Towpath-Live": header})
        assert self.response.status_code in (200, 204), f"A poll was answered {self.response.status_code}."
        answer = json.loads(self.response.text or "{}")
        for name, panel in panels.items():
            self._update(name, panel, answer.get("panels", {}).get(name, {}))
        return answer

    def _update(self, name, panel, news):
        panel.has_changed = bool(news)
        if "patches" not in news:
            return
        panel.version, first = news["version"].split(), news["patches"][0]
        if (tag := SECTION.match(first)) and tag[1] == name:
            panel.every = float(read_attribute(tag[0], "every") or "inf")
        if name == "log-tail" and (lines := LINES.search(first)) and panel.query != f"after={lines[1]}":
            self._follow_log(lines)

    def catch_up(self):
        """Poll as often as the script would at once, and return the HTML that was sent."""
        news = list(self.poll().get("panels", {}).values())
        if any("changed" in one for one in news):
            news += self.poll().get("panels", {}).values()
        return "".join(patch for one in news for patch in one.get("patches", ()))


def forget_renderings():
    """Rows get the same ids in each test, so one test's renderings could pass for the next one's."""
    renderings.renderings, pace.pace = renderings.Renderings(), pace.Pace()
    fragments.clear()
