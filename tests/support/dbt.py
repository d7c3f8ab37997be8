"""A small dbt project, the real dbt, and a stand-in that only leaves the artifacts that a test gives it."""

import json
import sys
from pathlib import Path

from apps.engine.programs.catalog import DbtProject, Programs
from tests.support.programs import find_program

PROJECT = {
    "dbt_project.yml": "name: shop\nprofile: shop\nmodels: {shop: {+materialized: table}}\n"
    "flags: {log_level: error}",
    "seeds/regions.csv": "id,name\n1,north\n2,south\n",
    "models/cleaned.sql": "{{ config(materialized='ephemeral') }} SELECT * FROM {{ source('raw', 'sales') }}",
    "models/orders.sql": "SELECT id, amount, $${{ var('note', '') }}$$ AS note FROM {{ ref('cleaned') }}",
    "models/revenue.sql": "SELECT count(*) AS orders FROM {{ ref('orders') }}",
    "models/amounts.sql": "SELECT amount::int FROM {{ source('raw', 'sales') }}",
    "models/largest.sql": "SELECT max(amount) FROM {{ ref('amounts') }}",
    "models/slow.sql": "SELECT 1 AS one FROM {{ ref('regions') }}, pg_sleep(600)",
    "models/schema.yml": """
sources:
  - name: raw
    schema: public
    config: {loaded_at_field: at, freshness: {error_after: {count: 1, period: day}}}
    tables: [{name: sales}, {name: gone}]
models:
  - name: orders
    columns:
      - {name: id, data_tests: [not_null]}
      - {name: amount, data_tests: [{unique: {config: {severity: warn}}}]}
""",
}
TIMING = {"started_at": "2026-03-01T02:00:00Z", "completed_at": "2026-03-01T02:00:01Z"}
STAND_IN = """#!{python} -IS
import json, os, pathlib, shutil, sys
options = dict(one[2:].split("=", 1) for one in sys.argv if one.startswith("--") and "=" in one)
scratch = pathlib.Path(options["target-path"]).parent
files = {{path.name: path.read_text() for path in scratch.iterdir()}}
pathlib.Path("seen.json").write_text(json.dumps([sys.argv[1:], dict(os.environ), files]))
print("line\\n" * int(os.environ.get("LINES", 0)))
shutil.copytree("left", scratch, dirs_exist_ok=True)
sys.exit(int(pathlib.Path("exit").read_text()))
"""


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def install_project(folder):
    dbt = find_program("dbt", also_in=[Path(__file__).parents[2] / ".venv/dbt/bin"])
    write_files(folder, PROJECT)
    return Programs(dbt={"shop": DbtProject(folder=folder, program=dbt)})


def install_stand_in(folder, artifacts, exit_code=0, **options):
    """It writes its arguments, its environment and the files that it was given to seen.json."""
    files = {"dbt_project.yml": "", "dbt": STAND_IN.format(python=sys.executable), "exit": str(exit_code)}
    write_files(folder, files | {"left/.keep": ""} | {f"left/{name}": one for name, one in artifacts.items()})
    (folder / "dbt").chmod(0o755)
    return Programs(dbt={"shop": DbtProject(folder=folder, program=str(folder / "dbt"), **options)})


def make_artifacts(*nodes, database="dw"):
    """Each node is a short id such as model.orders, its status (None if not selected), and what it needs."""

    def expand(short):
        return short.replace(".", ".shop.", 1)

    manifest, results = {}, []
    for short, status, *needs in nodes:
        kind, name = short.split(".")
        manifest[expand(short)] = {"name": name, "depends_on": {"nodes": [*map(expand, needs)]}}
        if kind == "model":
            manifest[expand(short)] |= {
                "database": database,
                "schema": "s",
                "alias": name,
                "relation_name": f'"{database}"."s"."{name}"',
            }
        if status:
            message = "Database Error in model x (x.sql)\n  bad value “4111”" if status == "error" else None
            result = {"unique_id": expand(short), "status": status, "message": message, "failures": 3}
            results.append(result | {"timing": [] if status == "skipped" else [TIMING]})
    metadata = {"invocation_id": "this run"}
    return {
        "target/manifest.json": {"metadata": metadata, "nodes": manifest},
        "target/run_results.json": {"metadata": metadata, "results": results},
    }


def make_log(*events):
    lines = ({"info": {"name": name, "invocation_id": "this run"}, "data": data} for name, data in events)
    return {"logs/dbt.log": "".join(f"{json.dumps(line)}\n" for line in lines)}
