"""A script that uses a site's API."""

import time

import httpx

from tests.support.waiting import wait_for

TOKEN, REVOKED_TOKEN, OTHER_TOKEN = (f"tp_{n}-made-up-token-for-the-upgrade-test" for n in (1, 2, 3))


class Api:
    def __init__(self, url, token=TOKEN):
        headers = {"Authorization": f"Bearer {token}", "Connection": "close"}
        self.call = httpx.Client(
            base_url=f"{url}/api/v1/", headers=headers, timeout=120, trust_env=False
        ).request

    def ask(self, method, path, **options):
        response = self.call(method, path, **options)
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"
        return response

    def get(self, path):
        return self.ask("GET", path).json()

    def post(self, path, **body):
        return self.ask("POST", path, json=body).json()

    def wait(self, run):
        def look():
            found = self.get(f"runs/{run['id']}/")
            return found if found["finished_at"] else time.sleep(0.1)

        return wait_for(look, timeout=180, what=f"run {run['id']}")

    def finish(self, *runs):
        """Wait for the runs, which must end well."""
        ended = [self.wait(run) for run in runs]
        failures = {run["workflow"]: (run["status"], run["error"]) for run in ended if run["error"]}
        assert not failures
        assert {run["status"] for run in ended} <= {"success", "warning", "no_work"}
        return ended

    def run(self, *workflows):
        return self.finish(*[self.post(f"workflows/{name}/run/") for name in workflows])
