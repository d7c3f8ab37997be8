import yaml

from tests.support.cast import connect
from tests.support.pages import client_for
from tests.support.web import serve_pages


def test_a_web_service_is_previewed_and_its_paging_is_kept(answered, acme, editor, warehouse):
    client = client_for(editor)
    with serve_pages() as server:
        server.answer = lambda query: {"data": [{"boat": "Ada"}] * (query.get("p", "1") == "1")}
        connect(acme, "api", server.url)
        client.post("/t/acme/new/", {"connection": "api"})
        assert "Which paths" in client.get("/t/acme/new/choose/").text
        client.post("/t/acme/new/choose/", {"paths": "boats\r\n"})
        assert [field.name for field in client.get("/t/acme/new/preview/").context["asked"]] == ["records"]
        options = {"records": "data", "page_parameter": "p", "query": "limit=5", "check_total": "False"}
        assert ">Ada<" in client.post("/t/acme/new/preview/", options, follow=True).text
        client.post("/t/acme/new/preview/", options | {"go": "next"})
    client.post("/t/acme/new/load/", {"go": "next", "connection": "warehouse"})

    [step] = yaml.safe_load(client.get("/t/acme/new/review/").context["definition"])["steps"]
    http = {"query": {"limit": "5"}, "page_parameter": "p", "check_total": False}
    assert step["copy"]["from"] == {"connection": "api", "path": "boats", "records": "data", "http": http}
