"""Tables that a remote agent shares with other tenants, and those that it can only claim to."""

from itertools import count
from uuid import uuid4

import psycopg
import pytest

from apps.connections.models import Connection
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.job import Report, Result, Settlement, Table
from apps.engine.monitor import Counts
from apps.engine.worker.endings import Ended, Ending, Listing, Progress
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import record_ending
from apps.execution.worker.node_portal import NodePortal
from apps.execution.worker.table_locks import MustWait
from apps.locks.models import Lock
from apps.nodes.models import Node
from apps.workflows.models import TableUse
from tests.support.boundary import add_remote_agent, work_off_remotely
from tests.support.cast import apply, connect, reload
from tests.support.dbt import install_stand_in
from tests.support.running import start, work_off

pytestmark = pytest.mark.django_db(transaction=True)

TABLE = Table('postgresql:7300000000000000001/dw/"public"."t"', "dw: t", name="dw: t")
SQL = "sql: {connection: dw, writes: [t], run: SELECT 1}"
COPY = "copy: {from: {connection: dw, query: SELECT %d AS n}, to: {connection: dw, table: %s, mode: replace}}"
LOG = "replicate: {from: {connection: dw}, to: {connection: dw, schema: copies}, changes: log, log: {%s}}"
NAMES = count()


@pytest.fixture(autouse=True)
def depot(acme):
    """The agent is open to acme alone."""
    add_remote_agent("depot", acme)


@pytest.fixture
def dw(acme, globex):
    for tenant in (acme, globex):
        connect(tenant, "dw", "postgresql://user@127.0.0.1:1/dw")


def queue(tenant, agent, step):
    return start(apply(tenant, f"name: w{next(NAMES)}\nagent: {agent}\nsteps: [{{id: a, {step}}}]"))


def begin(tenant, agent, step=SQL):
    queue(tenant, agent, step)
    return NodePortal(claim_node(agent), is_remote=agent != "default")


def succeed(portal, **facts):
    record_ending(portal, Ending(Ended.FINISHED, Progress(Counts(received=1, loaded=1)), **facts))


def test_an_agent_and_another_tenant_do_not_replace_each_other_s_rows(acme, globex, make_postgres_database):
    url = make_postgres_database()
    with psycopg.connect(url, autocommit=True) as admin:
        # Each user has a schema, and so a ledger, of its own. Only the portal knows of both.
        for tenant in (acme, globex):
            user = f"u{uuid4().hex}"
            admin.execute(f"CREATE USER {user} SUPERUSER PASSWORD 'secret'; CREATE SCHEMA {user}")
            connect(tenant, "dw", f"postgresql://{user}:secret@{url.rpartition('@')[2]}")
        places = [(acme, "depot"), (globex, "default")]
        for table, (first, second) in ("public.a", places), ("public.b", places[::-1]):
            for number, place in enumerate([first, second]):
                run = queue(*place, COPY % (number, table))
                work_off_remotely()
                work_off()

            assert reload(run).error_code == "shared_table"
            assert admin.execute(f"SELECT n FROM {table}").fetchall() == [(0,)]


def test_they_take_turns_at_a_table_and_the_agent_learns_no_name(acme, globex, dw):
    copy = COPY % (1, "t")
    (worker := begin(globex, "default", copy)).take_locks([TABLE])
    with pytest.raises(MustWait):
        begin(acme, "depot", copy).take_locks([TABLE])
    succeed(worker)

    (agent := NodePortal(claim_node("depot"), is_remote=True)).take_locks([TABLE])
    with pytest.raises(MustWait):
        begin(globex, "default").take_locks([TABLE])
    [name] = agent.find_loaders([TABLE], [])
    assert "globex" not in name
    assert agent.find_loaders([TABLE], [name]) == agent.find_loaders([TABLE], ["globex"]) == {}


def test_an_agent_s_dbt_claim_holds(acme, globex, dw, settings, tmp_path):
    settings.TOWPATH_PROGRAMS, step = install_stand_in(tmp_path, {}), "dbt: {project: shop, connection: dw}"
    models = Table("dbt:7300000000000000001/dw/public/shop", "models")

    assert begin(acme, "depot", step).claim_models(models)
    assert not begin(globex, "default", step).claim_models(models)


