"""The keys that PostgreSQL's log names, and reading their rows again."""

from datetime import UTC, datetime, timedelta

import pyarrow as pa

from apps.engine.cdc.postgresql import slot
from apps.engine.connectors.postgresql import key_lookup
from apps.engine.definition.copy import SourceSpec
from tests.support.cdc import LogMirror
from tests.support.replicas import staying_connected

# Each type with two values. They are read by a role whose defaults would write them in another way.
KEYS = {
    "text": ("'a\"b\\c''d,{é}'", "''"),
    "char(5)": ("'a'", "'NULL'"),
    "hidden.citext": ("'Ab'", "'b'"),
    "feeling": ("'sad'", "'glad'"),
    "numeric": ("1.50", "'NaN'"),
    "float8": ("0.1::float8 + 0.2", "'-Infinity'"),
    "date": ("'2020-03-04'", "'2020-04-03'"),
    "timestamptz": ("'2020-03-04 05:06:07.000008+02'", "'1900-01-01'"),
    "interval": ("'-1 day +2 hours'", "'1 month'"),
    "bytea": ("'\\x00ff5c'", "''"),
    "uuid": ("gen_random_uuid()", "gen_random_uuid()"),
    "text[]": ("ARRAY['a b', NULL, '\"']", "'{}'"),
    "bit(3)": ("'101'", "'000'"),
    "jsonb": ("'{\"a\": 1}'", "'null'"),
}
TYPES = """
    CREATE SCHEMA hidden; CREATE EXTENSION citext SCHEMA hidden;
    CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE DOMAIN feeling AS mood;
"""
LONG = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, {}) n)"


def test_keys_of_every_type_find_their_rows_through_the_index(make_store, follow):
    shop = make_store("shop", "pgbouncer")
    tables = {f"t{place}": kind for place, kind in enumerate(KEYS)}
    shop.run(
        TYPES + "".join(f"CREATE TABLE {t} (id {kind} PRIMARY KEY, n int);" for t, kind in tables.items())
    )
    reader = follow(shop, " ".join(tables))
    reader.poll()

    rows = (
        f"INSERT INTO {t} VALUES ({KEYS[kind][0]}, 1), ({KEYS[kind][1]}, 2);" for t, kind in tables.items()
    )
    found = reader.poll("".join(rows))

    source = reader.source
    for table, kind in tables.items():
        rows = source.read(SourceSpec(connection="shop", table=table), {})
        rows.keeps_snapshot = True
        rows.select({"id": None})
        assert len(found[table]) == 2, kind
        for key in found[table]:
            rows.narrow_to_keys(pa.record_batch({"id": [key]}))
            assert [batch.data["id"].to_pylist() for batch in rows.batches()] == [[key]], kind
        source.execute(key_lookup.PREFER_INDEX)
        assert "Index Cond" in str(source.query(f"EXPLAIN {rows.render_select(['n'])}")), kind


def test_many_keys_are_not_found_by_scanning(postgres, follow):
    postgres.run("CREATE TABLE t (a int, b int, v text, PRIMARY KEY (a, b))")
    postgres.run("INSERT INTO t SELECT n, n FROM generate_series(1, 3000) n; ANALYZE t")
    source, values = follow(postgres, "t").source, [str(number) for number in range(1, 2001)]
    rows = source.read(SourceSpec(connection="pg", table="t"), {})
    rows.keeps_snapshot = True
    rows.select({"v": None})

    for names in ("a", "ab"):
        rows.narrow_to_keys(pa.record_batch(dict.fromkeys(names, values)))
        assert sum(len(batch.data) for batch in rows.batches()) == 2000

    scans = "SELECT pg_stat_get_xact_numscans('t'::regclass), current_setting('enable_seqscan')"
    assert source.query(scans) == [(0, "on")]


