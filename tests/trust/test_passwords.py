"""A stored password goes only to its own server, and no connection leads to the portal's servers."""

import sys
from base64 import b64encode

import pytest

from apps.connections.endpoints import load_endpoints
from apps.connections.services import add_allowance, add_connection, change_connection
from apps.core.errors import Invalid
from apps.engine import guard
from apps.engine.errors import StepError
from apps.engine.programs.catalog import load_programs
from apps.permissions.members import command_line_member
from apps.runs.models import Run
from tests.engine.steps.test_http import serve  # noqa: F401
from tests.support.api import make_client
from tests.support.cast import connect
from tests.support.pages import client_for
from tests.support.running import read_log


def allow_loopback(tenant):
    add_allowance(member=command_line_member(tenant), kind="network", value="127.0.0.1/32")


@pytest.fixture
def service(server, acme, serve):  # noqa: F811
    """A web service, for which a site admin gave acme a connection with a password."""
    web = serve()
    web.connection = connect(acme, "service", web.url.replace("//", f"//acme:{server.secret}@"))
    return web


def test_no_page_or_answer_shows_it(server, service, editor):
    pages = client_for(editor)
    shown = [pages.get(f"/t/acme/connections/{tail}") for tail in ("", f"{service.connection.pk}/change/")]

    for response in *shown, make_client(editor).get("/api/v1/connections/"):
        assert "service" in response.text and server.secret not in response.text


def test_it_is_masked_where_its_server_echoes_it(server, service, attempt):
    encoded = b64encode(f"acme:{server.secret}".encode()).decode()
    service.reply = (400, {}, f"Wrong: {server.secret} {encoded}".encode())

    assert attempt({"http": {"connection": "service"}}) == "http_status"
    assert "Wrong: *** ***" in read_log(Run.objects.get())


def test_neither_it_nor_the_trust_follows_a_redirect_or_a_path(acme, service, serve, attempt):  # noqa: F811
    other = serve()
    service.reply = (307, {"Location": other.url}, b"")

    assert attempt({"http": {"connection": "service"}}) == "address_refused"
    assert attempt({"http": {"url": other.url}}) == "address_refused"
    assert attempt({"http": {"connection": "service", "path": other.url}}) == "bad_url"
    assert not other.seen
    allow_loopback(acme)
    assert (
        attempt({"http": {"connection": "service", "path": f"@127.0.0.1:{other.server_port}"}}) == "success"
    )
    assert "Authorization" in service.seen[-1].headers
    assert ["Authorization" in one.headers for one in other.seen] == [False]


def test_any_change_to_the_address_needs_it_again(acme, service, editor):
    allow_loopback(acme)
    url = service.connection.display_url

    for changed in f"{url}?header=X-Echo", f"{url}echo", url.replace("acme@", ""), f"{url}?port=1":
        with pytest.raises(Invalid, match="password again"):
            change_connection(member=editor, connection=service.connection, url=changed)


def test_a_command_gets_nothing_of_the_workers_and_cannot_print_it(
    server, service, attempt, settings, monkeypatch
):
    monkeypatch.setenv("SECRET_KEY", server.secret)
    file = server.private / "programs.toml"
    file.write_text(f'[commands.show]\nrun = ["{sys.executable}", "-c", "import os; print(os.environ)"]\n')
    settings.TOWPATH_PROGRAMS = load_programs(file)

    assert attempt({"command": {"name": "show", "connection": "service"}}) == "success"
    log = read_log(Run.objects.get())
    assert "'TOWPATH_CONNECTION_PASSWORD': '***'" in log
    assert "SECRET_KEY" not in log and "DATABASE_URL" not in log


def test_a_postgresql_portal_is_refused_however_it_is_written(acme, editor, settings):
    """Only the guard is asked, so no connection is opened."""
    allow_loopback(acme)
    add_connection(member=editor, name="earlier", url="postgresql://a@127.0.0.1:6543/portal")
    settings.TOWPATH_PORTAL_URLS = ["postgres://towpath@127.0.0.1:6543/portal", "redis://127.0.0.1:6544/0"]

    for place in "127.0.0.1:6543/portal", "2130706433:6543/p%6Frtal", "x/portal?host=127.1&port=6543":
        with pytest.raises(Invalid, match="own database"):
            add_connection(member=editor, name="more", url=f"postgresql://a@{place}")
    for option in "dbname=portal", "service=portal", "passfile=/a", "hostaddr=127.0.0.1", "options=-c":
        with pytest.raises(Invalid, match="not allowed"):
            add_connection(member=editor, name="more", url=f"postgresql://a@127.0.0.1:6543/other?{option}")
    with pytest.raises(Invalid, match="own broker"):
        add_connection(member=editor, name="more", url="http://127.0.0.1:6544")
    with pytest.raises(StepError, match="own database"):
        guard.resolve_server(load_endpoints(acme.pk, ["earlier"])["earlier"])
