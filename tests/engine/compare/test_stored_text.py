"""A value's text as it is cast may differ from its text as it is read back. That is no difference."""

import random
from collections import Counter

import pytest

# For each system, types with values that are all distinct once they are stored.
SOURCES = {
    "postgresql": {
        "numeric": ["1.5", "0", "-0.001", "100", "0.0000001", "123456789012345.125"],
        "numeric(10,3)": ["1.5", "0", "10", "-2.25"],
        "float8": ["1e15", "1e-7", "0.1", "100", "1e22", "123456789.125"],
        "float4": ["0.1", "1e10", "3"],
        "char(4)": ["'a'", "'A'", "''", "' a'"],
        "text": ["''", "'a'", "'A'", "'a '", "'1.0'", "'1.00'", "'é\n\"'"],
        "boolean": ["true", "false"],
        "timestamptz": ["'2024-03-10 02:30:00.5+02'", "'2024-03-10 00:00:00+00'"],
        "timestamp": ["'2024-03-10 02:30:00.120'", "'2024-03-10 02:30:10'"],
        "time": ["'02:30:00.25'", "'00:00:00'"],
        "interval": ["'1 month'", "'36 hours'"],
        "json": ['\'{"b":1,  "a":[1.0]}\'', "'12.50'", "'\"x\"'"],
        "int[]": ["'{1,2}'", "'{}'", "'{NULL}'"],
        "bytea": ["''", "'\\x00ff'"],
        "uuid": ["'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'", "'00000000-0000-0000-0000-000000000000'"],
    },
    "mysql": {
        "decimal(10,3)": ["1.5", "0", "10"],
        "float": ["0.1", "1e10", "1.2345678", "1.2345679"],
        "double": ["1e15", "1e-7", "100"],
        "tinyint(1)": ["0", "1", "2"],
        "datetime(3)": ["'2024-03-10 02:30:00.120'", "'2024-03-10 02:30:10'"],
        "time(2)": ["'-30:00:00.5'", "'10:00:00'"],
        "binary(3)": ["'a'", "''"],
        "enum('a','b')": ["'a'", "'b'"],
        "bigint unsigned": ["18446744073709551615", "10"],
        "json": ['\'{"b":1,  "a":2}\'', "'[1.50]'"],
    },
    "sqlite": {
        "numeric": ["1.5", "10", "1e-7"],
        "real": ["1e15", "0.1", "100"],
        "": ["1", "'a'", "2.5"],
        "boolean": ["0", "1"],
        "datetime": ["'2024-03-10T02:30:00.120'", "'2024-03-10 02:30'"],
        "text": ["''", "'a'", "'A'", "'a '"],
    },
    "duckdb": {
        "decimal(18,4)": ["1.5", "0", "10"],
        "double": ["1e15", "1e-7", "100"],
        "hugeint": ["100", "-1"],
        "timestamp_ns": ["'2024-03-10 02:30:00.123456780'", "'2024-03-10 02:30:10'"],
        "interval": ["'1 month'", "'36 hours'"],
        "double[]": ["[1.0, 1e20]", "[]"],
        "struct(a int, b text)": ["{a: 1, b: 'x'}", "{a: NULL, b: ''}"],
    },
}
# Columns that a user has made, and text that each stores in another form.
TARGETS = {
    "postgresql": {
        "jsonb": ['{"b":1,"a":2}', "[1,2]", '{"a":1.0}'],
        "numeric(8,2)": ["1.5", "10", "-0"],
        "numeric": ["1.0", "2.00", "-0.0"],
        "real": ["0.10", "1e10", "-0.0"],
        "char(5)": ["a", "b ", "A"],
        "inet": ["::0001", "10.0.0.1/32", "10.0.0.0/8"],
        "interval": ["1 month", "90 minutes", "P1D"],
        "int[]": ["{1, 2}", "{ }", "{03}"],
        "tstzrange": ["[2024-01-01 00:00+02,)", "empty", "(,)"],
        "timestamptz(3)": ["2024-03-10T02:30:00.500Z", "2024-03-10 02:30+02:00", "2024-03-11"],
    },
    "mysql": {
        "decimal(8,2)": ["1.5", "10", "-0"],
        "float": ["0.10", "1e10", "-0.0"],
        "char(5)": ["a", "b", "c"],
        "time(3)": ["1:02:03", "100:00:00.5", "00:00:00"],
        "tinyint(1)": ["true", "false", "2"],
        "set('a','b')": ["a,b", "a", "b"],
        "datetime(3)": ["2024-03-10T02:30:00.500Z", "2024-03-10 02:30+02:00", "2024-03-11"],
        "inet6": ["::0001", "2001:DB8::", "::2"],
    },
    "sqlite": {
        "numeric": ["1.50", "10.0", "0.0000001"],
        "decimal_blob": ["1.50", "100000000000000000000.10", "100"],
        "real": ["0.10", "1e10", "-0.0"],
        "money": ["1.5", "10", "abc"],
        "boolean": ["yes", "0"],
        "timestamptz": ["2024-03-10T02:30:00.500Z", "2024-03-10 02:30+02:00", "2024-03-11"],
    },
    "duckdb": {
        "decimal(8,2)": ["1.5", "10", "-0"],
        "float": ["0.10", "1e10", "-0.0"],
        "int[]": ["[1, 2]", "[ ]", "[3]"],
        "timestamptz": ["2024-03-10T02:30:00.500Z", "2024-03-10 02:30+02:00", "2024-03-11"],
        "time": ["1:02", "10:00:00.500", "00:00:00"],
    },
}
# Every system is a source and a target, and PostgreSQL, which has the most types, meets them all.
PAIRS = [("postgres", target) for target in ("sqlite", "postgres", "maria", "duck")]
PAIRS += [("maria", "maria"), ("duck", "duck"), ("sqlite", "sqlite")]


