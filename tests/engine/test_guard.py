"""These tests check the guard's decisions. No connection is opened, and no name is really looked up."""

import re
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from apps.engine import allowlist, guard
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


def test_a_private_folder_is_followed_again_after_each_task_and_a_file_every_time(tmp_path):
    folder = endpoint(f"file://{tmp_path}", trusted=True, private_paths=(tmp_path / "private",))
    with guard.following_folders_once():
        assert guard.resolve_inside(folder, "private-not/a") == tmp_path / "private-not/a"
        assert guard.resolve_inside(folder, "a") == tmp_path / "a"
        (tmp_path / "a").symlink_to("private/key")
        with pytest.raises(StepError, match="Towpath's own files"):
            guard.resolve_inside(folder, "a")

    (tmp_path / "private").symlink_to("private-not")

    with pytest.raises(StepError, match="Towpath's own files"):
        guard.resolve_inside(folder, "private-not/a")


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


@pytest.mark.parametrize("relative", ["loop/../out/a.db", "folder/a.db", "file.db"])
def test_a_loop_of_links_does_not_hide_a_link_that_leads_outside(tmp_path, relative):
    inbox = tmp_path / "acme"
    inbox.mkdir()
    links = {"out": tmp_path, "loop": "loop", "folder": "loop/../out", "file.db": "loop/../out/a.db"}
    for name, target in links.items():
        (inbox / name).symlink_to(target)

    with pytest.raises(StepError, match=r"loop of links|outside"):
        guard.resolve_path(endpoint(f"sqlite:///{inbox}/{relative}", folders=(inbox,)))
    with pytest.raises(StepError, match=r"loop of links|outside"):
        guard.resolve_inside(endpoint(f"file://{inbox}", folders=(inbox,)), relative)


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


def decide_behind(bastion, url, **access):
    routed = replace(endpoint(url, **access), options={"via": f"ssh://me@{bastion}"})
    return guard.resolve_bastion(routed)


def test_the_guard_judges_the_bastion_and_what_is_behind_it_may_be_private_or_unknown():
    for place in ("10.9.9.9/shop", "inner.test/towpath", "localhost/towpath", "10.0.0.5/shop"):
        assert decide_behind("public.test", f"postgresql://me@{place}") == ["8.8.8.8"]
    near = {"networks": ("10.1.0.0/16",)}
    for place in ("inner.test/shop", "10.9.9.9/towpath", "localhost/towpath"):
        assert decide_behind("10.1.0.1", f"postgresql://me@{place}", **near) == ["10.1.0.1"]
    for bastion, cause in (
        ("both.test", "private"),
        ("169.254.1.1", "link-local"),
        ("nowhere.test", "not found"),
    ):
        with pytest.raises(StepError, match=f"The bastion .*{cause}"):
            decide_behind(bastion, "postgresql://me@public.test/shop")


@pytest.mark.parametrize(
    ("bastion", "url", "cause"),
    [
        ("public.test", "mysql://me@169.254.169.254/db", "metadata"),
        ("public.test", "mysql://me@0xa9fea9fe/db", "metadata"),
        ("public.test", "mysql://me@[::ffff:169.254.169.254]/db", "metadata"),
        ("public.test", "mysql://me@Metadata.Google.Internal./db", "metadata"),
        ("10.1.0.1", "mysql://me@inner.test:80/db", "metadata"),
        ("public.test", "postgresql://me@%2Frun/db", "not a socket"),
        ("public.test", "postgresql://me@portal.test/towpath", "own database"),
        ("public.test", "postgresql://me@10.5/towpath", "own database"),
        ("10.1.0.1", "postgresql://me@inner.test/towpath", "own database"),
        ("10.1.0.1", "sqlalchemy+postgresql://me@inner.test:5432/shop", "own database"),
        ("portal.test", "postgresql://me@localhost/towpath", "own database"),
        ("portal.test", "postgresql://me@172.17.0.1/towpath", "own database"),
        ("127.0.0.1", "sftp://me@inner.test:6379", "own broker"),
        ("10.1.0.1", "mysql://me@0:6379/db", "own broker"),
        ("127.0.0.1:6379", "mysql://me@inner.test/db", "own broker"),
        ("127.0.0.1", "mysql://me@127.222.3.4/db", "tunnels"),
    ],
)
def test_a_bastion_is_no_way_round_the_guard(bastion, url, cause):
    with pytest.raises(StepError, match=cause):
        decide_behind(bastion, url, trusted=True)


def test_every_address_of_this_machine_may_lead_to_its_broker():
    """Debian, for one, gives the machine's own name only a loopback address."""
    listed = re.findall(r"(\S+)\n\s+/32 host LOCAL", Path("/proc/net/fib_trie").read_text())
    if not (own := [address for address in listed if not address.startswith("127.")]):
        pytest.skip("This machine has only loopback addresses")
    for bastion, host in (("public.test", own[0]), (own[0], "203.0.113.1")):
        with pytest.raises(StepError, match="own broker"):
            decide_behind(bastion, f"mysql://me@{host}:6379/db", trusted=True)


def test_an_agent_must_list_both_the_bastion_and_the_server(monkeypatch):
    def decide_with(*listed):
        monkeypatch.setattr(
            allowlist, "current", allowlist.Allowlist([*map(allowlist.parse_address_rule, listed)])
        )
        return decide_behind("public.test", "mysql://me@inner.test/db")

    assert decide_with("public.test:22", "inner.test:3306")
    for only in ("public.test:22", "inner.test:3306"):
        with pytest.raises(StepError, match="--allow-address"):
            decide_with(only)
