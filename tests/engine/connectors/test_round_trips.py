"""Every type goes from PostgreSQL through every pair of connectors and back: exact, or rejected."""

from itertools import count, pairwise, product

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from apps.engine.definition.copy import CopySpec
from apps.engine.steps import copy

# A connector joins with one line: its connection, and how a table or file is named there.
PLACES = {
    "postgresql": ("pg", "table", "{}"),
    "sqlite": ("lite", "table", "{}"),
    "csv": ("inbox", "path", "{}.csv"),
    "jsonl": ("inbox", "path", "{}.jsonl"),
    "parquet": ("inbox", "path", "{}.parquet"),
}
# These meet only themselves, which keeps the number of pairs down. A fixture has the connection's name.
LONE_PLACES = {
    "mysql": ("maria", "table", "{}"),
    "duckdb": ("duck", "table", "{}"),
    "clickhouse": ("house", "table", "{}"),
}
texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8)
VALUES = {
    "bigint": st.integers(-(2**63), 2**63 - 1),
    "numeric(38,10)": st.integers(1 - 10**38, 10**38 - 1).map("{}e-10".format),
    "numeric": st.decimals(-(10**20), 10**20, places=5),
    "float8": st.floats(),
    "float4": st.floats(width=32),
    "boolean": st.booleans(),
    "text": texts | st.sampled_from(["", " ", "01569", "NULL", "1e5", '"', "a\r\nb", "=1+1"]),
    "date": st.dates(),
    "time": st.times(),
    "timestamp": st.datetimes(),
    "timestamptz": st.datetimes().map("{}+00".format),
    "bytea": st.binary(max_size=8).map(lambda data: "\\x" + data.hex()),
    "jsonb": st.sampled_from(['{"a": [1, null, 0.10]}', "[]", '{"é": "\\n"}', '{"n": 9007199254740993}']),
    "uuid": st.uuids(),
}
rows = st.lists(
    st.tuples(*(st.none() | values.map(str) for values in VALUES.values())), min_size=6, max_size=12
)
numbers = count()


def bring_into_range(value, kind):
    """ClickHouse rejects most years. One 400 years away has the same calendar."""
    if value is None or not kind.startswith(("date", "timestamp")):
        return value
    return f"{1900 + (int(value[:4]) - 1900) % 400}{value[4:]}"


def locate(place, name):
    connection, key, pattern = (PLACES | LONE_PLACES)[place]
    return {"connection": connection, key: pattern.format(name)}


@pytest.mark.parametrize(
    "route", [*product(PLACES, repeat=2), *((one, one) for one in LONE_PLACES)], ids="-".join
)
@settings(
    max_examples=2,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(rows=rows)
def test_values_come_back_exact_or_are_rejected(steps, postgres, sqlite, route, rows, request):
    if route[0] in LONE_PLACES:
        request.getfixturevalue(LONE_PLACES[route[0]][0])
    if "clickhouse" in route:
        rows = [list(map(bring_into_range, row, VALUES)) for row in rows]
    # In a CSV column of numbers with no NULL, "" is taken for one.
    rows = [*rows, [None] * len(VALUES)]
    first, *between, last = (f"t{next(numbers)}" for _ in range(4))
    columns = ", ".join(f"c{index} {name}" for index, name in enumerate(VALUES))
    postgres.run(f"CREATE TABLE {first} (id int, {columns}); CREATE TABLE {last} (LIKE {first})")
    with postgres.connect() as connection, connection.cursor().copy(f"COPY {first} FROM STDIN") as filling:
        for number, row in enumerate(rows):
            filling.write_row((number, *row))
    stops = [locate("postgresql", first), *map(locate, route, between), locate("postgresql", last)]

    rejects = []
    for origin, destination in pairwise(stops):
        spec = {"from": origin, "to": destination | {"mode": "replace"}, "max_error_percent": 100}
        copy.run(CopySpec.model_validate(spec), steps.prepare())
        rejects += steps.rejects

    # Rejecting every row must not pass. SQLite has no NaN, and a file may make a large float an integer.
    floats = [f"c{index}" for index, name in enumerate(VALUES) if name.startswith("float")]
    assert all(reject.column in floats and reject.code in ("not_finite", "lost_digits") for reject in rejects)
    rendered = ", ".join(
        {"numeric": "trim_scale({})", "float8": "({} + 0)", "float4": "({} + 0)"}.get(name, "{}").format(
            f"c{index}"
        )
        + "::text"
        for index, name in enumerate(VALUES)
    )
    sent, returned = (
        postgres.rows(f"SELECT id::text, {rendered} FROM {name} ORDER BY 1") for name in (first, last)
    )
    assert returned == [row for row in sent if row[0] not in {reject.row["id"] for reject in rejects}]
