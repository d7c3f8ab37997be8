from playwright.sync_api import expect

from tests.support.api import make_client
from tests.support.cast import apply, reload
from tests.support.pages import sign_in
from tests.support.running import run_now, work_off


def test_editing_with_a_conflicting_save(page, live_server, acme, editor, orders):
    source = orders.version.source
    run_now(orders)
    sign_in(page, f"{live_server.url}/t/acme/workflows/orders/edit/", editor)
    text = page.get_by_label("Definition", exact=True)

    text.fill(source.replace("shop", "shpo"))
    expect(page.get_by_label("Problems")).to_contain_text("Line 5: There is no connection `shpo`")
    expect(page.locator("#editor-lines .tp-bad .tp-yaml-key").first).to_have_text("from")
    text.fill(source.replace("orders, mode", "moved, mode").replace("name: orders", "name: sales"))
    expect(page.get_by_label("Steps of sales")).to_contain_text("load")
    with page.expect_event("dialog") as leaving:
        page.once("dialog", lambda dialog: dialog.dismiss())
        page.evaluate("setTimeout(() => location.reload())")
    assert leaving.value.type == "beforeunload"

    apply(acme, source + "description: Theirs\n")
    page.get_by_role("button", name="Save", exact=True).click()
    expect(page.get_by_role("alert")).to_contain_text("-description: Theirs")
    assert reload(orders).version.number == 2
    page.get_by_role("button", name="Save over v2").click()
    page.get_by_role("button", name="Keep the watermark").click()
    expect(page.get_by_text("sales is saved as v3.")).to_be_visible()

    page.get_by_role("link", name="Versions").click()
    expect(page.get_by_label("v3")).to_contain_text("+name: sales")
    page.go_back()
    draft = text.input_value().replace("{column: id}", "{column: nothing}")
    text.fill(draft)
    page.get_by_role("button", name="Test run").click()
    expect(page.locator(".tp-editor-test")).to_contain_text("Queued")
    work_off()
    expect(page.locator(".tp-editor-test")).to_contain_text("nothing")
    assert (text.input_value(), reload(orders).version.number) == (draft, 3)


def test_the_api_overwrites_only_what_the_caller_has_seen(editor, prices):
    api, mine = make_client(editor), prices.version.source.replace("replace", "append")

    def post(path="", **body):
        return api.post(f"/api/v1/workflows/{path}", body, format="json")

    blind = post(definition=mine)
    assert blind.status_code == 409
    assert "+      to: {connection: warehouse, table: prices, mode: append}" in blind.json()["detail"]
    assert post(definition=mine, base_version=1).json()["version"] == 2
    assert post(definition=mine + "# more", base_version=1).status_code == 409
    assert post("prices/revert/", version=1).json()["definition"] == prices.version.source
    versions = api.get("/api/v1/workflows/prices/versions/").json()["results"]
    assert [one["number"] for one in versions] == [3, 2, 1]
    [newest] = api.get("/api/v1/workflows/prices/versions/?limit=1").json()["results"]
    assert newest["difference"].startswith("--- v2\n+++ v3")

    assert post("prices/archive/").json()["archived_at"]
    assert (api.get("/api/v1/workflows/").json()["results"], post("prices/run/").status_code) == ([], 409)
    assert post("prices/restore/").json()["archived_at"] is None
