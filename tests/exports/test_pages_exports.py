import pytest
from playwright.sync_api import expect

from apps.exports.models import Export
from tests.exports.test_exports import read_sheet
from tests.support.pages import add_run, add_workflow, sign_in


@pytest.mark.usefixtures("warehouse")
@pytest.mark.both_stacks
def test_the_one_row_shown_becomes_an_excel_file(
    page, live_server, start_worker, start_scheduler, acme, viewer
):
    orders = add_workflow(acme, "orders")
    failed, _ = add_run(orders, "failed"), add_run(orders)
    sign_in(page, f"{live_server.url}/t/acme/runs/?status=failed", viewer)

    page.get_by_role("button", name="Export").click()
    page.get_by_role("button", name="Export 1 row").click()
    expect(page.locator("#export")).to_contain_text("Waiting for the export worker")
    # The worker finds the export taken by another, which then dies. Only the scheduler can tell it so.
    Export.objects.update(state="writing", attempt=1)
    start_worker("--concurrency", 1)
    start_scheduler()
    Export.objects.update(held_until="2020-01-01T00:00Z")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()

    header, row = read_sheet(download.value.path().read_bytes())
    assert download.value.suggested_filename.endswith(".xlsx")
    assert header[:4] == ["Job ID", "Workflow Name", "Start Date (UTC)", "Status"]
    assert (row[0], row[1], row[3]) == (failed.pk, "orders", "Failed")