def test_old_and_new_keys_are_found_wherever_they_are(postgres, follow, monkeypatch):
    monkeypatch.setattr(slot, "CHUNK_BYTES", 100)
    postgres.run(f"""
        CREATE TABLE plain (id int PRIMARY KEY, v text);
        CREATE TABLE pair (gone int, body text, b text, a int, v int, PRIMARY KEY (a, b) INCLUDE (v));
        ALTER TABLE pair DROP gone;
        CREATE TABLE long_key (id text PRIMARY KEY, v int);
        ALTER TABLE long_key ALTER id SET STORAGE EXTERNAL;
        CREATE TABLE whole (v text, id int PRIMARY KEY DEFERRABLE); ALTER TABLE whole REPLICA IDENTITY FULL;
        CREATE TABLE coded (id int PRIMARY KEY, code text NOT NULL UNIQUE);
        ALTER TABLE coded REPLICA IDENTITY USING INDEX coded_code_key;
        CREATE TABLE derived (n int, id int GENERATED ALWAYS AS (n + 1) STORED PRIMARY KEY);
        INSERT INTO plain VALUES (1), (2), (3);
        INSERT INTO pair VALUES ({LONG.format(9000)}, 'x', 1), (NULL, 'y', 2);
        INSERT INTO long_key VALUES ({LONG.format(70)}); INSERT INTO whole VALUES ({LONG.format(900)}, 1);
        INSERT INTO coded VALUES (1, 'a'); INSERT INTO derived VALUES (1)
    """)
    reader = follow(postgres, "plain pair long_key whole coded derived")
    with staying_connected(postgres):
        assert (reader.poll(), reader.obstacles) == ({}, {})

        postgres.run("UPDATE plain SET id = 10 WHERE id = 1; DELETE FROM plain WHERE id = 2")
        postgres.run("BEGIN; UPDATE plain SET v = 'undone'; ROLLBACK")
        found = reader.poll(f"""
            INSERT INTO plain VALUES (4, {LONG.format(9000)});
            UPDATE pair SET v = 1 WHERE a = 1; UPDATE pair SET b = 'z' WHERE a = 2; UPDATE long_key SET v = 1;
            UPDATE whole SET id = 2; UPDATE coded SET code = 'b'; UPDATE derived SET n = 2
        """)

        assert found == {
            "plain": {"1", "10", "2", "4"},
            "pair": {"x/1", "y/2", "z/2"},
            "long_key": set(postgres.rows("SELECT id FROM long_key")[0]),
            "whole": {"1", "2"},
            "coded": {"a", "b"},
            "derived": "the log does not give the keys of its changed rows",
        }
        assert reader.stretch.transactions == 2
        assert abs(reader.stretch.first_commit_at - datetime.now(UTC)) < timedelta(minutes=10)

        # For a while, the log had another key for `coded`.
        assert reader.poll("""
            TRUNCATE pair, whole; CREATE UNIQUE INDEX other ON coded (id);
            ALTER TABLE coded REPLICA IDENTITY USING INDEX other; DELETE FROM coded;
            ALTER TABLE coded REPLICA IDENTITY USING INDEX coded_code_key
        """) == {
            "pair": "it was truncated",
            "whole": "it was truncated",
            "coded": "the log does not give the keys of its changed rows",
        }


def test_rows_of_partitions_and_heirs_count_for_their_table(postgres, follow):
    postgres.run("""
        CREATE TABLE tree (id int, v text, PRIMARY KEY (id, v)) PARTITION BY RANGE (id);
        CREATE TABLE low (v text NOT NULL, id int NOT NULL);
        ALTER TABLE tree ATTACH PARTITION low FOR VALUES FROM (0) TO (10);
        CREATE TABLE high PARTITION OF tree DEFAULT PARTITION BY HASH (id);
        CREATE TABLE twig PARTITION OF high FOR VALUES WITH (MODULUS 1, REMAINDER 0);
        CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE heir (PRIMARY KEY (id)) INHERITS (parent);
        INSERT INTO tree VALUES (1, 'a'), (2, 'b');
        CREATE PUBLICATION by_leaf FOR TABLE tree, parent;
        CREATE PUBLICATION "By root" FOR ALL TABLES WITH (publish_via_partition_root)
    """)
    readers = [
        follow(postgres, "tree low parent heir", publication=name) for name in ("", "by_leaf", "By root")
    ]
    assert [(reader.poll(), reader.obstacles) for reader in readers] == [({}, {})] * 3

    postgres.run("UPDATE tree SET id = 11 WHERE id = 1; UPDATE low SET v = 'c'; INSERT INTO heir VALUES (5)")

    for reader in readers:
        found = reader.poll()
        assert found.pop("low") >= {"a/1", "b/2", "c/2"}
        assert found == {"tree": {"1/a", "11/a", "2/b", "2/c"}, "parent": {"5"}, "heir": {"5"}}
    postgres.run("TRUNCATE twig")
    assert [reader.poll() for reader in readers] == [{"tree": "it was truncated"}] + [{"tree": "altered"}] * 2

    # For a while, nothing above this partition was published.
    twig = follow(postgres, "twig", publication="by_leaf")
    twig.poll()
    assert twig.poll("""
        ALTER TABLE tree DETACH PARTITION high; INSERT INTO twig VALUES (12, 'd');
        ALTER TABLE tree ATTACH PARTITION high DEFAULT
    """) == {"twig": "altered"}


def test_a_database_in_another_encoding_is_replicated(steps, postgres_server, postgres, make_store, sqlite):
    url = f"{postgres.url}_latin"
    postgres.run(f"CREATE DATABASE {url.rpartition('/')[2]} ENCODING 'LATIN1' TEMPLATE template0")
    try:
        shop = make_store("shop", url=url)
        shop.run(
            """CREATE TABLE "Maß" (v int, "clé" text PRIMARY KEY);
            INSERT INTO "Maß" VALUES (1, 'é'), (2, 'ü')"""
        )
        mirror = LogMirror(steps, shop, sqlite)
        mirror.run()

        shop.run("""UPDATE "Maß" SET "clé" = 'ø' WHERE v = 1""")

        assert mirror.run() == {"Maß": (1, 0, 1)}
        assert mirror.job.monitor.counts.received == 1
        assert sqlite.rows('SELECT * FROM "Maß" ORDER BY v') == [(1, "ø"), (2, "ü")]
    finally:
        postgres_server.drop_database(url)
