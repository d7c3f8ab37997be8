"""Failures group by cause. The messages come from the real connectors."""

import re
import socket
import time
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.engine.connectors.mysql.errors import explain
from apps.engine.endpoints import parse_url
from apps.health.causes import Failure, describe_cause, list_causes
from apps.permissions.provision import create_tenant
from apps.tenants.models import Tenant
from tests.support.cast import apply, connect
from tests.support.pages import add_node, add_run
from tests.support.running import run_now

SQL = "sql: {connection: %s, run: '%s'}"
COPY = "copy: {from: {connection: %s}, to: {connection: lite, table: copied}}"
CHECK = "check: {connection: lite, query: '%s'%s}"


def describe(error, code="sql_error", slug="acme", name="Acme", workflow="orders", step="load"):
    return describe_cause(Failure(1, 0, 1, slug, name, workflow, step, code, error))


@pytest.fixture
def closed_port():
    """Gives ports that refuse connections. They stay bound, so that no other test's server takes one."""
    with ExitStack() as held:

        def reserve():
            holder = held.enter_context(socket.socket())
            holder.bind(("127.0.0.1", 0))
            return holder.getsockname()[1]

        yield reserve


def test_real_failures_group_by_cause_and_by_nothing_else(
    transactional_db, postgres_url, tmp_path, closed_port
):
    for number, (slug, word, host) in enumerate(
        [("acme", "red", "127.0.0.1"), ("big-co", "blue", "localhost")]
    ):
        tenant, folder = create_tenant(slug=slug), tmp_path / word
        (folder / word).mkdir(parents=True)
        (folder / word / "bad.csv").write_text("id,n\n" + "1,2\n" * number + "1,x\n" * (1 + number))
        stranger = re.sub("//.*@.*:", f"//etl_{word}:expired@{host}:", postgres_url)
        for name, url in {
            "warehouse": f"postgresql://{word}:secret@{host}:{closed_port()}/{word}",
            "crm": f"mysql://{word}:secret@{host}:{closed_port()}/{word}",
            "shop": stranger,
            "pg": postgres_url,
            "lite": f"sqlite:///{folder}/{word}.db",
            "lost": f"sqlite:///{folder}/nowhere/{word}.db",
            "inbox": f"file://{folder}",
        }.items():
            connect(tenant, name, url)
        rows = " UNION ALL ".join(["SELECT 1"] * (1 + 2 * number))
        steps = {
            "refused": SQL % ("warehouse", "SELECT 1"),
            "refused-elsewhere": SQL % ("crm", "SELECT 1"),
            "password": SQL % ("shop", "SELECT 1"),
            "no-orders": SQL % ("pg", f"SELECT * FROM {word}.orders"),
            "no-invoices": SQL % ("pg", f"SELECT * FROM {word}.invoices"),
            "no-source": COPY % f"pg, table: {word}.orders",
            "no-shard": SQL % ("lite", f"SELECT * FROM {slug.replace('-', '_')}_sales_2026_0{number}"),
            "no-folder": SQL % ("lost", "SELECT 1"),
            "no-file": COPY % f"inbox, path: {word}/2026/{slug}-orders-2026-0{number + 1}-17.csv",
            "no-other-file": COPY % f"inbox, path: {word}/stock.csv",
            "negative": CHECK % (rows, ", message: A price is negative"),
            "unnamed-check": CHECK % (rows, ""),
            "other-check": CHECK % (rows, ""),
            "rejected": COPY.replace("}}", "}, cast: {n: integer}}") % f"inbox, path: {word}/bad.csv",
        }
        for name, step in steps.items():
            assert run_now(apply(tenant, f"name: {name}\nsteps: [{{id: a, {step}}}]")).status == "failed"

    causes = list_causes()

    grouped = sorted([one.workflow_name for one in cause.failures] for cause in causes)
    assert grouped == sorted([name, name] for name in steps), [cause.title for cause in causes]
    titles = {cause.failures[0].workflow_name: str(cause) for cause in causes}
    assert titles["refused"] == "2 tenants: warehouse refused the connection"
    assert titles["refused-elsewhere"] == "2 tenants: crm refused the connection"
    assert titles["password"] == "2 tenants: shop refused the user or password"
    assert titles["no-orders"] == '2 tenants: PostgreSQL (pg) said: relation "orders" does not exist.'


def from_mysql(number, text):
    error = explain(number, text, parse_url("shop", "mysql://etl@db.example/shop"))
    return error.code, error.message


