"""Screenshots of the walk, and contact sheets of them, in the folder that TOWPATH_SCREENSHOTS names."""

import os
import re
from collections import defaultdict
from html import escape
from pathlib import Path

from tests.support.layout import PHONE, set_theme

SHEET = """<!DOCTYPE html><style>
    body { display: grid; grid-template-columns: repeat(%d, minmax(0, 1fr)); gap: 10px; background: #888 }
    figure { max-height: %dpx; margin: 0; overflow: hidden }
    figcaption { height: 2.4em; overflow: hidden; overflow-wrap: anywhere; font: 13px/1.2 sans-serif }
    img { width: 100%% }
</style>"""
SHAPES = {"phone": (6, 2), "desktop": (2, 3)}  # a sheet's columns and rows


class Pictures:
    def __init__(self, page, name):
        folder = os.environ.get("TOWPATH_SCREENSHOTS")
        self.page, self.name, self.folder = page, name, folder and Path(folder).resolve()
        self.taken = defaultdict(list)

    def take(self, title, *, whole=True):
        """Take one in each theme, at the page's present size."""
        if not self.folder:
            return
        for theme in "dark", "light":
            set_theme(self.page, theme)
            look = f"{'phone' if self.page.viewport_size == PHONE else 'desktop'}-{theme}"
            taken, words = self.taken[look], re.sub(r"\W+", "-", title).strip("-")[:120]
            path = self.folder / look / f"{self.name}-{len(taken) + 1:02}-{words}.png"
            self.page.screenshot(path=path, full_page=whole)
            taken.append((title, path))

    def join(self, browser):
        """Write the contact sheets, which show the top of each page."""
        if not self.taken:
            return
        with browser.new_context(viewport={"width": 2000, "height": 500}) as context:
            page, source = context.new_page(), self.folder / f"{self.name}.html"
            for look, taken in self.taken.items():
                columns, rows = SHAPES[look.partition("-")[0]]
                count = columns * rows
                for start in range(0, len(taken), count):
                    figures = "".join(
                        f"<figure><figcaption>{escape(title)}</figcaption><img src={path.as_uri()}></figure>"
                        for title, path in taken[start : start + count]
                    )
                    source.write_text(SHEET % (columns, 2000 // rows) + figures)
                    page.goto(source.as_uri())
                    sheet = self.folder / f"{look}-{self.name}-{start // count + 1}.png"
                    page.screenshot(path=sheet, full_page=True)
            source.unlink()