def test_an_agent_has_no_say_in_another_tenant_s_unknown_outcome(acme, globex, dw):
    (lost := begin(globex, "default")).take_locks([TABLE])
    Lock.objects.update(state=Lock.State.UNSETTLED)
    Node.objects.update(status="error", lease_until=None)
    portal = begin(acme, "depot")

    assert portal.take_locks([TABLE]) == [lost.node.claim]
    portal.record_settlement(lost.node.claim, Settlement("done"))

    assert (reload(lost.node).status, lost.node.locks.count()) == ("error", 1)


def test_an_agent_holds_up_no_table_that_its_step_s_connections_cannot_lead_to(acme, globex, dw):
    # Nothing connects to them.
    Connection.objects.create(
        tenant=acme, name="drop", scheme="sftp", host="Files.example.com", database="in"
    )
    Connection.objects.create(tenant=acme, name="lake", scheme="s3", host="s3.amazonaws.com", database="lake")
    steps = {
        SQL: [TABLE.key],
        "file: {operation: delete, connection: drop, path: a}": ["sftp://files.example.com:22/in/a"],
        "file: {operation: delete, connection: lake, path: a}": ["s3://lake/raw/a"],
    }
    keys = [key for own in steps.values() for key in own] + [
        *("sqlite:/data/dw.db", "file:///in/a", "other@file:///in/a", "other@postgresql::5432/dw/t"),
        *("postgresql:127.0.0.1:5432/dw/t", "mysql:db:3306/t"),
        *("sftp://files.example.com.au:22/in/a", "s3://lake-2/raw/a"),
    ]
    tables = [Table(key, key) for key in keys]
    for step, own in steps.items():
        (portal := begin(acme, "depot", step)).take_locks(tables)

        held = Lock.objects.filter(key__in=[table.lock_key for table in tables])
        assert [lock.label for lock in held] == own
        succeed(portal)


def test_nor_does_it_leave_a_record_of_loading_one(acme, dw):
    foreign = Table(TABLE.key, "t", "sqlite:/data/dw.db/t", "t")
    item = {"table": "public.t", "schema": "public", "target": "copies.t"}
    counts = vars(Counts(loaded=1))
    report = {"item": item, "table": vars(foreign), "counts": counts, "warnings": [], "outputs": {}}
    outputs = {"position": "", "snapshot_at": "2024-01-01T00:00:00Z", "transactions": 1, "lag_seconds": 0}

    succeed(begin(acme, "depot", LOG % ""), listing=Listing([], [item], "0" * 32, [foreign]))
    (log := NodePortal(claim_node("depot"), is_remote=True)).take_locks([foreign])
    succeed(log, result=Result(outputs | {"tables": [report | {"is_whole": False}]}))
    begin(acme, "depot").keep_reports(0, [Report("a", "model", "success", "", table=foreign)])

    loads = Node.objects.filter(table_loads__isnull=False).values_list("table_loads__identity", flat=True)
    recorded = [*loads, *TableUse.objects.values_list("identity", flat=True)]
    assert (len(recorded), foreign.digest in recorded) == (4, False)


def test_an_agent_is_refused_a_slot_that_another_tenant_reads(acme, globex, dw):
    step = LOG % "slot: s"
    begin(globex, "default", step).register_log(f"towpath_{'0' * 20}", "7300000000000000001/dw")

    with pytest.raises(StepError, match="Another step already reads"):
        begin(acme, "depot", step).register_log(f"towpath_{'1' * 20}", "7300000000000000001/dw")


@pytest.mark.parametrize(
    ("key", "facts", "is_its_own"),
    [
        ("sqlite:/data/dw.db", {"path": "/data/dw.db"}, True),
        ("file:///in/a.csv", {"path": "/in"}, True),
        ("sftp://localhost:22/in/a.csv", {}, True),
        ("s3://127.0.0.1:9000/bucket/a.csv", {}, True),
        ('postgresql:::1:5432/dw/"public"."t"', {}, True),
        ('postgresql::5432/dw/"public"."t"', {}, True),
        ("sftp://files:22/in/a.csv", {"host": "Files", "pinned_to": "depot"}, True),
        ("sftp://files:22/in/a.csv", {"host": "Files"}, False),
        ("s3://bucket/a.csv", {"host": "s3.amazonaws.com", "pinned_to": "depot"}, False),
        (TABLE.key, {"host": "db", "pinned_to": "depot"}, False),
    ],
)
def test_which_tables_are_others_on_each_agent(key, facts, is_its_own):
    scheme = key.partition(":")[0]
    keys = {Endpoint("dw", scheme, agent=agent, **facts).qualify(key) for agent in ("", "east", "west")}

    assert (len(keys), key in keys) == (3 if is_its_own else 1, True)
