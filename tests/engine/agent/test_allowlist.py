"""An agent's own limits, as the guard applies them. No connection is opened, and no name is looked up."""

import ipaddress
import socket
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.engine import allowlist, guard
from apps.engine.allowlist import Allowlist, parse_address_rule
from apps.engine.endpoints import Access, parse_url
from apps.engine.errors import StepError

HOSTS = {"db.test": ["10.1.0.5"], "two.test": ["10.1.0.6", "10.2.0.6"], "six.test": ["fd00::6"]}


@pytest.fixture
def limit(monkeypatch):
    def look_up(host, port, **options):
        return [(0, 0, 0, "", (address, 0)) for address in HOSTS.get(host.lower(), [host])]

    def limit(*addresses, folders=(), private=()):
        listed = Allowlist(tuple(map(parse_address_rule, addresses)), tuple(folders), tuple(private))
        monkeypatch.setattr(allowlist, "current", listed)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return limit


def is_allowed(url, inside=None, trusted=True):
    endpoint = replace(parse_url("shop", url), access=Access(trusted=trusted))
    try:
        if inside:
            guard.resolve_inside(endpoint, inside)
        else:
            (guard.resolve_path if endpoint.path else guard.resolve_server)(endpoint)
    except StepError as error:
        assert error.code in ("address_refused", "path_refused")
        return False
    return True


@pytest.mark.parametrize(
    ("rule", "allowed", "refused"),
    [
        ("DB.test", "db.test:1", "10.1.0.5"),
        ("db.test:5432", "db.test", "db.test:5433"),
        ("10.1.0.0/16", "db.test", "two.test"),
        ("10.1.0.5:5432", "[::ffff:10.1.0.5]", "10.1.0.6"),
        ("[fd00::/8]:5432", "six.test", "db.test"),
        ("fd00::6", "six.test:1", "[fd00::7]"),
        ("*:5432", "two.test", "%2Fsockets"),
        ("/sockets", "%2Fsockets", "db.test"),
    ],
)
def test_even_a_trusted_connection_reaches_only_what_is_listed(limit, rule, allowed, refused):
    limit()
    assert is_allowed(f"postgresql://me@{refused}/db")

    limit(rule)

    assert is_allowed(f"postgresql://me@{allowed}/db")
    assert not is_allowed(f"postgresql://me@{refused}/db")


def test_the_list_opens_nothing_that_the_portal_has_not_allowed(limit, tmp_path):
    limit("db.test", folders=[tmp_path])

    assert not is_allowed("postgresql://me@db.test/db", trusted=False)
    assert not is_allowed(f"file://{tmp_path}", trusted=False)


def test_listing_only_addresses_closes_all_folders_and_the_reverse(limit, tmp_path):
    limit("db.test")
    assert not is_allowed(f"file://{tmp_path}")

    limit(folders=[tmp_path])
    assert not is_allowed("postgresql://me@db.test/db")


def test_neither_a_link_nor_a_like_name_leaves_a_listed_folder(limit, tmp_path):
    (drop := tmp_path / "drop").mkdir()
    (drop / "out").symlink_to(tmp_path)
    limit(folders=[drop])

    assert is_allowed(f"sqlite:///{drop}/new/warehouse.db")
    for path in "drop/out", "drop/..", "dropped":
        assert not is_allowed(f"file://{tmp_path}/{path}")


def test_the_agents_own_files_stay_closed_inside_a_listed_folder(limit, tmp_path):
    (secrets := tmp_path / "secrets.toml").write_text("")
    (tmp_path / "copy.csv").hardlink_to(secrets)
    limit(folders=[tmp_path], private=[secrets, tmp_path / "state"])

    assert is_allowed(f"file://{tmp_path}", "orders.csv")
    for name in "secrets.toml", "copy.csv", "state/grant.json", f"{guard.SCRATCH_PREFIX}1/rows":
        assert not is_allowed(f"file://{tmp_path}", name)


@pytest.mark.parametrize("closed", ["system/app", "home/.keys"])
def test_the_systems_folders_and_hidden_ones_at_home_must_be_listed_themselves(
    limit, tmp_path, monkeypatch, closed
):
    monkeypatch.setattr(allowlist, "SYSTEM_FOLDERS", [tmp_path / "system"])
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    for folders in [], [tmp_path]:
        limit(folders=folders)
        assert is_allowed(f"file://{tmp_path}", "home/drop/.towpath/ledger")
        assert not is_allowed(f"file://{tmp_path}", f"{closed}/file")

    limit(folders=[tmp_path / closed])
    assert is_allowed(f"file://{tmp_path}/{closed}", "file")


@pytest.mark.parametrize(
    "text", ["", "db:0", "db:70000", "10.1.0", "10.1.0.0/33", "*.test", "https://db", "a,b"]
)
def test_a_mistyped_rule_is_refused(text):
    with pytest.raises(ValueError, match="must look like"):
        parse_address_rule(text)


@given(st.integers(0, 2**32 - 1), st.integers(0, 32), st.integers(0, 31), st.integers(1, 65534))
def test_a_network_rule_allows_an_address_only_if_its_leading_bits_match(number, prefix, bit, port):
    listed = Allowlist((parse_address_rule(f"{ipaddress.IPv4Address(number)}/{prefix}:{port}"),))
    flipped = ipaddress.IPv4Address(number ^ (1 << (31 - bit)))

    assert listed.allows_server("db.test", port, [flipped]) == (bit >= prefix)
    assert not listed.allows_server("db.test", port + 1, [flipped])
