"""Every page fits a phone, passes axe in both themes, and has menus that a keyboard opens and closes.

The pages come from access_table.py, which holds every address. Each test walks a share of them, and fails if
one of its addresses never showed a page.
"""

import re
from urllib.parse import urlencode, urlsplit

import pytest
from django.contrib.auth.tokens import default_token_generator
from django.template.loader import render_to_string
from django.utils.http import urlsafe_base64_encode

from apps.alerts.models import Incident
from apps.health.causes import list_causes
from apps.ops.tenants.suspension import suspend_tenant
from apps.permissions.invitations import invite
from apps.permissions.members import command_line_member, set_member
from apps.runs.web.run_page import VIEWS
from apps.signin.addresses import send_confirmation
from apps.tenants.models import Tenant
from tests.portal.access_table import CONSOLE, ROOT, TENANT
from tests.portal.test_access import fill, ids  # noqa: F401
from tests.portal.walk.walker import SHARED_MENUS, Walker
from tests.signin.conftest import mail, provider  # noqa: F401
from tests.support.cast import PASSWORD
from tests.support.pages import client_for
from tests.support.running import work_off
from tests.support.sign_in import find_path, make_code

pytestmark = [pytest.mark.usefixtures("answered"), pytest.mark.timeout(600)]

ADDRESSES = {
    prefix + route: body[0] if body else {}
    for prefix, rows in {"/t/acme/": TENANT, "/admin/": CONSOLE, "/": ROOT}.items()
    for method, route, _, *body in rows
    if method == "GET"
}
# An address belongs to the first share that it matches.
SHARES = {
    "runs": r"/t/acme/runs/",
    "workflows": r"/t/acme/(workflows|editor|archive|schedules|new|import-labkey|uploads)/",
    "tenant": r"/t/acme/",
    "console": r"/admin/",
    "sign-in": r"/",
}
NO_PAGE = [
    r".*(\.csv|\.zip|\.json|/download/|/file/|/jsi18n/)|/metrics|/healthz",  # files
    r".*/latest/|/t/acme/workflows/\{workflow\}/undo/|/sign-in/sso/callback/",  # These lead to another page.
    r"/t/acme/members/add/|/admin/(users|types)/.*/delete/",  # always refused
    r"/admin/exports/\{export\}/",  # the tenant's page of that name
]
# These are reached from another page, or need more than an address.
BY_HAND = r".*/(menu|trace|exception|log|search)/|/t/acme/new/.*|/t/acme/(editor/tests|exports)/.*"


def list_share(name):
    return [
        address
        for address in ADDRESSES
        if next(share for share, start in SHARES.items() if re.match(start, address)) == name
        and not any(re.fullmatch(pattern, address) for pattern in NO_PAGE)
    ]


class Walk(Walker):
    def __init__(self, page, origin, share, keys):
        super().__init__(page, origin, share)
        self.share, self.keys = list_share(share), keys

    def sign_in(self, who):
        cookie = client_for(who).cookies["sessionid"]
        self.page.context.add_cookies([{"name": cookie.key, "value": cookie.value, "url": self.origin}])

    def visit_share(self, **instead):
        """Visit each address. `instead` gives better keys for the addresses that end in some words."""
        for address in self.share:
            if not re.fullmatch(BY_HAND, address):
                keys = self.keys | instead.get(address.split("/")[-2], {})
                query = urlencode(fill(ADDRESSES[address], keys))
                self.visit(f"{fill(address, keys)}?{query}".removesuffix("?"))

    def search(self, words):
        self.page.keyboard.press("Control+k")
        self.page.keyboard.type(words)
        self.check_menu(f"Search for {words}", "#tp-search")

    def finish(self):
        self.pictures.join(self.page.context.browser)
        missed = [
            one for one in self.share if self.resolver.resolve(fill(one, self.keys)).route not in self.routes
        ]
        for address in missed:
            self.faults[f"Walk {address}, or say in NO_PAGE that it shows no page."] = [address]
        if self.faults:
            pytest.fail(self.report(), pytrace=False)


