import random

import pyarrow as pa
import pytest

from apps.engine.definition.copy import SourceSpec
from tests.support.cdc import LogMirror

chance = random.Random(17)
ADDRESSES = {":".join(chance.choice(["0", "0", "0", "ffff", "a0"]) for _ in range(8)) for _ in range(60)}
KEYS = {
    "tinyint(1)": "-128, 0, 127",
    "smallint unsigned": "0, 65535",
    "mediumint": "-8388608, 8388607",
    "int(6) zerofill": "7, 4294967295",
    "bigint": "-9223372036854775808, 9007199254740993",
    "bigint unsigned": "1, 18446744073709551615, 18446744073709551614",
    "decimal(30,12)": "0, -0.5, 123456789012345678.000000000001, -1000000000.1",
    "decimal(9,0)": "0, -999999999",
    "decimal(4,4)": "0.001, -0.9999",
    "binary(4)": "x'00', x'61002000', x'ff20'",
    "varbinary(300)": "x'', x'00', x'275c2000'",
    "char(5)": "'', 'a  ', ' é😀'",
    "char(100)": "'it''s', 'a\\\\b'",
    "char(4) CHARACTER SET utf16": "'a ', '😀', '†'",
    "varchar(9) CHARACTER SET latin1": "'é€ ', x'81', 'z'",
    "varchar(9) CHARACTER SET utf32": "'é😀', ':x'",
    "varchar(9) CHARACTER SET cp1251": "'plain-1', 'b'",
    "date": "'0001-01-01', '9999-12-31'",
    "datetime": "'2020-10-10 10:00:00', '1000-01-01'",
    "datetime(3)": "'2020-02-29 23:59:59.010', '2020-10-10 10:00:00'",
    "TIMESTAMP(6)": "'1970-01-01 00:00:01', '2038-01-19 03:14:07.000100'",
    "time": "'-838:59:59', '00:00:00', '100:00:10'",
    "time(1)": "'-00:00:00.1', '-01:00:01.9', '10:00:00'",
    "time(4)": "'-00:00:01.0001', '10:00:00.25'",
    "time(6)": "'-12:00:00.000001', '838:59:58.999999'",
    "year": "0, 1901, 2155",
    "enum('2','1','it''s','é,)')": "1, 2, 3, 4",
    "set('a','b','c','d','e','f','g','h','i')": "'', 'a,i'",
    "bit(1)": "0, 1",
    "bit(12)": "0, 2049",
    "bit(64)": "5, 18446744073709551615",
    "uuid": "'123e4567-e89b-12d3-a456-426655440000', 'f47ac10b-58cc-4372-a567-0e02b2c3d479', "
    "'018f3c5e-0000-7abc-8def-0123456789ab', '00000000-0000-0000-0000-000000000000'",
    "inet4": "'10.0.0.0', '255.1.2.3'",
    "inet6": ", ".join(map(repr, sorted({*ADDRESSES, "0:0:0:0:0:ffff:1:2", "0:0:0:0:0:0:1:2", "::1"}))),
}
# The log has these before the key, so a wrong size for any of them would spoil it.
OTHERS = {
    "float": "1.5",
    "double": "NULL",
    "json": "'[1]'",
    "point": "POINT(1, 2)",
    "tinyblob": "x'ff'",
    "mediumtext COMPRESSED": "REPEAT('a', 999)",
    "varchar(255) CHARACTER SET latin1 COMPRESSED": "'a'",
    "varchar(9) CHARACTER SET sjis": "x'8160'",
    "date": "'0000-00-00'",
    "int INVISIBLE": "1",
    "text UNIQUE": "NULL",
}


def read_keys(source, name, key, only=None):
    reader = source.read(SourceSpec(connection="maria", table=name), {})
    if only:
        columns = zip(*(text.split("|") for text in only), strict=True)
        reader.narrow_to_keys(pa.record_batch([pa.array(values) for values in columns], key))
    return sorted("|".join(row.values()) for rows in reader.fetch(key) for row in rows.to_pylist())


