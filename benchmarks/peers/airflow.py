"""Airflow with LocalExecutor on PostgreSQL, triggered through its REST API."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

import httpx

from benchmarks.peers.environments import prepare_environment
from benchmarks.peers.homes import Runners, open_home
from benchmarks.runs.shapes import Ending, Shape
from tests.support.programs import free_port
from tests.support.servers import Postgres

VERSION = "3.3.2"
SETTINGS = {
    "CORE__EXECUTOR": "LocalExecutor",
    "CORE__PARALLELISM": "8",
    "CORE__LOAD_EXAMPLES": "false",
    "CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
    "CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "true",
    "CORE__HOSTNAME_CALLABLE": "socket.gethostname",
    "SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.05",
    "DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
    "API__MAXIMUM_PAGE_LIMIT": "1000",
}


class AirflowRunner:
    def __init__(self, api: httpx.Client) -> None:
        self.api = api

    def start(self, workflow: str) -> str:
        runs = f"api/v2/dags/{workflow}/dagRuns"
        run = secrets.token_hex(8)
        self.api.post(runs, json={"dag_run_id": run, "logical_date": None})
        return f"{runs}/{run}"

    def read_ending(self, run: str) -> Ending | None:
        record = self.api.get(run).json()
        if record["state"] == "failed":
            raise SystemExit(f"Airflow's {record['dag_id']} failed.")
        if record["state"] != "success":
            return None
        tasks = self.api.get(f"{run}/taskInstances?state=success&limit=1000").json()["task_instances"]
        return Ending(datetime.fromisoformat(record["end_date"]).timestamp(), [t["task_id"] for t in tasks])


@contextmanager
def open_airflow(shapes: Sequence[Shape]) -> Iterator[Runners]:
    programs = prepare_environment("airflow", f"apache-airflow[postgres]=={VERSION}")
    with Postgres().running() as postgres, open_home(programs, "airflow_dags.py", shapes) as home:
        port = free_port()
        url = f"http://127.0.0.1:{port}"
        dags = home.folder / "dags"
        dags.mkdir()
        (home.folder / "airflow_dags.py").rename(dags / "airflow_dags.py")
        settings = SETTINGS | {
            "DATABASE__SQL_ALCHEMY_CONN": postgres.create_database().replace("://", "+psycopg2://"),
            "CORE__EXECUTION_API_SERVER_URL": f"{url}/execution/",
            "API__BASE_URL": url,
            "API_AUTH__JWT_SECRET": secrets.token_hex(32),
        }
        home.env |= {f"AIRFLOW__{name}": value for name, value in settings.items()}
        home.env["AIRFLOW_HOME"] = str(home.folder)
        home.run("airflow", "db", "migrate")
        home.serve("airflow", "api-server", "--host", "127.0.0.1", "--port", port)
        home.serve("airflow", "dag-processor")
        # Its log server would listen on every address.
        home.serve("airflow", "scheduler", "--skip-serve-logs")
        api = home.connect(url)
        token = home.wait_until(lambda: api.get("auth/token").json()["access_token"], "Airflow")
        api.headers["Authorization"] = f"Bearer {token}"
        home.wait_until(lambda: api.get("api/v2/dags").json()["total_entries"] > len(shapes), "its DAGs")
        yield {f"Airflow {VERSION}, LocalExecutor": AirflowRunner(api)}
