"""Prefect with a server on PostgreSQL: a served deployment triggered through its API, and a plain call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

import httpx

from benchmarks.peers.environments import prepare_environment
from benchmarks.peers.homes import Runners, open_home
from benchmarks.runs.shapes import WARM_UP, Ending, Shape
from tests.support.programs import free_port
from tests.support.servers import Postgres

VERSION = "3.9.9"
SETTINGS = {
    "SERVER_ANALYTICS_ENABLED": "false",
    "CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "SERVER_UI_ENABLED": "false",
    "SERVER_API_DEFAULT_LIMIT": "1000",
}


class PrefectRunner:
    def __init__(self, api: httpx.Client, deployment: str, shapes: Sequence[Shape]) -> None:
        self.api, self.deployment = api, deployment
        self.sizes = {shape.name: len(shape.needs) for shape in (WARM_UP, *shapes)}

    def start(self, workflow: str) -> str:
        body = {"parameters": {"name": workflow}}
        return str(self.api.post(f"deployments/{self.deployment}/create_flow_run", json=body).json()["id"])

    def read_ending(self, run: str) -> Ending | None:
        record = self.api.get(f"flow_runs/{run}").json()
        if record["state_type"] in ("FAILED", "CRASHED", "CANCELLED"):
            raise SystemExit(f"Prefect's run ended as {record['state_type']}.")
        if record["state_type"] != "COMPLETED":
            return None
        wanted = {
            "flow_runs": {"id": {"any_": [run]}},
            "task_runs": {"state": {"type": {"any_": ["COMPLETED"]}}},
        }
        tasks = self.api.post("task_runs/filter", json=wanted).json()
        # The server records tasks some time after their flow has ended. That wait is not counted.
        if len(tasks) < self.sizes[record["parameters"]["name"]]:
            return None
        return Ending(
            datetime.fromisoformat(record["end_time"]).timestamp(), [task["name"] for task in tasks]
        )


@contextmanager
def open_prefect(shapes: Sequence[Shape]) -> Iterator[Runners]:
    programs = prepare_environment("prefect", f"prefect=={VERSION}")
    with Postgres().running() as postgres, open_home(programs, "prefect_flows.py", shapes) as home:
        port = free_port()
        url = f"http://127.0.0.1:{port}/api"
        settings = SETTINGS | {
            "HOME": str(home.folder),
            "API_URL": url,
            "SERVER_DATABASE_CONNECTION_URL": postgres.create_database().replace("://", "+asyncpg://"),
        }
        home.env |= {f"PREFECT_{name}": value for name, value in settings.items()}
        home.serve("prefect", "server", "start", "--host", "127.0.0.1", "--port", port)
        api = home.connect(url)
        home.wait_until(lambda: api.get("ready"), "Prefect")
        home.serve("python", "prefect_flows.py", "--serve")
        deployment = home.wait_until(
            lambda: api.get("deployments/name/shape/served").json()["id"], "its flow"
        )
        yield {
            f"Prefect {VERSION}, served deployment": PrefectRunner(api, deployment, shapes),
            "Prefect, calling the flow": home.call_directly("prefect_flows.py"),
        }
