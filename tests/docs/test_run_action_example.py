"""The run action of docs/extending.md, added to a real web server as its one file."""

import re

import httpx

from apps.permissions.tokens import create_token
from apps.runs.models import Run
from tests.deploy.compose_runner import CHECKOUT
from tests.support.pages import add_run, client_for

EXAMPLE = re.compile(r"```python\n# apps/execution/actions/(\w+\.py)\n(.*?)```", re.DOTALL)
# Stands in for saving the file in the checkout, which other tests are using.
EXTEND_PACKAGE = "from apps.execution import actions\nactions.__path__.append({!r})\n"


def test_the_example_gets_its_menu_entry_dialogs_and_endpoints(
    portal_command, tmp_path, prices, operator, viewer, site_admin
):
    name, source = EXAMPLE.search((CHECKOUT / "docs/extending.md").read_text()).groups()
    (added := tmp_path / "actions").mkdir()
    (added / name).write_text(source)
    (tmp_path / "sitecustomize.py").write_text(EXTEND_PACKAGE.format(str(added)))
    server = portal_command.start("web", "--port", 0, "--processes", 1, PYTHONPATH=f"{tmp_path}:{CHECKOUT}")
    on_page, in_list, by_api, in_bulk, untouched = (add_run(prices, "failed").pk for _ in range(5))
    succeeded = add_run(prices).pk
    url = server.wait_until_ready().url

    def show(member, path, site="t/acme"):
        cookies = {"sessionid": client_for(member).cookies["sessionid"].value}
        return httpx.get(f"{url}/{site}/runs/{path}", cookies=cookies, timeout=60)

    def confirm(path):
        dialog = show(operator, path)
        fields = dict(re.findall(r'<input type="hidden" name="(\w+)" value="(.*?)"', dialog.text))
        cookies = {"sessionid": client_for(operator).cookies["sessionid"].value, **dialog.cookies}
        return httpx.post(dialog.url, data=fields, cookies=cookies)

    def call(member, path, **body):
        headers = {"Authorization": f"Bearer {create_token(member=member)[1]}"}
        return httpx.post(f"{url}/api/v1/runs/{path}", json=body, headers=headers)

    assert f'href="/t/acme/runs/{on_page}/acknowledge/' in show(operator, f"{on_page}/menu/").text
    assert "Acknowledge <small>Your role may not run lake" in show(viewer, f"{on_page}/menu/").text
    assert "Only a run that failed" in show(operator, f"{succeeded}/acknowledge/").text
    assert "/t/acme/runs/acknowledge/" in show(operator, "").text
    assert "Acknowledge 1 run" in show(site_admin, f"acknowledge/?ids={in_list}", site="admin").text
    assert confirm(f"{on_page}/acknowledge/").headers["Location"] == f"/t/acme/runs/{on_page}/"
    assert confirm(f"acknowledge/?ids={in_list},{succeeded}").status_code == 302

    note = f"Acknowledged by {operator}."
    assert call(operator, f"{by_api}/acknowledge/").json()["note"] == note
    assert call(viewer, f"{untouched}/acknowledge/").status_code == 403
    assert call(operator, f"{succeeded}/acknowledge/").status_code == 409
    results = call(operator, "acknowledge/", ids=[in_bulk, succeeded]).json()["results"]
    assert [one["done"] for one in results] == [True, False]

    noted = dict(Run.objects.exclude(note="").values_list("pk", "note"))
    assert noted == dict.fromkeys([on_page, in_list, by_api, in_bulk], note)
    paths = httpx.get(f"{url}/api/openapi.json", timeout=60).json()["paths"]
    assert paths["/api/v1/runs/{id}/acknowledge/"]["post"]["summary"] == "Acknowledge a run"
    assert paths["/api/v1/runs/acknowledge/"]["post"]["operationId"] == "runs_acknowledge_several"
