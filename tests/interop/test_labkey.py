from collections import Counter
from datetime import UTC, datetime
from io import BytesIO
from xml.sax.saxutils import quoteattr
from zipfile import ZipFile

import duckdb
import psycopg
import pytest
from click.testing import CliRunner
from django.core.files.uploadedfile import SimpleUploadedFile
from hypothesis import example, given, settings
from hypothesis import strategies as st

from apps.engine.definition.parser import load_definition
from apps.engine.definition.variables import fill_variables
from apps.interop.labkey.convert import MARKER_TASK, convert_files
from apps.interop.labkey.names import read_schemas
from apps.ops.cli import main
from apps.workflows.validation import InvalidDefinition
from tests.support.api import make_client
from tests.support.cast import apply, connect
from tests.support.pages import client_for
from tests.support.running import run_now

FILTER = """<incrementalFilter className="ModifiedSinceFilterStrategy" timestampColumnName="modified">
  <deletedRowsSource schemaName="shop" queryName="gone" timestampColumnName="at"
    deletedSourceKeyColumnName="OBJECT_ID" targetKeyColumnName="objectid"/></incrementalFilter>"""
IMPORT = "/t/acme/import-labkey/"
KEY = '<alternateKeys><column name="objectid"/></alternateKeys>'
RENAME = '<columnTransforms><column source="kg" target="weight"/></columnTransforms>'
JAVA = RENAME.replace("/>", ' transformClass="org.example.Scale"/>')


def write_etl(source="", target="", rest="", option="merge"):
    return f"""<etl xmlns="http://labkey.org/etl/xml"><name>Weights</name><transforms>
      <transform id="step 1" type="org.labkey.di.pipeline.TransformTask">
        <source schemaName="shop" queryName="weights">{source}</source>
        <destination schemaName="study" queryName="weight" targetOption="{option}" bulkLoad="true">
          {target}</destination>
      </transform></transforms>{rest}</etl>""".encode()


def write_filter(column, operator, value):
    one = (
        f"<sourceFilter column={quoteattr(column)} operator={quoteattr(operator)} value={quoteattr(value)}/>"
    )
    return f"<sourceFilters>{one}</sourceFilters>"


def convert(data):
    return convert_files([("weights.xml", data)], read_schemas(["STUDY = warehouse"]))[0]


def test_every_public_file_is_valid_and_marked_where_it_needs_a_person(shared_data):
    paths = sorted((shared_data / "labkey").rglob("*.xml"))
    results = convert_files([(str(path), path.read_bytes()) for path in paths], {})
    assert Counter(one.status for one in results) == {"ready": 42, "needs_person": 104}
    assert len({one.name.lower() for one in results}) == 146
    for one in results:
        steps = load_definition(one.yaml).steps
        assert any(step.task and step.task.name == MARKER_TASK for step in steps) == bool(one.problems)


def test_a_merge_with_deletions_runs(transactional_db, acme, shop, warehouse):
    shop.query("CREATE TABLE weights (objectid TEXT, kg INTEGER, kind TEXT, modified TIMESTAMP)")
    shop.query("CREATE TABLE gone (OBJECT_ID TEXT, at TIMESTAMP)")
    warehouse.query("CREATE TABLE weight (objectid TEXT PRIMARY KEY, weight INTEGER, lab INTEGER)")

    def weigh(day, kind="it''s :a $(pet)", **weights):
        for name, kg in weights.items():
            shop.query(f"INSERT INTO weights VALUES ('{name}', {kg}, '{kind}', '2024-03-{day} 10:00:00')")

    source = write_filter("kind", "eq", "it's :a $(pet)") + write_filter("kg", "gt", "0")
    source += "<sourceColumns><column>objectid</column><column>kg</column></sourceColumns>"
    constants = '<constants><column name="lab" type="INTEGER" value="4"/></constants>'
    workflow = apply(acme, convert(write_etl(source, KEY + RENAME + constants, FILTER)).yaml)
    weigh(10, a=1, b=2, c=3, unweighed=0)
    weigh(10, kind="wild", z=9)
    run = run_now(workflow)
    assert (run.status, run.error, run.loaded) == ("success", "", 3)
    shop.query("DELETE FROM weights WHERE objectid IN ('a', 'b', 'c')")
    shop.query("INSERT INTO gone VALUES ('b', '2024-03-11 09:00:00'), ('c', '2024-03-11 09:00:00')")
    weigh(11, a=10, c=30, d=4)
    assert run_now(workflow).status == "success"
    assert warehouse.query("SELECT * FROM weight ORDER BY 1") == [("a", 10, 4), ("c", 30, 4), ("d", 4, 4)]
    assert run_now(workflow).status == "no_work"


