"""Checks each page that a test leads it to, and opens the page's menus and dialogs."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from django.urls import Resolver404, get_resolver

from apps.portal.web.middleware.tenant import get_urlconf
from tests.portal.walk.pictures import Pictures
from tests.support.layout import (
    COLOUR_RULES,
    DESKTOP,
    PHONE,
    find_axe_faults,
    find_layout_faults,
    read_axe,
    resize,
    set_theme,
)

MARKED = "[data-walk-new]"
CONTRAST = ["color-contrast"]
GRID_MENUS = "[data-grid] :is(thead, .tp-tools) [popovertarget]"
# What each kind of button opens. A popover is found by its id.
MENUS = {
    "[data-menu]": "#tp-row-menu:popover-open",
    "[data-details]": "dialog:modal",
    f"[popovertarget]:not([popovertargetaction], {GRID_MENUS})": None,
}
# These are the same wherever they are, so one walk opens them.
SHARED_MENUS = {
    ".tp-menu-button": ".tp-sidebar",
    ".tp-switcher summary": ".tp-switcher",
    ".tp-account summary": ".tp-account",
    "#tp-search-button": "#tp-search",
    GRID_MENUS: None,
}


class Walker:
    def __init__(self, page, origin, name):
        self.page, self.origin, self.pictures = page, origin, Pictures(page, name)
        self.menus = MENUS
        self.faults = {}  # with the pages that have each
        self.routes = set()  # of the addresses that answered
        self.resolver = get_resolver(get_urlconf("acme"))
        page.on("response", self._note_route)
        page.add_init_script(read_axe())
        page.add_init_script(path=Path(__file__).with_suffix(".js"))
        page.set_viewport_size(PHONE)

    def _note_route(self, response):
        if response.status == 200 and response.url.startswith(self.origin):
            with suppress(Resolver404):
                self.routes.add(self.resolver.resolve(urlsplit(response.url).path).route)

    def visit(self, path):
        status = self.page.goto(self.origin + path).status
        if status == 200 and self.page.title():
            self.check()
        else:
            self._note(path, [f"It has the status {status}, or is no whole page. Reach it by hand."])

    def press(self, button, name):
        with self.page.expect_navigation():
            self.page.get_by_role("button", name=button, exact=True).first.click()
        self.check(name)

    def check(self, name=""):
        """Check the open page at both sizes and in both themes. It is left light, at a phone's size."""
        page = self.page
        name = f"{page.url.removeprefix(self.origin)} {name}".strip()
        page.wait_for_function("walk.isReady()")
        self.pictures.take(name)
        self._open_menus(name)
        page.evaluate("walk.unfold()")
        self._note(name, find_layout_faults(page) + find_axe_faults(page, but=CONTRAST) + self._try_new())
        # A page made only of parts that have been seen on a desktop holds no surprise there.
        if not page.evaluate("walk.fold(), walk.hasNewParts()") and not self.pictures.folder:
            return

        resize(page, DESKTOP)
        self.pictures.take(name)
        faults = find_layout_faults(page)
        if page.evaluate("walk.markDifferences()"):
            faults += find_axe_faults(page, MARKED, but=CONTRAST)
        self._note(name, faults + self._try_new(), "desktop: ")
        self._open_menus(f"{name} (desktop)")
        page.set_viewport_size(PHONE)

    def _try_new(self, within="body"):
        """Try the focus of each new kind of control, and the contrast of each new mix of colours."""
        page = self.page
        faults, has_colours = page.evaluate("(at) => [walk.tryControls(at), walk.markColours(at)]", within)
        if has_colours:
            faults += find_axe_faults(page, MARKED, only=CONTRAST)
            set_theme(page, "dark")
            faults += [f"dark: {fault}" for fault in find_axe_faults(page, MARKED, only=COLOUR_RULES)]
            set_theme(page, "light")
        return faults

    def _open_menus(self, name):
        page = self.page
        while menu := page.evaluate("(menus) => walk.markNextMenu(menus)", self.menus):
            within, title = menu["within"], f"{name}: {menu['name']}"
            page.locator("[data-walk-opener]").press("Enter")
            self.check_menu(title, within)
            page.keyboard.press("Escape")
            if not page.evaluate("walk.hasReturned()"):
                self._note(title, [f"Escape did not close {menu['name']} and return to its button"])

    def check_menu(self, name, within):
        page = self.page
        page.locator(within).wait_for()
        page.wait_for_function("walk.isReady()")
        self.pictures.take(name, whole=False)
        faults = find_layout_faults(page, within) + find_axe_faults(page, within, but=CONTRAST)
        self._note(name, faults + self._try_new(within))

    def _note(self, name, faults, prefix=""):
        for fault in dict.fromkeys(faults):
            self.faults.setdefault(prefix + fault, []).append(name)

    def report(self):
        return "\n".join(
            f"{pages[0]}{f' and {len(pages) - 1} more' * (len(pages) > 1)}: {fault}"
            for fault, pages in self.faults.items()
        )
