import pytest
from playwright.sync_api import expect

from tests.support.pages import sign_in


@pytest.mark.parametrize("path", ["connections/add/", "new/connection/"])
def test_a_form_shows_the_parts_that_the_url_takes(page, live_server, editor, path):
    sign_in(page, f"{live_server.url}/t/acme/{path}", editor)
    token_url, client_secret = page.get_by_label("Token URL"), page.get_by_label("Client secret")
    expect(token_url).to_be_hidden()

    page.locator("[name=url]").fill("https://api.example.com/v1")
    expect(page.get_by_label("Host key", exact=True)).to_be_hidden()
    expect(client_secret).to_be_hidden()
    token_url.fill("https://login.example.com/token")
    expect(client_secret).to_be_visible()
    expect(client_secret).to_have_attribute("type", "password")
