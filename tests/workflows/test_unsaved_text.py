import pytest
from django.contrib.sessions.models import Session
from playwright.sync_api import expect

from apps.permissions.members import command_line_member
from apps.workflows.services import apply_workflow
from tests.support.cast import PASSWORD, apply, reload
from tests.support.pages import client_for, sign_in
from tests.workflows.test_confirmations import read_hidden

EDITOR = "/t/acme/workflows/orders/edit/"
MINE = "description: An hour's work\n"


def save_as_colleague(workflow, source):
    apply_workflow(member=command_line_member(workflow.tenant), source=source, workflow=workflow)


def sign_in_again(page):
    page.locator("[name=login]").fill("editor")
    page.locator("[name=password]").fill(PASSWORD)
    page.keyboard.press("Enter")


def test_the_text_survives_an_expired_sign_in(page, live_server, editor, orders):
    source = orders.version.source
    sign_in(page, live_server.url + EDITOR, editor)
    text, save = (
        page.get_by_label("Definition", exact=True),
        page.get_by_role("button", name="Save", exact=True),
    )
    text.fill(source + MINE)
    # Save is pressed before a poll has noticed.
    page.evaluate("void Object.defineProperty(document, 'hidden', {value: true})")
    Session.objects.all().delete()
    save_as_colleague(orders, source.replace("name: orders", "name: sales"))

    save.click()
    sign_in_again(page)

    expect(page.get_by_text("the text that you tried to save")).to_be_visible()
    expect(text).to_have_value(source + MINE)
    save.click()
    page.get_by_role("button", name="Save over v2").click()
    expect(page.get_by_text("saved as v3")).to_be_visible()
    expect(page.get_by_text("the text that you tried to save")).to_be_hidden()

    # As signing in again in another tab does.
    page.context.add_cookies([{"name": "csrftoken", "value": "a" * 32, "url": live_server.url}])
    text.fill(source)
    save.click()
    expect(page.get_by_text("saved as v4")).to_be_visible()


@pytest.mark.parametrize("is_name_taken", [False, True])
def test_the_text_survives_a_rename(acme, editor, orders, is_name_taken):
    client, source = client_for(editor), orders.version.source
    opened = read_hidden(client.get(EDITOR))
    save_as_colleague(orders, source.replace("name: orders", "name: sales"))
    newcomer = apply(acme, source) if is_name_taken else None

    response = client.post(EDITOR, opened | {"source": source + MINE})

    assert (response.context["source"], response.context["conflict"].newest.number) == (source + MINE, 2)
    assert not newcomer or reload(newcomer).version.source == source


@pytest.mark.parametrize(("lost", "status"), [("edit", 403), ("view", 404)])
def test_the_text_survives_a_move_out_of_reach(editor, orders, lost, status):
    client, source = client_for(editor), orders.version.source
    opened = read_hidden(client.get(EDITOR))
    editor.role.grants.filter(type="export", action=lost).delete()
    save_as_colleague(orders, source + "type: export\n")

    response = client.post(EDITOR, opened | {"source": source + "description: Mine"})

    assert (response.status_code, "description: Mine" in response.text) == (status, True)