# Each line is one cause, as two tenants see it.
PAIRS = [
    [from_mysql(1045, f"Access denied for user '{u}'@'{u}.example' (using password: YES)") for u in "ab"],
    [from_mysql(1862, "Your password has expired. To log in you must change it")] * 2,
    [from_mysql(1044, f"Access denied for user '{u}'@'%' to database 'db_{u}'") for u in "ab"],
    [from_mysql(1146, f"Table '{u}.orders' doesn't exist") for u in "ab"],
    [from_mysql(1146, f"Table '{u}.order_lines' doesn't exist") for u in "ab"],
    [from_mysql(2003, f"Can't connect to MySQL server on '{u}.example' (timed out)") for u in "ab"],
    *(
        [("connection_failed", f"Connection shop failed: {text % u}. Check it.") for u in ("eu", "us-2")]
        for text in ('database "%s" does not exist', 'role "%s" is not permitted to log in')
    ),
    [("unknown_host", f"The host {u}.example of connection shop was not found. Check it.") for u in "ab"],
    [("connection_failed", f"No connection could be made to api.{u}.example. Check it.") for u in "ab"],
    [("missing_folder", f"Connection lake leads to no bucket {u}-drop. Check its name.") for u in "ab"],
    [("insufficient_privilege", f"PostgreSQL (dw) said: permission denied for schema {u}.") for u in "ab"],
    [("table_busy", f"Another session holds a lock on {u}.orders.") for u in "ab"],
    [("empty_source", f"No rows came from {u}.sales, so dw_{u}.orders keeps the rows it has.") for u in "ab"],
    [("sql_error", f"It failed on {day}.") for day in ("2026-01-02 03:04:05 CET", "2026-11-30 23:00:00 UTC")],
    *(
        [("http_status", f"{u}.example answered {status}. See the log.") for u in "ab"]
        for status in (401, 503)
    ),
    *([("program_failed", f"export ended with exit code {code}.")] * 2 for code in (1, 137)),
    *([("missing_column", f"Column `address{n}` is missing from {u}/a.csv.") for u in "ab"] for n in (1, 2)),
    *(
        [("missing_file", f"No file in connection in matches {u}/{f}.") for u in "ab"]
        for f in ("a.csv", "b.csv")
    ),
]


def test_other_systems_messages_group_too():
    titles = [{describe(message, code) for code, message in pair} for pair in PAIRS]

    assert [one for one in titles if len(one) > 1] == []
    assert len(set.union(*titles)) == len(PAIRS)


@settings(max_examples=60)
@given(
    slug=st.from_regex(r"q[a-z0-9]{2,6}(-[a-z0-9]{1,4})?", fullmatch=True),
    place=st.from_regex(r"[a-z][a-z0-9_]{0,9}", fullmatch=True),
    day=st.dates(),
    count=st.integers(2, 10**9),
)
def test_what_differs_between_tenants_never_changes_the_cause(slug, place, day, count):
    def describe_all(slug, place, day, count):
        messages = (
            f"No file in connection {slug}-drop matches {place}/{day}/{slug}_orders_{day}.csv. Check it.",
            f"There is no table {place}.orders in connection shop. Check its name.",
            f"{count:,} of the {2 * count:,} rows of {place}.orders ({count % 100}%) are not in the source.",
            f"Connection dw cannot use its file. Cannot open /srv/{place}/{slug}.duckdb: Permission denied.",
        )
        return [describe(one, slug=slug, name=slug.title()) for one in messages]

    assert describe_all(slug, place, day, count) == describe_all("acme", "public", "2026-01-01", 7)


@pytest.mark.parametrize("piece", ["a.", "a/", "1,", '"', "table a.", "acme ", "a", "user 'a"])
def test_a_huge_message_costs_little(piece):
    began = time.thread_time()

    assert len(describe(piece * 100_000)) <= 600
    assert time.thread_time() - began < 0.5


def test_only_failures_that_stand_are_grouped(acme, globex, prices):
    connect(globex, "warehouse", "sqlite:////srv/data/globex.db")
    source = f"name: %s\nsteps: [{{id: a, {SQL % ('warehouse', 'SELECT 1')}}}]"

    def fail(workflow, status="failed", **values):
        return add_run(workflow, status, **{"error": "It broke.", "is_unresolved": True, **values})

    fail(prices, error="An older failure.")
    redacted = {"error_code": "nested_failed", "error_step": "call", "error": "A nested workflow failed."}
    shown = [fail(prices), fail(apply(acme, source % "caller"), **redacted)]
    add_node(shown[1], "call/load", "failed", nested_types="warehouse ", error="It broke.")
    fail(apply(acme, source % "resolved"), is_unresolved=False)
    fail(apply(acme, source % "restarting"), "running", error="")
    fail(apply(globex, source % "suspended"))
    Tenant.objects.filter(pk=globex.pk).update(suspended_at=shown[0].queued_at)

    [cause] = list_causes()

    assert (str(cause), {one.run_id for one in cause.failures}) == (
        "1 tenant: It broke.",
        {r.pk for r in shown},
    )
