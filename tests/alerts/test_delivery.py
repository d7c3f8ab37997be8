import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from django.utils import timezone

from apps.alerts import delivery as sending
from apps.alerts import tasks
from apps.alerts.models import Channel, Delivery, Mute
from apps.alerts.services import mute, save_channel, save_rule, send_test
from apps.connections.models import Allowance
from apps.core.errors import Refused
from apps.permissions.models import AuditEvent
from tests.alerts.conftest import end, tick
from tests.support.api import make_client
from tests.support.cast import apply, connect
from tests.support.mail import serve_mail
from tests.support.pages import client_for


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.bodies.append(json.loads(body or "null"))
        self.send_response(self.server.status)
        self.end_headers()

    def do_GET(self):
        self.do_POST()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hook():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.status = [], 200
        server.url = f"http://127.0.0.1:{server.server_port}/hush-hush"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def subscribe(tenant_admin, acme, hook):
    Allowance.objects.create(tenant=acme, kind="network", value="127.0.0.1/32")

    def add(medium="webhook", **rule):
        channel = save_channel(actor=tenant_admin, name=medium, medium=medium, url=hook.url)
        save_rule(actor=tenant_admin, channel=channel, **rule)
        return channel

    return add


def deliver(*, early=False):
    if early:
        Delivery.objects.filter(state="pending").update(due_at=timezone.now())
    sending.send_due()


def list_events(hook):
    return [[one["event"] for one in body["events"]] for body in hook.bodies]


def test_an_incident_is_sent_once_and_again_on_recovery_with_no_row_value(prices, subscribe, hook, wakeups):
    subscribe().rules.create(kinds=["failed"])  # Both rules match.
    for status in "failed", "failed", "success", "success":
        end(prices, status, error="'Ana Smith' is not a number", error_code="bad_row")
        tick()
        deliver()
        deliver()
    assert list_events(hook) == [["opened"], ["recovered"]]
    assert "Ana Smith" not in str(hook.bodies)
    assert set(wakeups) == {(tasks.send_alerts.name, "settle.default")}


@pytest.mark.parametrize("rule", [{"kinds": ["late"]}, {"types": ["warehouse"]}])
def test_a_rule_passes_only_its_kinds_and_types(prices, subscribe, rule):
    subscribe(**rule)
    end(prices, "failed")
    assert not Delivery.objects.exists()


def test_names_stay_text_in_slack_and_teams(prices, subscribe, hook):
    subscribe("slack"), subscribe("teams")
    end(prices, "failed", error_step="<!channel> *[a](b)*")
    deliver()
    slack, teams = sorted(hook.bodies, key=lambda body: "attachments" in body)
    assert "&lt;!channel&gt;" in slack["text"]
    assert slack["mrkdwn"] is False
    [text] = teams["attachments"][0]["content"]["body"][1]["inlines"]
    assert (text["type"], "*[a](b)*" in text["text"]) == ("TextRun", True)


def test_a_failed_delivery_shows_is_retried_and_is_not_overtaken(prices, subscribe, hook, tenant_admin):
    subscribe()
    hook.status = 503
    end(prices, "failed")
    deliver()
    end(prices)
    deliver()
    assert len(hook.bodies) == 1
    for page in "", "alerts/", "channels/":
        assert "answered 503" in client_for(tenant_admin).get(f"/t/acme/{page}").text
    hook.status = 200
    deliver(early=True)
    deliver()
    assert list_events(hook) == [["opened"], ["opened"], ["recovered"]]


def test_delivery_is_given_up_in_the_end(prices, subscribe, hook):
    subscribe()
    hook.status = 500
    end(prices, "failed")
    for _ in range(9):
        deliver(early=True)
    assert (Delivery.objects.get().state, len(hook.bodies)) == ("failed", 7)


def test_the_url_is_a_secret_and_goes_through_the_guard(tenant_admin, hook):
    api, pages = make_client(tenant_admin), client_for(tenant_admin)
    added = api.post("/api/v1/alert-channels/", {"name": "ops", "medium": "slack", "url": hook.url})
    pk = added.json()["id"]
    assert api.put(f"/api/v1/alert-channels/{pk}/", {"name": "b", "medium": "slack"}).status_code == 200
    api.post(f"/api/v1/alert-channels/{pk}/test/")
    deliver()
    [delivery] = api.get("/api/v1/alert-deliveries/").json()["results"]
    assert (delivery["state"], hook.bodies) == ("failed", [])
    assert re.match("The channel's server leads to .* site admin", delivery["error"])
    shown = [pages.get(f"/t/acme/channels/{path}").text for path in ("", f"{pk}/change/")]
    stored = [*Channel.objects.values(), *AuditEvent.objects.values()]
    assert "hush-hush" not in str([added.json(), delivery, shown, stored])


