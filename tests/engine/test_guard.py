"""These tests check the guard's decisions. No connection is opened, and no name is really looked up."""

import socket
from dataclasses import replace

import pytest

from apps.engine import guard
from apps.engine.endpoints import Access, Endpoint, parse_url
from apps.engine.errors import StepError

HOSTS = {"public.test": ["8.8.8.8"], "both.test": ["8.8.8.8", "10.0.0.1"], "portal.test": ["10.0.0.5"]}
PORTAL = ("postgres://towpath@portal.test/towpath", "redis://127.0.0.1:6379/0")


@pytest.fixture(autouse=True)
def fake_dns(monkeypatch):
    real = socket.getaddrinfo

    def look_up(host, port, **options):
        names = HOSTS.get(host, [host])
        return [entry for name in names for entry in real(name, port, flags=socket.AI_NUMERICHOST, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)


def endpoint(url, **access):
    return replace(parse_url("shop", url), access=Access(portal_urls=PORTAL, **access))


def decide(place, **access):
    return guard.resolve_server(endpoint(f"postgresql://me@{place}", **access))


def test_a_tenant_reaches_public_addresses_and_its_own_networks():
    assert decide("public.test/db") == ["8.8.8.8"]
    assert decide("10.1.2.3/db", networks=("10.1.0.0/16",)) == ["10.1.2.3"]


@pytest.mark.parametrize(
    "host",
    ["127.0.0.1", "2130706433", "0.0.0.0", "[::1]", "[::ffff:10.0.0.1]", "both.test", "%2Frun", "%40name"],
)
def test_only_a_trusted_connection_reaches_private_addresses(host):
    decide(f"{host}/db", trusted=True)

    with pytest.raises(StepError, match="site admin"):
        decide(f"{host}/db", networks=("10.1.0.0/16",))


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("169.254.1.1/db", "link-local"),
        ("[fe80::1]/db", "link-local"),
        ("[64:ff9b::a9fe:101]/db", "link-local"),
        ("10.0.0.5:5432/towpath", "own database"),
        ("127.0.0.2:6379/db", "own broker"),
        ("%2Frun:6379/db", "own broker"),
        ("nowhere.test/db", "not found"),
    ],
)
def test_some_places_are_refused_to_everyone(place, cause):
    with pytest.raises(StepError, match=cause):
        decide(place, trusted=True, networks=("0.0.0.0/0",))


def test_another_database_on_the_portals_server_is_allowed():
    assert decide("portal.test/warehouse", trusted=True) == ["10.0.0.5"]


def test_a_tenants_paths_stay_in_its_folders(tmp_path):
    inbox = tmp_path / "acme"
    inbox.mkdir()
    (inbox / "out").symlink_to(tmp_path)
    allowed = endpoint(f"file://{inbox}", folders=(inbox,))

    assert guard.resolve_inside(allowed, "in/a.csv") == inbox / "in" / "a.csv"
    for relative in ("../a.csv", "out/a.csv", str(tmp_path / "a.csv")):
        with pytest.raises(StepError, match="leads outside"):
            guard.resolve_inside(allowed, relative)
    for url in (f"file://{inbox}2", f"sqlite:///{inbox}/out/a.db"):
        with pytest.raises(StepError, match="outside the folders"):
            guard.resolve_path(endpoint(url, folders=(inbox,)))


@pytest.mark.parametrize("relative", ["portal.db", "portal.db-wal", "keys/secret"])
def test_the_portals_files_are_refused_inside_a_trusted_folder(tmp_path, relative):
    private = (tmp_path / "portal.db", tmp_path / "keys")

    with pytest.raises(StepError, match="own files"):
        guard.resolve_inside(endpoint(f"file://{tmp_path}", trusted=True, private_paths=private), relative)


@pytest.mark.parametrize("trusted", [False, True])
def test_the_workers_temporary_files_are_refused_inside_an_allowed_folder(tmp_path, trusted):
    body = tmp_path / "towpath-scratch-1" / "body"
    around = Endpoint("tmp", "file", path=str(tmp_path), access=Access(trusted=trusted, folders=(tmp_path,)))
    with pytest.raises(StepError, match="own files"):
        guard.resolve_inside(around, "towpath-scratch-1/body/rows.csv")
    given = Endpoint("request", "file", path=str(body), access=Access(folders=(body,)))
    assert guard.resolve_inside(given, "rows.csv") == body / "rows.csv"
