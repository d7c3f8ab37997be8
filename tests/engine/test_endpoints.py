from dataclasses import replace
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.engine.endpoints import Endpoint, parse_url, scrub
from apps.engine.errors import StepError


@pytest.mark.parametrize(
    "url",
    [
        "postgres://a%40b:hunter2@db.example:6543/my%20shop?sslmode=require",
        "postgresql://me@[2001:db8::1]/shop?password=hunter2",
        "postgresql:///shop?host=/run/Sockets",
        "sqlite:////data/my shop#1.db",
        "file:///data/inbox/",
    ],
)
def test_the_displayed_url_has_everything_but_the_secret(url):
    endpoint = parse_url("shop", url)

    assert parse_url("shop", endpoint.display_url) == replace(endpoint, secrets={})
    assert "hunter2" not in endpoint.display_url + repr(endpoint)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("gopher://me:hunter2@db/shop", "must look like"),
        ("postgresql://me:hunter2/x@db/shop", "%2F"),
        ("postgresql://me:12#hunter2@db/shop", "%23"),
        ("postgresql://me:hunter2@db/shop?passfile=x", "not allowed"),
        ("postgresql://me:hunter2@db/shop?sslmode=yes", "sslmode"),
        ("postgresql://me:hunter2@a,b/shop", "one host"),
        ("postgresql://me:hunter2@db", "no database"),
        ("sqlite:///shop.db", "four slashes"),
        ("file://inbox", "absolute"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, cause):
    with pytest.raises(StepError, match=cause) as caught:
        parse_url("shop", url)

    assert "hunter2" not in caught.value.message


def with_password(password):
    return [Endpoint("shop", "postgresql", secrets={"password": password})]


@given(st.text("$%+ /\\'aé@", min_size=4))
def test_a_password_is_masked_in_any_encoding(password):
    for encoded in (password, quote(password), quote_plus(password), quote(password, safe="").lower()):
        assert scrub(f"<{encoded}>", with_password(password)) == "<***>"


def test_a_short_or_empty_password_leaves_logs_readable():
    assert scrub("a table at me:a@db", with_password("a") + with_password("")) == "a table at me:***@db"


@pytest.mark.parametrize("echo", [r"p\/\u00e4\u003Cs&s", "p/ä&lt;s&amp;s", "cC/DpDxzJnM="])
def test_a_password_is_masked_in_json_html_and_base64(echo):
    endpoint = parse_url("api", "https://ada:p%2F%C3%A4%3Cs%26s@example.com")
    assert scrub(f"got {echo}.", [endpoint]) == "got ***."
