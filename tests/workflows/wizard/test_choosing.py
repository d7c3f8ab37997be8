import psycopg
import pytest
import yaml

from tests.support.cast import connect
from tests.support.pages import client_for
from tests.workflows.wizard.test_taken_targets import draft, list_targets, press_next

pytestmark = pytest.mark.usefixtures("answered")


@pytest.fixture
def client(editor, shop, warehouse):
    shop.query("CREATE TABLE lines (id INTEGER PRIMARY KEY)")
    return client_for(editor)


def choose(client, *names, connection="shop"):
    client.post("/t/acme/new/", {"connection": connection})
    client.post("/t/acme/new/choose/", {"search": "", "chosen": names, "go": "next"})
    return client.post("/t/acme/new/preview/", {"go": "next"}, follow=True)


def read_answers(page):
    return [page.context["form"][name].value() for name in ("name", "schedule", "max_error_percent")]


def test_answers_stay_only_while_they_are_about_the_same_tables(client):
    abandoned = choose(client, "orders")
    press_next(client, abandoned, schedule="1h", max_error_percent="50")
    assert read_answers(choose(client, "orders", "lines")) == ["shop", "1h", "50"]

    choose(client, "orders")
    assert read_answers(choose(client, "lines")) == ["lines", None, 0]

    stale = {"subject": abandoned.context["subject"], "name": "stale", "go": "next"}
    page = client.post("/t/acme/new/load/", stale, follow=True)
    assert ("another source" in page.text, read_answers(page)) == (True, ["lines", None, 0])
    assert "Start over" in client.get("/t/acme/new/").text
    assert "Start over" not in client.post("/t/acme/new/", {"go": "restart"}, follow=True).text


def test_a_view_that_cannot_be_read_is_left_out(acme, editor, warehouse, postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as database:
        database.execute("CREATE TABLE t (id int); CREATE MATERIALIZED VIEW empty AS TABLE t WITH NO DATA")
    connect(acme, "pg", postgres_url)
    client, view, table = client_for(editor), {"name": "public.empty"}, {"name": "public.t"}

    page = choose(client, "public.empty", "public.t", connection="pg")
    review = press_next(client, page, connection="warehouse")
    found = draft(editor, view, table, connection="pg")

    assert "<b>public.empty</b> is left out" in review.text
    assert found["definition"] == review.context["definition"]
    assert (list_targets(found["definition"]), "public.empty" in found["definition"]) == (["t"], True)
    assert "populated" in found["unreadable"][0]["problem"]
    for refused in ([view], [table, {"name": "mistyped"}]):
        assert "definition" not in draft(editor, *refused, connection="pg")
    assert 'value="public.empty" checked' in client.get("/t/acme/new/choose/").text
    warehouse.query("CREATE TABLE empty (id)")
    assert list_targets(
        draft(editor, {"name": "empty"}, connection="warehouse", into="pg")["definition"]
    ) == ["empty_2"]


def test_a_table_is_not_left_out_for_an_error_that_may_pass(acme, editor, warehouse, postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as database:
        conflict = "BEGIN RAISE serialization_failure; END"  # as a standby does when it must catch up
        database.execute(f"CREATE FUNCTION f() RETURNS int LANGUAGE plpgsql AS '{conflict}'")
        database.execute("CREATE VIEW busy AS SELECT f(); CREATE TABLE t (id int)")
    connect(acme, "pg", postgres_url)

    assert "sources.busy" in draft(editor, {"name": "busy"}, {"name": "t"}, connection="pg")["detail"]


def test_a_file_is_left_out_only_on_request(client, inbox):
    (inbox / "good.csv").write_text("id\n1\n")
    (inbox / "bad.csv").write_text("day\n03/04/2024\n")
    assert "Leave it out" in choose(client, "good.csv", "bad.csv", connection="inbox").text

    page = client.post("/t/acme/new/preview/?of=bad.csv", {"go": "leave_out"}, follow=True)

    review = press_next(client, page, connection="warehouse")
    assert [step["id"] for step in yaml.safe_load(review.context["definition"])["steps"]] == ["good"]