@pytest.fixture
def begin(request, page, live_server, full_site):
    """Start the walk of a share, signed in. The addresses name the rows of `full_site` where it has any."""
    failed = full_site.runs["failed"]
    table = failed.workflow.table_uses.filter(name__contains="cost_centre").first()
    keys = request.getfixturevalue("ids") | {
        "workflow": failed.workflow.name,
        "workflow_id": failed.workflow_id,
        "run": failed.pk,
        "node": failed.nodes.get(status="failed").pk,
        "backfill": full_site.backfill.pk,
        "table": table.identity,
        "incident": Incident.objects.filter(run=failed).first().pk,
    }

    def begin(share, who):
        walk = Walk(page, live_server.url, share, keys)
        walk.sign_in(who)
        return walk

    return begin


def test_runs(begin, page, full_site, tenant_admin):
    walk, runs = begin("runs", tenant_admin), full_site.runs
    walk.menus = walk.menus | SHARED_MENUS
    chosen = {"stop": "running", "undo": "undoable", "repair": "verified"}
    walk.visit_share(**{verb: {"run": runs[name].pk} for verb, name in chosen.items()})

    page.goto(f"{walk.origin}/t/acme/runs/?status=failed&q=supplier")
    page.get_by_role("checkbox", name="Select").last.check()
    walk.check("filtered, with a selection")
    shown = {
        "failed": ["errors", "diagram", "flat", "hierarchy", "files", "timeline&runs=1"],
        "nested": ["timeline", "diagram", "hierarchy", "errors"],
        "running": ["timeline", "tasks"],
        "external": ["timeline", "flat"],
        "replicated": ["tables"],
        "verified": ["verification"],
        "warning": ["errors"],
        "undone": ["timeline"],
        "queued": ["timeline"],
    }
    assert set(VIEWS) <= {view for views in shown.values() for view in views}
    for name, views in shown.items():
        for view in views:
            walk.visit(f"/t/acme/runs/{runs[name].pk}/?view={view}")
    with page.expect_response(re.compile("/log/")):
        page.get_by_label("Search the log").fill("load")
    walk.finish()


def test_workflows(begin, page, tenant_admin, monkeypatch):
    walk = begin("workflows", tenant_admin)
    walk.visit_share(
        run={"workflow": "regional-report"},
        backfill={"workflow": "daily"},
        verify={"workflow": "orders"},
        load={"workflow": "prices"},  # the watermark of its step `load`
        restore={"workflow": "discontinued-regional-report"},
        **{verb: {"workflow": "orders"} for verb in ("range", "reset", "truncate")},
    )
    for name in "daily", "nightly", "dbt-marts", "prices":
        walk.visit(f"/t/acme/workflows/{name}/")
    page.goto(f"{walk.origin}/t/acme/workflows/orders/edit/")
    page.get_by_role("button", name="Test run").click()
    page.locator(".tp-editor-test").wait_for()
    work_off()
    page.get_by_text("was rolled back").wait_for()
    walk.check("after a test run")
    page.get_by_label("Definition").fill("name: orders\nsteps:\n  - id: load\n    copi: {}\n")
    walk.press("Save", "with problems")

    walk.visit("/t/acme/new/connection/")
    walk.visit("/t/acme/new/")
    for source, choose in ("customer-relations", "customer_delivery"), ("inbox", "2024-03-03.csv"):
        page.goto(f"{walk.origin}/t/acme/new/")
        page.locator(f"[name=connection][value={source}]").check()
        walk.press("Next", source)
        page.get_by_role("checkbox", name=choose).last.check()
        for _ in "preview", "load":
            walk.press("Next", source)
    page.get_by_label("Load into").select_option("warehouse")
    walk.press("Next", "inbox")
    page.goto(f"{walk.origin}/t/acme/new/")
    page.locator("[name=connection][value=customer-relations]").check()
    page.get_by_role("button", name="Next").click()
    walk.press("Replicate this database", "replicate")
    walk.press("Next", "replicate")
    page.get_by_label("Load into").select_option("warehouse")
    walk.press("Next", "replicate")

    # No worker answers, and the page is kept from asking again.
    monkeypatch.setattr("apps.execution.worker.queue.wake_for_request", lambda agent: None)
    monkeypatch.setattr("apps.portal.web.middleware.rpc.PAGE_WAIT_SECONDS", 0)
    page.add_init_script("window.fetch = () => new Promise(() => {})")
    assert page.goto(f"{walk.origin}/t/acme/new/tables/").status == 202
    walk.check("waiting for a worker")
    walk.finish()