def test_a_workflow_that_needs_java_cannot_be_saved(acme, shop, warehouse):
    with pytest.raises(InvalidDefinition, match=MARKER_TASK):
        apply(acme, convert(write_etl(target=JAVA)).yaml)


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (write_etl(target=JAVA), "org.example.Scale"),
        (write_etl(target="<hint depth='3'/>"), 'depth="3"'),
        (write_etl(target="stray"), "stray"),
        (write_etl(rest="<name>Second</name>"), "Second"),
        (write_etl().replace(b"bulkLoad", b"novelty"), "novelty"),
        (write_etl(write_filter("a", "startswith", "x")), "startswith"),
        (write_etl(write_filter("a/b", "eq", "x")), "lookup"),
        (write_etl(rest=FILTER), "See that it is unique"),
        (write_etl(option="upsert"), "upsert"),
        (write_etl(rest=FILTER, option="truncate"), "all rows"),
        (write_etl(rest=FILTER, option="append"), "key of a merge"),
        (write_etl(target=KEY.replace("objectid", "id"), rest=FILTER), "key of a merge"),
        (write_etl(rest=FILTER.replace("shop", "audit")), "one connection"),
        (write_etl(rest='<schedule><cron expression="0 0 1 15W * ?"/></schedule>'), "15W"),
        (write_etl(target='<constants><column name="a" value="{{ run.id }}"/></constants>'), "fills in"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_converted_is_marked(data, named):
    result = convert(data)
    assert result.status == "needs_person"
    assert named in result.report
    assert load_definition(result.yaml).steps[0].task.name == MARKER_TASK


@settings(max_examples=30)
@given(st.text("a0 '\"\\:;-#{}$()\n\x85é", min_size=1, max_size=12))
@example("x' OR '1'='1")
@example("$(tenant) ${tenant} {{ run.id }} :since")
def test_a_filters_value_stays_text(value):
    result = convert(write_etl(write_filter('a"b', "eq", value)))
    where = load_definition(fill_variables(result.yaml, {"tenant": "acme"})).copies["step_1"].where
    query = f'SELECT * FROM (VALUES (?), (\'other\')) t("a""b") WHERE {where}'
    assert (result.status, duckdb.execute(query, [value]).fetchall()) == ("ready", [(value,)])


@pytest.mark.parametrize(("weekday", "name"), [("1", "Sun"), ("2", "Mon"), ("7", "Sat"), ("FRI", "Fri")])
def test_weekdays_are_counted_as_quartz_counts_them(weekday, name):
    result = convert(write_etl(rest=f'<schedule><cron expression="0 15 7 ? * {weekday}"/></schedule>'))
    slot = load_definition(result.yaml).schedule.find_next_slot(datetime(2024, 1, 3, tzinfo=UTC), UTC)
    assert f"{slot:%a %H:%M}" == f"{name} 07:15"


def test_a_run_filter_loads_only_the_runs_that_are_listed(transactional_db, acme, shop, warehouse):
    shop.query("CREATE TABLE weights (kg INTEGER, run INTEGER)")
    shop.query("CREATE TABLE finished (id INTEGER)")
    shop.query("INSERT INTO weights VALUES (10, 1), (11, 1), (20, 2)")
    runs = 'runTableSchema="shop" runTable="finished" pkColumnName="id" fkColumnName="run"'
    etl = write_etl(option="append", rest=f'<incrementalFilter className="RunFilterStrategy" {runs}/>')
    workflow = apply(acme, convert(etl).yaml)
    for listed, expected in (1, [(10,), (11,)]), (2, [(10,), (11,), (20,)]):
        shop.query(f"INSERT INTO finished VALUES ({listed})")
        assert run_now(workflow).error == ""
        assert warehouse.query("SELECT kg FROM weight ORDER BY 1") == expected
    assert run_now(workflow).status == "no_work"


def test_a_file_a_truncation_and_a_procedure_run(transactional_db, acme, postgres_url, tmp_path):
    etl = b"""<etl><transforms>
      <transform><source schemaName="a" queryName="pets"/>
        <destination type="file" dir="out" fileBaseName="pets-${TransformRunId}"/></transform>
      <transform><source schemaName="a" queryName="pets"/>
        <destination type="file" fileBaseName="${Timestamp}" fileExtension="txt" columnDelimiter="|"/>
      </transform>
      <transform><destination schemaName="a" queryName="Pets" targetOption="truncate"/></transform>
      <transform type="StoredProcedure"><procedure schemaName="a" procedureName="Adopt"/></transform>
    </transforms></etl>"""
    (folder := tmp_path / "files").mkdir()
    connect(acme, "files", f"file://{folder}")
    connect(acme, "a", postgres_url)
    with psycopg.connect(postgres_url, autocommit=True) as database:
        database.execute("CREATE TABLE pets AS SELECT 1 AS id, text 'Rex' AS name")
        database.execute("CREATE PROCEDURE adopt() LANGUAGE sql AS $$ INSERT INTO pets VALUES (2, 'Tib') $$")
        run = run_now(apply(acme, convert(etl).yaml))
        assert (run.error, database.execute("TABLE pets").fetchall()) == ("", [(2, "Tib")])
    assert (folder / f"out/pets-{run.pk}.tsv").read_text() == "id\tname\n1\tRex\n"
    assert (folder / f"{run.for_date}_{run.pk}.txt").read_text() == "id|name\n1|Rex\n"


def test_a_queued_job_is_found_by_its_module():
    etl = b"""<etl><transforms>
      <transform type="TaskRefTransformStep"><taskref ref="org.labkey.di.steps.QueueJobTask">
        <settings><setting name="transformId" value="{Two}/X"/></settings></taskref></transform>
    </transforms><schedule><poll interval="5"/></schedule></etl>"""
    result, _ = convert_files([("one/x.xml", etl), ("two/x.xml", etl)], {})
    definition = load_definition(result.yaml)
    [queue] = definition.steps
    assert (result.problems, definition.schedule.every) == ([], "5m")
    assert (queue.workflow.name, queue.workflow.wait) == ("x-2", False)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'<!DOCTYPE etl [<!ENTITY a "b">]><etl>&a;</etl>', "DOCTYPE"),
        (b"<etl>", "line 1"),
        (b"<module/>", "<module>"),
        (b"<etl>" + b"<a>" * 20_000 + b"</a>" * 20_000 + b"</etl>", "10,000 elements"),
        (b" " * 1_000_001, "1,000,000 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_says_why(data, cause):
    result = convert(data)
    assert (result.status, result.yaml) == ("unreadable", "")
    assert cause in result.report


def test_the_command_overwrites_neither_a_namesake_nor_an_edited_file(tmp_path):
    for name in ("a/x.xml", "b/X.xml", "c/x-2.xml"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(write_etl())
    out = tmp_path / "out"
    command = ["import-labkey", str(tmp_path), "--out", str(out)]
    assert CliRunner().invoke(main, command).exit_code == 0
    assert {load_definition(one.read_text()).name for one in out.glob("*.yaml")} == {"x", "X-3", "x-2"}
    assert "bulkLoad" in (out / "x.report.txt").read_text()
    (out / "x.yaml").write_text("edited")
    assert "--overwrite" in CliRunner().invoke(main, command).output
    assert (out / "x.yaml").read_text() == "edited"


def test_uploads_convert_on_the_page_and_in_the_api(editor):
    def make_form(field="chosen", **more):
        contents = (write_etl(), write_etl(target="<script/>"), b"")
        return {
            field: [SimpleUploadedFile("w.xml", one) for one in contents],
            "schemas": "study=dw",
            **more,
        }

    answer = make_client(editor).post(
        "/api/v1/definitions/from-labkey/", make_form("files"), format="multipart"
    )
    results = answer.json()["results"]
    assert [one["status"] for one in results] == ["ready", "needs_person", "unreadable"]
    assert results[0]["connections"] == ["dw", "shop"]
    client = client_for(editor)
    page = client.post(IMPORT, make_form(schemas="study"))
    assert "is no mapping" in page.context["form"].non_field_errors()[0]

    kept = {"kept": page.context["kept"], "schemas": "study=dw"}
    page = client.post(IMPORT, kept)
    assert answer.json()["summary"] == {"ready": 1, "needs_person": 1, "unreadable": 1}
    assert all(text in page.text for text in ("Needs a person: 1", "others: dw, shop", "&lt;script&gt;"))
    packed = client.post(IMPORT, kept | {"download": ""}).content
    assert ZipFile(BytesIO(packed)).read("w-2.yaml").decode() == results[1]["yaml"]
    for name, count in ("other.xml", 4), ("w.xml", 1):
        more = client.post(IMPORT, kept | {"chosen": SimpleUploadedFile(name, write_etl())})
        assert len(more.context["results"]) == count
    assert "Choose them again" in client.post(IMPORT, {"kept": kept["kept"][1:]}).text

    opened = client.post("/t/acme/editor/", {"open": "", "source": results[1]["yaml"]})
    assert (opened.context["source"], opened.context.get("refusal")) == (results[1]["yaml"], None)
    problems = client.post("/t/acme/editor/check/", {"source": results[1]["yaml"]}).text
    assert ("delete the step" in problems, "install" in problems) == (True, False)


def test_a_table_that_the_etl_empties_is_marked_as_drained():
    etl = b"""<etl><transforms>
      <transform><source schemaName="a" queryName="s"/>
        <destination schemaName="a" queryName="t" targetOption="append"/></transform>
      <transform><destination schemaName="a" queryName="t" targetOption="truncate"/></transform>
    </transforms><incrementalFilter className="ModifiedSinceFilterStrategy"/></etl>"""
    assert load_definition(convert(etl).yaml).steps[0].copy_.incremental.drained
