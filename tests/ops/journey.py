"""What a new user does: set up a tenant, load a CSV file, and sign in."""

import re
import sqlite3
from contextlib import closing
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, Request, build_opener

PRICES = [("01569", 3), ("A-2", 40)]
WORKFLOW = """\
name: prices
steps:
  - id: load
    copy:
      from: {connection: inbox, path: prices.csv}
      to: {connection: warehouse, table: prices, mode: replace}
"""


def set_up_prices(towpath, folder):
    (folder / "inbox").mkdir()
    (folder / "inbox" / "prices.csv").write_text("sku,cents\n01569,3\nA-2,40\n")
    (folder / "prices.yaml").write_text(WORKFLOW)
    towpath.run("tenant", "add", "acme")
    towpath.run("connection", "add", "inbox", f"file://{folder}/inbox", "--tenant", "acme")
    towpath.run("connection", "add", "warehouse", f"sqlite:///{folder}/warehouse.db", "--tenant", "acme")
    towpath.run("apply", folder / "prices.yaml", "--tenant", "acme")


def read_prices(folder):
    with closing(sqlite3.connect(folder / "warehouse.db")) as warehouse:
        return warehouse.execute("SELECT sku, cents FROM prices ORDER BY sku").fetchall()


class Visitor:
    """Keeps cookies and follows redirects. Any status from 400 up raises."""

    def __init__(self, url):
        self.url = url
        self._opener = build_opener(ProxyHandler({}), HTTPCookieProcessor())

    def fetch(self, path, form=None, **headers):
        body = None if form is None else urlencode(form).encode()
        with self._opener.open(Request(self.url + path, body, headers)) as response:
            return response.read().decode(errors="replace")

    def sign_in(self, username, password):
        token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', self.fetch("/sign-in/"))[1]
        page = self.fetch(
            "/sign-in/", {"login": username, "password": password, "csrfmiddlewaretoken": token}
        )
        assert 'name="password"' not in page
        return page


def find_password(output, username):
    return re.search(rf"^{username}\s+(\S+)", output, re.MULTILINE)[1]