def test_the_rest_of_a_tenants_site(begin, page, tenant_admin, operator):
    walk = begin("tenant", tenant_admin)
    walk.visit_share()

    page.goto(f"{walk.origin}/t/acme/connections/add/")
    walk.press("Save", "with errors")
    page.goto(f"{walk.origin}/t/acme/tokens/add/")
    page.get_by_label("Name").fill("nightly-deployment-pipeline")
    walk.press("Save", "a new token")
    page.goto(f"{walk.origin}/t/acme/members/invite/")
    page.get_by_label("Email").fill("night-shift@rotterdam-depot.example.com")
    walk.press("Invite", "invited")
    page.goto(f"{walk.origin}/t/acme/")
    walk.press("Page Admin Mode", "arranging")
    walk.search("supplier")
    walk.sign_in(operator)
    walk.visit(fill("/t/acme/exports/{export}/", walk.keys))
    walk.finish()


def test_the_console(begin, page, site_admin):
    walk = begin("console", site_admin)
    walk.visit_share()

    walk.search("king")
    cause = list_causes()[0].id
    for path in f"/admin/causes/{cause}/", f"/admin/causes/{cause}/restart/":
        walk.visit(path)
    page.goto(f"{walk.origin}/admin/provision/")
    page.locator("textarea").first.fill("tenants:\n  heron-quay: {name: Heron Quay Marina and Chandlery}\n")
    page.get_by_role("button", name="Show the difference").click()
    page.get_by_role("button", name="Apply").wait_for()
    walk.check("the difference")
    page.goto(f"{walk.origin}/admin/agents/far/tokens/")
    walk.press("Make a token", "a new token")
    other = Tenant.objects.get(slug="kingfisher")
    suspend_tenant(tenant=other)
    for path in "/t/kingfisher/", f"/admin/tenants/{other.pk}/resume/":
        walk.visit(path)
    walk.finish()


@pytest.mark.usefixtures("provider")
def test_signing_in_and_errors(request, page, live_server, tenant_admin, globex):
    outbox = request.getfixturevalue("mail")
    walk, user = Walk(page, live_server.url, "sign-in", {}), tenant_admin.user
    token = default_token_generator.make_token(user)
    link = f"/password/reset/{urlsafe_base64_encode(b'%d' % user.pk)}/{token}/"
    invitation = invite(member=tenant_admin, email="night-shift@rotterdam-depot.example.com", role="viewer")
    for path in (
        "/sign-in/switched-off/",
        "/sign-in/cancelled/",
        "/password/reset/",
        link,
        urlsplit(invitation.link).path,
    ):
        walk.visit(path)
    walk.visit("/sign-in/sso/start/")
    page.goto(f"{walk.origin}/api/")
    page.get_by_text("Start a run", exact=True).click()
    page.get_by_text("Idempotency-Key").first.wait_for()
    walk.check()
    for name in "400", "403", "403_csrf", "404", "429", "500":
        answer = {"body": render_to_string(f"{name}.html"), "content_type": "text/html"}
        page.route("**/error", lambda route, _, answer=answer: route.fulfill(**answer), times=1)
        page.goto(f"{walk.origin}/error")
        walk.check(name)

    walk.visit("/sign-in/")
    page.get_by_label("Username").fill(user.username)
    page.get_by_label("Password").fill("wrong")
    walk.press("Sign in", "refused")
    set_member(member=command_line_member(globex), user=user, role="viewer")
    walk.sign_in(user)
    for path in "/", "/password/", "/two-step/", "/two-step/on/":
        walk.visit(path)
    page.get_by_label("Password").fill(PASSWORD)
    walk.press("Confirm", "")
    page.get_by_label("Code").fill(make_code(page.locator("#key").text_content()))
    walk.press("Turn on", "")
    for path in "/two-step/", "/two-step/off/", "/two-step/codes/new/", "/confirm/code/", "/email/":
        walk.visit(path)
    send_confirmation(user=user, email="night-shift@rotterdam-depot.example.com")
    walk.visit(find_path(outbox[-1]))
    page.context.clear_cookies()
    page.goto(f"{walk.origin}/sign-in/")
    page.get_by_label("Username").fill(user.username)
    page.get_by_label("Password").fill(PASSWORD)
    walk.press("Sign in", "")
    walk.finish()
