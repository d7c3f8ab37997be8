"""Each writable connector through a real worker, with the calls that the wizard and Reset State make."""

from uuid import uuid4

from apps.connections.services import add_connection
from apps.permissions.members import command_line_member
from tests.engine.conftest import chdb  # noqa: F401
from tests.support.api import make_client
from tests.support.cast import PRICES, apply
from tests.support.running import wait_until_ended
from tests.support.stack import embedded_only

THERE_AND_BACK = """
    name: {name}
    steps:
      - id: there
        copy:
          from: {{connection: inbox, path: prices.csv}}
          to: {{connection: {name}, {key}: {place}}}
      - id: back
        copy:
          from: {{connection: {name}, {key}: {place}}}
          to: {{connection: warehouse, table: from_{name}}}
"""


@embedded_only
def test_each_is_tested_loaded_browsed_previewed_and_reset(
    acme,
    inbox,
    warehouse,
    editor,
    worker,
    tmp_path,
    make_mysql_database,
    s3_server,
    sftp_server,
    chdb,  # noqa: F811
):
    (inbox / "prices.csv").write_text(PRICES)
    chdb.rows("default", f"CREATE DATABASE {(house := f'd{uuid4().hex}')} ENGINE = Atomic")
    _, s3 = s3_server.make_folder("s3")
    _, sftp = sftp_server.make_folder("sftp")
    keys = {**sftp.options, **sftp.secrets}
    connections = {
        "mysql": {"url": make_mysql_database()},
        "duckdb": {"url": f"duckdb:///{tmp_path}/duck.duckdb"},
        "clickhouse": {"url": f"clickhouse://default@127.0.0.1:{chdb.port}/{house}"},
        "s3": {"url": s3.display_url, "password": "secret"},
        "sftp": {"url": sftp.display_url.partition("?")[0], "parts": keys},
    }
    api = make_client(editor)

    def finish(path, body):
        answer = api.post(f"/api/v1/workflows/{path}/", body)
        assert answer.status_code == 202, answer.json()
        run = wait_until_ended(acme.runs.get(pk=answer.json()["id"]), timeout=60)
        assert run.status == "success", (path, run.error)
        return run

    for name, details in connections.items():
        key, place = ("path", "goods.csv") if name in ("s3", "sftp") else ("table", "goods")
        add_connection(member=command_line_member(acme), name=name, **details)
        apply(acme, THERE_AND_BACK.format(name=name, key=key, place=place))
        base = f"/api/v1/connections/{name}"

        finish(f"{name}/run", {})

        assert warehouse.query(f"SELECT sum(price) FROM from_{name}") == [(49.75,)], name
        assert api.post(f"{base}/test/").status_code == 200, name
        assert place in api.get(f"{base}/tables/").text, name
        assert "Windlass" in api.post(f"{base}/preview/", {key: place}).text, name
        if key == "table":
            change = {"operation": "add", "column": "note", "type": "text", "when_free": True}
            finish(f"{name}/alter", {"connection": name, "table": place, **change})
        assert finish(f"{name}/reset", {"truncate": True}).deleted == (6 if key == "table" else 3)
