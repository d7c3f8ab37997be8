"""The system's Chromium, driven by Playwright."""

from urllib.parse import urlsplit

import pytest
from django.db import connections

from tests.support.open_page import forget_renderings
from tests.support.programs import find_program

NO_BACKGROUND_TRAFFIC = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import expect, sync_playwright

    # The first loads a page for half the CPU time.
    chromium = find_program("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
    expect.set_options(timeout=30_000)
    # Playwright leaves an event loop marked as running. Django then refuses queries unless told otherwise,
    # and keeps a second set of connections, so each set is closed before the other takes over.
    connections.close_all()
    with pytest.MonkeyPatch.context() as patch, sync_playwright() as playwright:
        patch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "true")
        # With hinting, the shell would space letters otherwise than a user's browser does.
        arguments = [*NO_BACKGROUND_TRAFFIC, "--font-render-hinting=none"]
        yield playwright.chromium.launch(executable_path=chromium, args=arguments)
        connections.close_all()


@pytest.fixture
def page_problems():
    """What went wrong in the browser. A test that expects an error, such as a 404, checks and clears it."""
    return []


@pytest.fixture
def page(browser, page_problems):
    """A fresh tab. An error in its console, or a request that leaves the site, fails the test."""

    def note_error(message):
        if message.type == "error":
            page_problems.append(f"{message.text} ({message.location['url']})")

    def note_request(request):
        # The browser resolves no other host. Routing would refuse them too, but switches its cache off.
        if urlsplit(request.url).hostname not in ("localhost", "127.0.0.1", None):
            page_problems.append(f"A request left the site: {request.url}")

    forget_renderings()
    # Without a graphics card, a running step's spinner would keep a core busy.
    with browser.new_context(viewport={"width": 1440, "height": 900}, reduced_motion="reduce") as context:
        context.on("console", note_error)
        context.on("weberror", lambda error: page_problems.append(str(error.error)))
        context.on("request", note_request)
        yield context.new_page()
    assert not page_problems, "\n".join(page_problems)
