"""ETLs that queue one another, or pass rows on through a table."""

import pytest

from apps.engine.definition.parser import load_definition
from apps.interop.labkey.convert import convert_files
from apps.interop.labkey.names import read_schemas
from tests.support.cast import apply
from tests.support.running import run_now, start, wait_until_ended

SINCE = '<incrementalFilter className="ModifiedSinceFilterStrategy" timestampColumnName="modified"/>'
SINCE_WRITTEN = '<incrementalFilter className="ModifiedSinceFilterStrategy"/>'
DELETING = SINCE.replace(
    "/>",
    '><deletedRowsSource schemaName="a" queryName="gone" deletedSourceKeyColumnName="id" '
    'targetKeyColumnName="id"/></incrementalFilter>',
)


def copy(source, target, option="merge", inside=""):
    return f"""<transform id="{target}"><source schemaName="a" queryName="{source}">{inside}</source>
      <destination schemaName="a" queryName="{target}" targetOption="{option}">
        <alternateKeys><column name="id"/></alternateKeys></destination></transform>"""


def queue(name):
    return f"""<transform id="{name}" type="TaskrefTransformStep">
      <taskref ref="org.labkey.di.steps.QueueJobTask">
        <settings><setting name="transformId" value="{{lab}}/{name}"/></settings></taskref></transform>"""


def etl(*transforms, rest=""):
    return f"<etl><transforms>{''.join(transforms)}</transforms>{rest}</etl>".encode()


def convert(**files):
    named = [(f"{name}.xml", data) for name, data in files.items()]
    return {one.name: one for one in convert_files(named, read_schemas(["a=warehouse"]))}


def install(tenant, **files):
    """Returns the last of the workflows."""
    return [apply(tenant, one.yaml) for one in convert(**files).values()][-1]


def test_queued_jobs_run_in_order_on_workers(acme, warehouse, worker):
    for table in ("weights", "staging", "final"):
        warehouse.query(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, kg INTEGER, modified TIMESTAMP)")
    warehouse.query(
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 20000) "
        "INSERT INTO weights SELECT i, i, datetime('2024-01-01', i || ' minutes') FROM n"
    )
    update = install(
        acme,
        stage=etl(copy("weights", "staging"), rest=SINCE),
        publish=etl(copy("staging", "final"), rest=SINCE),
        update=etl(queue("stage"), queue("publish")),
    )

    assert wait_until_ended(start(update), timeout=120).status == "success"
    assert warehouse.query("SELECT count(*) FROM final") == [(20_000,)]


def test_a_job_runs_once_after_the_steps_of_the_file_that_queues_it(transactional_db, acme, warehouse):
    warehouse.query("CREATE TABLE weights AS SELECT 1 AS id")
    publish = etl(copy("staging", "final", "append"))
    update = etl(queue("publish"), copy("weights", "staging", "truncate"), queue("publish"))

    assert run_now(install(acme, publish=publish, update=update)).error == ""
    assert warehouse.query("SELECT * FROM final") == [(1,)]


def test_an_empty_source_empties_the_target(transactional_db, acme, warehouse):
    warehouse.query("CREATE TABLE weights (id INTEGER)")
    warehouse.query("CREATE TABLE final AS SELECT 1 AS id")

    assert run_now(install(acme, load=etl(copy("weights", "final", "truncate")))).error == ""
    assert warehouse.query("SELECT * FROM final") == []


@pytest.mark.parametrize(
    ("cursor", "rest", "inside"),
    [
        ("diModified", SINCE_WRITTEN, ""),
        ("modified", SINCE, "<sourceColumns><column>id</column><column>kg</column></sourceColumns>"),
    ],
)
def test_a_time_that_labkey_stamped_still_moves(transactional_db, acme, warehouse, cursor, rest, inside):
    for table in ("weights", "staging", "middle", "final"):
        warehouse.query(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, kg INTEGER, {cursor} TIMESTAMP)")
        warehouse.query(f"INSERT INTO {table} VALUES (1, 10, '2020-01-01'), (2, 20, '2024-01-01')")
    update = install(
        acme,
        stage=etl(copy("weights", "staging", inside=inside), rest=rest),
        publish=etl(copy("staging", "middle", inside=inside), copy("middle", "final"), rest=rest),
        update=etl(queue("stage"), queue("publish")),
    )
    for kg in (10, 11, 12):
        warehouse.query(f"UPDATE weights SET kg = {kg}, {cursor} = '2024-02-{kg}' WHERE id = 1")
        assert run_now(update).error == ""
        assert warehouse.query("SELECT kg FROM final ORDER BY id") == [(kg,), (20,)]


def test_a_table_that_another_file_empties_is_drained():
    empty = '<transform><destination schemaName="a" queryName="Staging" targetOption="truncate"/></transform>'
    results = convert(stage=etl(copy("weights", "staging"), rest=SINCE), tidy=etl(empty))
    assert load_definition(results["stage"].yaml).copies["staging"].incremental.drained


def test_a_job_that_queues_itself_repeats_until_it_is_idle(transactional_db, acme, warehouse):
    warehouse.query("CREATE TABLE weights (id INTEGER, modified TIMESTAMP)")
    warehouse.query("INSERT INTO weights VALUES (1, '2024-01-01')")
    again = install(acme, again=etl(queue("again"), copy("weights", "final", "append"), rest=SINCE))

    assert run_now(again).error == ""
    assert (again.runs.active().count(), warehouse.query("SELECT id FROM final")) == (0, [(1,)])


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"one": etl(copy("s", "t", "append"), queue("one"))}, "always find work"),
        ({"one": etl(copy("s", "t"), queue("two"), queue("one"), rest=SINCE)}, "always find work"),
        ({"one": etl(queue("two"), queue("three")), "two": etl(queue("four"))}, "two queues four"),
        ({"one": etl(copy("t", "u"), rest=DELETING), "two": etl(copy("s", "t"))}, "would come back"),
        (
            {
                "one": etl(
                    copy("s", "t"),
                    rest='<incrementalFilter className="RunFilterStrategy" runTableSchema="a" runTable="r" '
                    'pkColumnName="id" fkColumnName="diTransformRunId"/>',
                )
            },
            "LabKey's own jobs",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_give_other_rows_is_marked(files, named):
    result = convert(**files)["one"]
    assert result.status == "needs_person"
    assert named in result.problems[0]