@pytest.mark.parametrize("key", [["k"], ["n", "k"]])
def test_keys_of_every_type_are_the_text_that_the_reader_gives_and_finds(maria, tail, key):
    names = [f"t{number}" for number in range(len(KEYS))]
    others = {f"c{number}": pair for number, pair in enumerate(OTHERS.items())}
    defined = ", ".join(f"{name} {kind}" for name, (kind, _) in others.items())
    filled = ", ".join(value for _, value in others.values())
    with maria.connect() as client:
        for name, kind in zip(names, KEYS, strict=True):
            client.execute(
                f"CREATE TABLE {name} ({defined}, k {kind}, n int, PRIMARY KEY ({', '.join(key)}))"
            )
        log = tail(maria, *names)
        for name, values in zip(names, KEYS.values(), strict=True):
            rows = ", ".join(f"({filled}, {value}, 1)" for value in values.split(", "))
            client.execute(f"INSERT INTO {name} ({', '.join(others)}, k, n) VALUES {rows}")

    found = log.poll()

    assert log.reasons == {}
    with log.connect():
        for name, kind in zip(names, KEYS, strict=True):
            stored = read_keys(log.source, name, key)
            assert sorted(found[name]) == stored, kind
            assert read_keys(log.source, name, key, stored[1:]) == stored[1:], kind
            assert read_keys(log.source, name, key, stored[:1]) == stored[:1], kind


@pytest.mark.parametrize("image", ["FULL", "MINIMAL", "NOBLOB"])
def test_a_copy_follows_changed_keys_with_any_row_image(steps, maria, sqlite, image):
    maria.run("CREATE TABLE t (v text, a varchar(9), b int, PRIMARY KEY (b, a))")
    maria.run("INSERT INTO t SELECT 'x', 'a', seq FROM seq_1_to_50")
    mirror = LogMirror(steps, maria, sqlite)
    mirror.run()

    with maria.connect() as client:
        client.execute(f"SET binlog_row_image = {image}")
        client.execute("UPDATE t SET a = 'A' WHERE b = 1")
        client.execute("UPDATE t SET b = 99 WHERE b = 2")
        client.execute("UPDATE t SET v = NULL WHERE b = 3")
        client.execute("DELETE FROM t WHERE b = 4")
        client.execute("INSERT INTO t (a, b) VALUES ('new', 5)")

    assert mirror.run() == {"t": (3, 1, 3)}
    assert mirror.job.monitor.counts.received == 4
    assert set(sqlite.rows("SELECT v, a, b FROM t")) == set(maria.rows("SELECT * FROM t"))


def test_a_table_is_compared_if_it_changes_and_its_keys_are_uncertain(maria, tail):
    tables = {
        "keyless": ("(k int)", "1"),
        "floats": ("(k float PRIMARY KEY)", "1.1"),
        "japanese": ("(k varchar(5) CHARACTER SET sjis PRIMARY KEY)", "x'8160'"),
        "zero": ("(k date PRIMARY KEY)", "'0000-00-00'"),
        "emoji": ("(k enum('😀') PRIMARY KEY)", "1"),
        "versioned": ("(k int PRIMARY KEY) WITH SYSTEM VERSIONING", "1"),
        "defaulted": ("(k int PRIMARY KEY DEFAULT 7)", ""),
    }
    for name, (definition, _) in tables.items():
        maria.run(f"CREATE TABLE {name} {definition}")
    log = tail(maria, *tables)
    assert log.poll() == {}

    for name, (_, value) in tables.items():
        maria.run(f"INSERT INTO {name} VALUES ({value})")

    assert log.poll() == dict.fromkeys(tables, "all") | {"defaulted": {"7"}}
    assert not any(logged.obstacle for logged in log.logged.values())


@pytest.mark.parametrize("key", [["k"], ["k", "n"]])
def test_many_long_keys_are_found_exactly_and_through_the_index(maria, tail, key):
    maria.run(f"CREATE TABLE t (k varchar(3000) CHARACTER SET latin1, n int, PRIMARY KEY ({', '.join(key)}))")
    maria.run("INSERT INTO t SELECT CONCAT('a', seq), 1 FROM seq_1_to_20000")
    short = [f"a{number}" for number in range(1, 1101)]
    # Together these are larger than the server's max_allowed_packet.
    missing = ["A2000", "a2001 ", *(f"{number}{'é' * 2900}" for number in range(900))]
    wanted = [text + "|1" * (len(key) - 1) for text in [*missing, *short]]
    log = tail(maria, "t")

    with log.connect():
        assert read_keys(log.source, "t", key, wanted) == sorted(wanted[len(missing) :])
        reads = log.source.query("SHOW SESSION STATUS LIKE 'Handler_read%next'")

    assert sum(int(count) for _, count in reads) < 5000
