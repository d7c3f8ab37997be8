"""Types are widened, and never narrowed."""

from itertools import product

from apps.engine.columns import Column, Kind
from apps.engine.connectors import connect_database
from apps.engine.monitor import Monitor
from apps.engine.replicate.schema_types import widen_type
from tests.support.schemas import Migrated, on_targets

# A type and a value before a migration, the same after it, and what PostgreSQL's copy ends as.
MIGRATIONS = [
    ("smallint", "1", "integer", "70000", "integer"),
    ("integer", "1", "bigint", "5000000000", "bigint"),
    ("integer", "2000000000", "numeric(5,2)", "1.25", "numeric(12,2)"),
    ("bigint", "9007199254740993", "numeric", "0.5", "numeric"),
    ("integer", "1", "text", "'007'", "text"),
    ("integer", "1", "float8", "1e300", "double precision"),
    ("numeric(6,1)", "12345.6", "numeric(6,4)", "1.2345", "numeric(9,4)"),
    ("real", "0.5", "float8", "0.1234567890123", "double precision"),
    ("boolean", "true", "integer", "300", "integer"),
    ("date", "'2024-03-10'", "timestamp", "'2024-03-10 01:02:03.5'", "timestamp without time zone"),
    (
        "timestamp(0)",
        "'2024-03-10'",
        "timestamp(6)",
        "'2024-03-10 01:02:03.123456'",
        "timestamp without time zone",
    ),
    ("timestamp", "'2024-03-10'", "timestamptz", "'2024-03-10 01:00+02'", "timestamp with time zone"),
    ("date", "'2024-03-10'", "integer", "5", "text"),
    ("jsonb", "'[1]'", "text", "'{'", "text"),
    (
        "uuid",
        "'00000000-0000-0000-0000-000000000001'",
        "text",
        "'not a UUID, and longer than one would be'",
        "text",
    ),
    ("bytea", "'ab'", "text", "'é'", "text"),
    ("varchar(2)", "'a'", "varchar(9)", "'abcdefghi'", "text"),
    ("int[]", "'{1}'", "bigint[]", "'{5000000000}'", "bigint[]"),
    ("varchar(1)[]", "'{a}'", "varchar(3)[]", "'{abc}'", "text[]"),
    ("mood", "'low'", "mood", "'high'", "text"),
    ("mood[]", "'{low}'", "mood[]", "'{high}'", "text[]"),
    ("digit", "1", "digit", "9", "integer"),
]


def define(t, place, row):
    columns = ", ".join(f"c{n} {case[place]}" for n, case in enumerate(MIGRATIONS))
    return t.define(
        f"id int PRIMARY KEY, {columns}", f"({row}, {', '.join(c[place + 1] for c in MIGRATIONS)})"
    )


def test_each_migration_is_followed_and_going_back_changes_nothing(steps, postgres, warehouse):
    postgres.run("CREATE TYPE mood AS ENUM ('low', 'high'); CREATE DOMAIN digit AS int NOT NULL")
    if warehouse.system == "postgresql":
        warehouse.run("CREATE TYPE mood AS ENUM ('low')")
    t = Migrated(steps, postgres, warehouse)
    define(t, 0, 1).load(deletes="keep")
    before = t.types

    changes = define(t, 2, 2).load(deletes="keep")

    after = t.types
    assert changes == [("column_widened", name) for name in after if after[name] != before[name]]
    assert not t.monitor.warnings
    assert t.rows("c1, c4") == [(1, "1"), (5000000000, "007")]
    assert t.rows("count(*), min(c3) * 2") == [(2, 1)]
    assert t.rows("c15") == [("ab" if warehouse.system == "mysql" else "\\x6162",), ("é",)]
    assert t.is_settled(deletes="keep")
    if warehouse.system == "postgresql":
        assert [native.replace("(6)", "") for native in after.values()][1:] == [c[4] for c in MIGRATIONS]

    assert define(t, 0, 1).load() == []
    assert t.types == after
    assert t.is_settled()


