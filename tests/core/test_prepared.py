from datetime import UTC, datetime, timedelta, timezone
from uuid import uuid4

import pytest
from django.db import DatabaseError, connection, transaction
from django.forms import model_to_dict
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from apps.core.db.prepared import MAX_PREPARED_ROWS, fetch, insert, insert_all, prepared, store
from apps.execution.models import TableLoad
from apps.nodes.models import Node
from tests.support.cast import apply, connect
from tests.support.running import start

pytestmark = pytest.mark.django_db

TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12) | st.just("%s '; ?")
ZONES = st.integers(-12, 14).map(lambda hours: timezone(timedelta(hours=hours)))
TIMES = st.datetimes(datetime(2000, 1, 1), datetime(2100, 1, 1), timezones=ZONES)


def find_nodes(label, claim, before):
    return Node.objects.filter(label=label, claim=claim, queued_at__lte=before)


read_nodes = prepared(find_nodes)
read_pairs = prepared(lambda *given: find_nodes(*given).values_list("queued_at", "outputs"))
read_claims = prepared(lambda *given: find_nodes(*given).values_list("claim", flat=True))


@pytest.fixture
def node(acme, tmp_path):
    connect(acme, "db", f"sqlite:///{tmp_path}/db.db")
    return start(apply(acme, "name: w\nsteps: [{id: a, sql: {connection: db, run: SELECT 1}}]")).nodes.get()


@settings(max_examples=30, suppress_health_check=list(HealthCheck))
@given(label=TEXTS, claim=st.none() | st.uuids(), at=TIMES, outputs=st.dictionaries(TEXTS, st.integers(0, 9)))
def test_what_is_stored_reads_back_as_the_orm_reads_it(node, label, claim, at, outputs):
    store(node, label=label, claim=claim, queued_at=at, outputs=outputs, duration=timedelta(microseconds=7))

    expected = find_nodes(label, claim, at).get()
    assert model_to_dict(expected) == model_to_dict(node) == model_to_dict(fetch(Node, node.pk))
    assert [model_to_dict(one) for one in read_nodes(label, claim, at)] == [model_to_dict(expected)]
    assert read_pairs(label, claim, at) == [(at, outputs)]
    assert read_claims(label, claim, at) == [claim]
    assert read_nodes(label, claim, at - timedelta(microseconds=1)) == []
    assert read_nodes(label, None if claim else uuid4(), at) == []


def test_an_inserted_row_reads_back_whole(node):
    twin = Node(**{field.attname: getattr(node, field.attname) for field in Node._meta.fields[1:]})
    twin.context, twin.claim = {"items": {"a": [1, "%s"]}}, uuid4()

    insert(twin)

    assert twin.pk != node.pk
    assert model_to_dict(Node.objects.get(pk=twin.pk)) == model_to_dict(twin)


def test_storing_leaves_other_fields_as_others_wrote_them(node):
    Node.objects.update(worker="another")

    store(node, started_at=datetime(2030, 1, 1, tzinfo=UTC))

    assert Node.objects.get().worker == "another"


def test_a_missing_row_is_reported_as_the_orm_does(node):
    with pytest.raises(Node.DoesNotExist):
        fetch(Node, node.pk + 1)
    with pytest.raises(DatabaseError):
        store(Node(pk=node.pk + 1), worker="")


@pytest.mark.django_db(transaction=True)
def test_a_statement_works_after_a_failed_transaction_and_after_a_reconnect(node):
    read_paths = prepared(lambda pk: Node.objects.filter(pk=pk).values_list("path", flat=True))
    with pytest.raises(DatabaseError), transaction.atomic():
        read_paths(node.pk)
        store(node, path=None)

    assert read_paths(node.pk) == ["a"]
    connection.close()
    assert read_paths(node.pk) == ["a"]


def test_more_rows_than_one_statement_takes_are_all_inserted_once(node):
    loads = [TableLoad(node=node, identity=f"{number:02}") for number in range(2 * MAX_PREPARED_ROWS + 1)]

    insert_all(loads[:3])
    insert_all(loads, on_conflict="DO NOTHING")

    assert sorted(node.table_loads.values_list("identity", flat=True)) == [one.identity for one in loads]