def test_a_site_rule_makes_one_message_of_an_outage(prices, globex, site_admin, outsider, hook, tmp_path):
    connect(globex, "db", f"sqlite:///{tmp_path}/other.db")
    other = apply(globex, "{name: other, steps: [{id: a, sql: {connection: db, run: SELECT 1}}]}")
    for actor in site_admin, outsider:
        save_rule(actor=actor, channel=save_channel(actor=actor, name="a", medium="webhook", url=hook.url))
    for workflow in prices, other:
        end(workflow, "failed")
        deliver()
    assert hook.bodies == []
    deliver(early=True)
    assert [body["subject"] for body in hook.bodies] == ["Alerts in 2 tenants: 2 opened"]
    assert Delivery.objects.get(channel__tenant=globex).subject == "Failed: other in globex"
    console = client_for(site_admin).get("/admin/alerts/?tenant=globex").text
    assert (">other<" in console, ">prices<" in console) == (True, False)
    assert not any(">prices<" in client_for(outsider).get(f"/t/globex/{at}").text for at in ("", "alerts/"))


def test_a_muted_incident_is_sent_only_if_it_outlasts_the_mute(prices, subscribe, operator, hook):
    subscribe()
    pages = client_for(operator)
    pages.post("/t/acme/alerts/mute/", {"workflow": "prices", "hours": 1})
    with pytest.raises(Refused, match="Unmute every kind"):
        mute(member=operator, workflow=prices, hours=0, kind="failed")
    for status in "failed", "success", "failed":
        end(prices, status)
    assert not Delivery.objects.exists()
    assert "Open, muted" in pages.get("/t/acme/alerts/").text
    assert "All alerts" not in pages.get("/t/acme/").text
    Mute.objects.update(until=timezone.now())
    tick()
    deliver()
    assert list_events(hook) == [["opened"]]


def test_email_reaches_a_mail_server(prices, tenant_admin, settings):
    form = {"name": "a", "medium": "email", "recipients": "a@x.test; b@x.test"}
    assert "EMAIL_URL" in client_for(tenant_admin).post("/t/acme/channels/add/", form, follow=True).text
    channel = Channel.objects.get()
    save_rule(actor=tenant_admin, channel=channel)
    send_test(actor=tenant_admin, channel=channel)
    deliver()
    assert "EMAIL_URL" in Delivery.objects.get().error
    with serve_mail(settings) as server:
        end(prices, "failed")
        deliver()
    assert server.mails == [(["a@x.test", "b@x.test"], "[Towpath] Failed: prices in acme")]


@pytest.fixture
def two_recipients(tenant_admin):
    channel = save_channel(actor=tenant_admin, name="a", medium="email", recipients=["a@x.test", "b@x.test"])
    save_rule(actor=tenant_admin, channel=channel)


def test_a_refused_recipient_is_shown(prices, tenant_admin, two_recipients, settings):
    with serve_mail(settings, {"b@x.test": "550 5.1.1 No such <user>"}) as server:
        end(prices, "failed")
        deliver()
        deliver(early=True)

    assert [to for to, _ in server.mails] == [["a@x.test"]]
    [delivery] = make_client(tenant_admin).get("/api/v1/alert-deliveries/").json()["results"]
    assert delivery["state"] == "failed"
    assert (
        delivery["error"]
        == "The mail server refused b@x.test: 550 5.1.1 No such <user>. It was sent to a@x.test."
    )
    for page in "/t/acme/", "/t/acme/channels/":
        assert "refused b@x.test: 550 5.1.1 No such &lt;user&gt;" in client_for(tenant_admin).get(page).text


def test_only_a_deferred_recipient_is_tried_again_and_blocks_no_other(prices, two_recipients, settings):
    with serve_mail(settings, {"b@x.test": "452 Mailbox full"}) as server:
        for status in "failed", "success":
            end(prices, status)
            deliver()
        assert [to for to, _ in server.mails] == [["a@x.test"]] * 2
        server.refusals.clear()
        deliver(early=True)

    assert [to for to, _ in server.mails[2:]] == [["b@x.test"]] * 2
    assert set(Delivery.objects.values_list("state", "error")) == {("sent", "")}


def test_a_new_url_survives_an_error_in_the_form(subscribe, tenant_admin):
    address = f"/t/acme/channels/{subscribe().pk}/change/"
    pages, typed = client_for(tenant_admin), "https://hooks.example.com/new"
    assert "hush-hush" not in pages.get(address).text

    page = pages.post(address, {"name": "", "medium": "webhook", "url": typed})

    assert re.search(rf'<input[^>]* name="url"[^>]* value="{typed}"', page.text)


def test_two_schedulers_ask_for_one_heartbeat(db, settings, hook, wakeups):
    settings.TOWPATH_HEARTBEAT_URL = hook.url
    tick(), tick()
    assert wakeups == [(tasks.send_heartbeat.name, "settle.default")]
    sending.send_heartbeat()
    assert hook.bodies == [None]