def test_a_widened_column_needs_no_more_widening_for_either_source(warehouse):
    sources = [
        *(Column("c", kind) for kind in Kind),
        *(Column("c", Kind.INTEGER, bits=bits) for bits in (16, 32)),
        Column("c", Kind.FLOAT, bits=32),
        *(Column("c", Kind.DECIMAL, precision=p, scale=s) for p, s in [(5, 2), (18, 0), (30, 20), (70, 1)]),
        *(Column("c", kind, scale=9) for kind in (Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ)),
    ]
    with connect_database(warehouse.endpoint, Monitor()) as target:

        def follow(held, source):
            wider = widen_type(held, target.choose_types([source], [])[0], source, target)
            return target.choose_types([wider], [])[0] if wider else held

        for first, second in product(sources, repeat=2):
            held = follow(target.choose_types([first], [])[0], second)
            again = [follow(held, source).native_type for source in (first, second)]
            assert again == [held.native_type] * 2, (first, second)


@on_targets("postgresql")
def test_types_that_depend_on_values(t):
    columns = "id integer PRIMARY KEY, a, b integer"
    t.define(columns).load()
    assert t.rows() == []

    assert t.define(columns, "(1, 5, 5)").load() == [("column_widened", "a")]
    assert t.rows() == [(1, 5, 5)]
    assert t.define(columns, "(1, NULL, NULL)").load() == []

    t.define(columns, "(1, 5, 5), (2, 1.5, '007x')").load()
    assert [(float(a), b) for a, b in t.rows("a, b") if a != 5] == [(1.5, "007x")]
    assert t.define(columns, "(1, 5, 5)").load() == []
    assert t.is_settled()


@on_targets("mysql")
def test_the_types_of_mysql_are_followed(steps, maria, warehouse):
    t = Migrated(steps, maria, warehouse)
    key = "id varchar(5), part text, PRIMARY KEY (id, part(9))"
    t.define(
        f"u int unsigned, e enum('a'), f tinyint(1), c time, {key}", "(4000000000, 'a', 1, '01:00', 'k', 'p')"
    )
    t.load(deletes="keep")

    t.define(
        f"u int, e enum('a', 'long'), f int, c time(3), {key}", "(-1, 'long', 999, '-30:00:00.5', 'K', 'p')"
    )
    t.load(deletes="keep")

    assert t.rows("u, e, f") == [(-1, "long", 999), (4000000000, "a", 1)]
    assert t.is_settled(deletes="keep")


def test_the_types_of_duckdb_are_followed(steps, duck, tmp_path):
    other = type(duck)("dw", f"duckdb:///{tmp_path}/dw.duckdb")
    steps.endpoints["dw"] = other.endpoint
    t = Migrated(steps, duck, other)
    t.define(
        "id int PRIMARY KEY, u utinyint, e enum('a'), l int[], s struct(a int)", "(1, 200, 'a', [1], {a: 1})"
    )
    t.load(deletes="keep")

    columns = "id int PRIMARY KEY, u tinyint, e enum('b'), l bigint[], s struct(b text)"
    t.define(columns, "(2, -1, 'b', [5000000000], {b: 'x'})").load(deletes="keep")

    assert t.rows("u, e, l") == [(-1, "b", [5000000000]), (200, "a", [1])]
    assert t.is_settled(deletes="keep")


def test_a_number_that_no_decimal_of_the_target_holds_makes_its_column_text(steps, postgres, duck):
    t, options = Migrated(steps, postgres, duck), {"changes": "cursor", "cursor": "id"}
    columns = "id int PRIMARY KEY, fits numeric, rate numeric, later numeric"
    t.define(columns, "(5, 1.5000000000000, 1 / 7.0, 0.5)").load(**options)
    assert list(t.types.values())[1:] == ["DECIMAL(38,9)", "VARCHAR", "DECIMAL(38,9)"]
    postgres.run("INSERT INTO t VALUES (1, 2, 'NaN', 1e-10)")

    assert t.load(**options) == [("column_widened", "later")]

    assert t.rows("rate, later") == [("0.14285714285714285714", "0.5"), ("NaN", "0.0000000001")]


def test_a_wide_table_fits_mysql_unless_a_row_does_not(steps, sqlite, maria):
    t = Migrated(steps, sqlite, maria)

    def define(count, size):
        columns = "".join(f", c{n} text" for n in range(count))
        return t.define(f"id text PRIMARY KEY{columns}", f"('k'{f', hex(zeroblob({size}))' * count})")

    define(220, 2).load()
    define(221, 250).load()
    assert t.rows("length(c220)") == [(500,)]
    # A value of up to 40 bytes is stored in its row.
    assert "exclude" in define(221, 20).fail("table_too_wide")
