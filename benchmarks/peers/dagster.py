"""Dagster, triggered through its webserver's GraphQL API, and called as a library."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import httpx

from benchmarks.peers.environments import prepare_environment
from benchmarks.peers.homes import Home, Runners, open_home
from benchmarks.runs.shapes import Ending, Shape
from tests.support.programs import free_port
from tests.support.servers import Postgres

# The newest release that dagster-postgres allows.
VERSION = "1.13.27"
REQUIREMENTS = (f"dagster=={VERSION}", f"dagster-webserver=={VERSION}", "dagster-postgres==0.29.27")
INSTANCE = {
    "telemetry": {"enabled": False},
    # The default queues a run for the daemon, which looks every five seconds. This launches it at once.
    "run_coordinator": {"module": "dagster._core.run_coordinator", "class": "DefaultRunCoordinator"},
}
MULTIPROCESS: dict[str, Any] = {"multiprocess": {"start_method": {"forkserver": {}}}}
IN_PROCESS: dict[str, Any] = {"in_process": {}}
LAUNCH = """mutation ($run: ExecutionParams!) {
  answer: launchRun(executionParams: $run) { __typename ... on LaunchRunSuccess { run { id } } }
}"""
READ = "query ($id: ID!) { answer: runOrError(runId: $id) { ... on Run { FIELDS } } }"


class DagsterRunner:
    def __init__(self, api: httpx.Client, executor: dict[str, Any]) -> None:
        self.api, self.executor = api, executor

    def start(self, workflow: str) -> str:
        place = {"repositoryLocationName": "dagster_jobs", "repositoryName": "__repository__"}
        config = {"execution": {"config": self.executor}}
        answer = self._ask(LAUNCH, run={"selector": {**place, "jobName": workflow}, "runConfigData": config})
        if "run" not in answer:
            raise SystemExit(f"Dagster did not launch {workflow}: {answer}")
        return str(answer["run"]["id"])

    def read_ending(self, run: str) -> Ending | None:
        record = self._ask(READ.replace("FIELDS", "status endTime"), id=run)
        if record["status"] in ("FAILURE", "CANCELED"):
            raise SystemExit(f"Dagster's run ended as {record['status']}.")
        if record["status"] != "SUCCESS":
            return None
        steps = self._ask(READ.replace("FIELDS", "stepStats { stepKey status }"), id=run)["stepStats"]
        return Ending(record["endTime"], [step["stepKey"] for step in steps if step["status"] == "SUCCESS"])

    def _ask(self, query: str, **variables: Any) -> Any:
        return self.api.post("graphql", json={"query": query, "variables": variables}).json()["data"][
            "answer"
        ]


@contextmanager
def open_dagster(shapes: Sequence[Shape]) -> Iterator[Runners]:
    """Its time per step goes largely to storing events, so both kinds of storage get their chance."""
    programs = prepare_environment("dagster", *REQUIREMENTS)
    with (
        Postgres().running() as postgres,
        open_home(programs, "dagster_jobs.py", shapes) as sqlite_home,
        open_home(programs, "dagster_jobs.py", shapes) as postgres_home,
    ):
        url = postgres.create_database().replace("://", "+psycopg2://")
        on_sqlite = _serve(sqlite_home, INSTANCE)
        on_postgres = _serve(postgres_home, INSTANCE | {"storage": {"postgres": {"postgres_url": url}}})
        yield {
            f"Dagster {VERSION}, multiprocess, PostgreSQL": DagsterRunner(on_postgres, MULTIPROCESS),
            f"Dagster {VERSION}, in-process, PostgreSQL": DagsterRunner(on_postgres, IN_PROCESS),
            f"Dagster {VERSION}, in-process, SQLite": DagsterRunner(on_sqlite, IN_PROCESS),
            "Dagster, `execute_in_process`, PostgreSQL": postgres_home.call_directly(
                "dagster_jobs.py", "--record"
            ),
            "Dagster, `execute_in_process`, no history": sqlite_home.call_directly("dagster_jobs.py"),
        }


def _serve(home: Home, instance: dict[str, Any]) -> httpx.Client:
    (home.folder / "dagster.yaml").write_text(json.dumps(instance))
    home.env |= {"DAGSTER_HOME": str(home.folder), "DAGSTER_DISABLE_TELEMETRY": "1"}
    port = free_port()
    home.serve("dagster-webserver", "--module-name", "dagster_jobs", "--host", "127.0.0.1", "--port", port)
    api = home.connect(f"http://127.0.0.1:{port}")
    home.wait_until(lambda: api.get("server_info"), "Dagster")
    return api