def fill(store, rows):
    store.run("DELETE FROM s")
    store.run("INSERT INTO s VALUES " + ", ".join(f"({key}, {', '.join(row)})" for key, row in rows.items()))


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_exactly_the_changed_rows_are_written(request, sync, pair):
    source, warehouse = map(request.getfixturevalue, pair)
    types, chance = SOURCES[source.system], random.Random("-".join(pair))
    choices = [[*values, "NULL"] for values in types.values()]
    columns = ", ".join(f"c{place} {name}" for place, name in enumerate(types))
    source.run(f"CREATE TABLE s (id integer PRIMARY KEY, {columns})")
    rows = {key: [values[key % len(values)] for values in choices] for key in range(60)}
    fill(source, rows)
    keyed = sync(source, warehouse)
    keyless = sync(source, warehouse, writing={"table": "u"}, exclude=["id"])
    assert keyed.run() == keyless.run() == (60, 0, 0)

    before, changed = Counter(map(tuple, rows.values())), chance.sample(range(8, 60), 2 * len(choices))
    for number, key in enumerate(changed):
        place = number % len(choices)
        rows[key][place] = chance.choice([value for value in choices[place] if value != rows[key][place]])
    fill(source, rows)

    assert keyed.report() == (0, len(changed), 0, 0)
    assert {
        ours["id"]: [name for name in ours if ours[name] != theirs[name]] for ours, theirs in keyed.pairs
    } == {str(key): [f"c{number % len(choices)}"] for number, key in enumerate(changed)}
    replaced = (before - Counter(map(tuple, rows.values()))).total()
    assert keyless.run() == (replaced, 0, replaced)


def test_values_that_a_column_reformats_are_equal_even_in_a_key(sync, shop, warehouse):
    types = TARGETS[warehouse.system]
    names = [f"c{place}" for place in range(len(types))]
    shop.run(f"CREATE TABLE s (id integer, {', '.join(f'{name} text' for name in names)})")
    warehouse.run(f"CREATE TABLE t (id integer, {', '.join(map(' '.join, zip(names, types, strict=True)))})")
    rows = {key: [f"'{values[key % len(values)]}'" for values in types.values()] for key in range(3)}
    fill(shop, rows)
    by_id, by_all = (sync(shop, warehouse, writing={"key": key}, plain=True) for key in (["id"], names))

    assert by_id.run() == (3, 0, 0)
    assert by_id.report() == by_all.report() == (0, 0, 0, 0)
    shop.run("DELETE FROM s WHERE id = 1")
    assert by_all.run() == (0, 0, 1)
    assert by_id.list_rows("id") == [(0,), (2,)]


def test_a_decimal_that_keeps_its_scale_is_compared_with_it(sync, postgres):
    postgres.run(
        "CREATE TABLE s (id numeric PRIMARY KEY, v numeric); INSERT INTO s VALUES (1.0, 1), (2, 1.0)"
    )
    copy = sync(postgres, postgres, deletes="keep")
    copy.run()
    postgres.run("UPDATE s SET id = 1.00 WHERE id = 1; UPDATE s SET v = 1.00 WHERE id = 2")

    assert copy.run() == (0, 2, 0)
    assert copy.list_rows("id::text, v::text") == [("1.00", "1"), ("2", "1.00")]
    assert copy.run() == (0, 0, 0)


def test_a_value_that_only_the_server_refuses_is_rejected_and_not_different(sync, shop, postgres):
    shop.run("CREATE TABLE s (id integer PRIMARY KEY, v text); INSERT INTO s VALUES (1, '::1'), (2, '::2')")
    postgres.run("CREATE TABLE t (id integer PRIMARY KEY, v inet)")
    copy = sync(shop, postgres, plain=True, max_error_percent=50)
    copy.run()
    shop.run("UPDATE s SET v = 'nowhere' WHERE id = 2")

    assert copy.report() == (0, 0, 0, 1)
    assert (copy.run(), copy.counts.failed) == ((0, 0, 0), 1)
