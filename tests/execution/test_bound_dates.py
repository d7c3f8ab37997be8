from datetime import timedelta

import psycopg
import pytest

from tests.support.cast import apply, connect
from tests.support.running import run_now

pytestmark = pytest.mark.django_db(transaction=True)

WORKFLOW = """
    name: days
    parameters:
      since: {type: date, default: 2024-02-29}
      at: {type: timestamp, default: "2024-02-29 02:30"}
      until: {type: date, default: null}
    steps:
      - id: note
        if: since < run.date
        with: {before: "{{ add_days(since, -1) }}", label: "day {{ since }}"}
        sql:
          connection: pg
          run: >
            CREATE TABLE t AS SELECT (:run_date + 1)::text AS a, (:since + 1)::text AS b,
              (:before - 1)::text AS c, (:at + interval '1 hour')::text AS d, :label AS e, :until::date AS f
"""


def test_the_runs_date_and_date_parameters_are_bound_as_dates(acme, postgres_url):
    connect(acme, "pg", postgres_url)

    run = run_now(apply(acme, WORKFLOW))

    assert run.error == ""
    tomorrow = str(run.for_date + timedelta(days=1))
    with psycopg.connect(postgres_url) as database:
        assert database.execute("TABLE t").fetchall() == [
            (tomorrow, "2024-03-01", "2024-02-27", "2024-02-29 03:30:00", "day 2024-02-29", None)
        ]
