import pytest

from apps.core.errors import Refused
from apps.workflows.models import Workflow
from apps.workflows.web.wizard.drafts import Draft, create_workflow, suggest_load
from tests.support.cast import PRICES, reload
from tests.support.pages import client_for


def test_an_existing_workflow_is_never_overwritten(editor, prices):
    before = prices.version.source
    with pytest.raises(Refused, match="already a workflow"):
        create_workflow(member=editor, source=before.replace("replace", "append"))
    assert reload(prices).version.source == before


def test_a_time_of_creation_is_not_suggested_as_a_cursor():
    columns = [{"name": "id", "kind": "integer"}, {"name": "created_at", "kind": "timestamp"}]
    assert suggest_load(Draft(), {"columns": columns, "keys": [["id"]]})["cursor"] == ""


def test_replacing_a_table_that_exists_needs_agreement(answered, editor, inbox, warehouse):
    (inbox / "prices.csv").write_text(PRICES)
    warehouse.query("CREATE TABLE Prices (sku)")
    client = client_for(editor)
    client.post("/t/acme/new/", {"connection": "inbox"})
    client.post("/t/acme/new/choose/", {"search": "", "chosen": "prices.csv"})
    client.post("/t/acme/new/preview/", {"go": "next"})
    client.post("/t/acme/new/load/", {"go": "next", "connection": "warehouse"})
    shown = client.get("/t/acme/new/review/").context
    save = {"go": "save", "source": shown["definition"], "taken": shown["taken_digest"]}

    assert "Agree that" in client.post("/t/acme/new/review/", save).text
    assert not Workflow.objects.exists()
    client.post("/t/acme/new/review/", save | {"agreed": "on"})
    assert Workflow.objects.get().version.source == save["source"]
