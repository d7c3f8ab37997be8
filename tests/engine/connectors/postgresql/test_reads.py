"""How a read from PostgreSQL ends, and what it knows of the source's writers."""

from apps.engine.connectors import connect
from apps.engine.connectors.postgresql import connect as connect_module
from apps.engine.definition.copy import SourceSpec
from tests.faults.proxy import Proxy

ENDLESS = SourceSpec(connection="pg", query="SELECT generate_series(1, 1e15::bigint) AS id")


def leave_part_way(endpoint, meanwhile=lambda: None):
    with connect(endpoint) as source:
        rows = source.read(ENDLESS, {}).scan()
        next(rows)
        meanwhile()
    return rows


def test_a_read_that_is_left_part_way_ends_its_statement(postgres, background):
    background(leave_part_way, postgres.endpoint).result(timeout=60)

    running = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'COPY%'"
    assert postgres.rows(running) == []


def test_leaving_a_read_does_not_wait_for_a_silent_server(postgres, make_store, background, monkeypatch):
    def fall_silent():
        monkeypatch.setattr(connect_module, "ANSWER_SECONDS", 0.2)
        proxy.stall_at(b"\0")

    with Proxy(postgres.url) as proxy:
        leaving = background(leave_part_way, make_store("far", url=proxy.url).endpoint, fall_silent)
        assert leaving.exception(timeout=60) is None
