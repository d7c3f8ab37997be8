"""Dagster, triggered through its webserver's GraphQL API, and called as a library."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import httpx

from benchmarks.peers.environments import prepare_environment
from benchmarks.peers.homes import Runners, open_home
from benchmarks.shapes import Ending, Shape
from tests.support.programs import free_port

VERSION = "1.13.33"
INSTANCE = {
    "telemetry": {"enabled": False},
    # The default queues a run for the daemon, which looks every five seconds. This launches it at once.
    "run_coordinator": {"module": "dagster._core.run_coordinator", "class": "DefaultRunCoordinator"},
}
EXECUTORS: dict[str, dict[str, Any]] = {
    "multiprocess executor": {"multiprocess": {"start_method": {"forkserver": {}}}},
    "in-process executor": {"in_process": {}},
}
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
    programs = prepare_environment("dagster", f"dagster=={VERSION}", f"dagster-webserver=={VERSION}")
    with open_home(programs, "dagster_jobs.py", shapes) as home:
        (home.folder / "dagster.yaml").write_text(json.dumps(INSTANCE))
        home.env |= {"DAGSTER_HOME": str(home.folder), "DAGSTER_DISABLE_TELEMETRY": "1"}
        port = free_port()
        home.serve(
            "dagster-webserver", "--module-name", "dagster_jobs", "--host", "127.0.0.1", "--port", port
        )
        api = home.connect(f"http://127.0.0.1:{port}")
        home.wait_until(lambda: api.get("server_info"), "Dagster")
        yield {
            **{
                f"Dagster {VERSION}, {title}": DagsterRunner(api, config)
                for title, config in EXECUTORS.items()
            },
            "Dagster, `execute_in_process`": home.call_directly("dagster_jobs.py", "--record"),
            "Dagster, `execute_in_process` keeping no history": home.call_directly("dagster_jobs.py"),
        }
