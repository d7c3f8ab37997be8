"""What a first start creates, and what the environment can change."""

import stat
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from cryptography.fernet import Fernet

from config.environment import parse_database_url
from config.keys import read_keys
from tests.support.stack import embedded_only


def test_starts_at_the_same_moment_agree_on_one_key(tmp_path):
    with ThreadPoolExecutor(16) as pool:
        keys = {key for (key,) in pool.map(lambda _: read_keys("UNSET", tmp_path / "key"), range(64))}

    (key,) = keys
    Fernet(key)
    assert [file.name for file in tmp_path.iterdir()] == ["key"]


def test_keys_from_the_environment_win_and_are_not_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("KEYS", "$new, old")

    assert read_keys("KEYS", tmp_path / "key") == ["$new", "old"]
    assert not (tmp_path / "key").exists()


def test_postgres_is_not_waited_for_long_unless_its_url_says_so(postgres_url):
    options = parse_database_url(f"{postgres_url}?connect_timeout=60")["OPTIONS"]

    with psycopg.connect(postgres_url, **options) as connection:
        taken = connection.info.get_parameters()

    assert (taken["connect_timeout"], taken["tcp_user_timeout"]) == ("60", "30000")


def test_generated_keys_differ_and_only_their_owner_can_read_them(settings):
    private = settings.TOWPATH_PRIVATE

    assert settings.SECRET_KEY not in settings.TOWPATH_ENCRYPTION_KEYS
    for path in (private, private / "secret_key", private / "encryption_keys"):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


@embedded_only
def test_first_commands_at_the_same_moment_all_find_a_migrated_database(towpath):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda slug: towpath.run("tenant", "add", slug), ["a", "b", "c"]))

    assert [line.split()[0] for line in towpath.run("tenant", "list").stdout.splitlines()[1:]] == [
        "a",
        "b",
        "c",
    ]


def test_postgres_is_migrated_only_when_asked(towpath, postgres_url):
    towpath.env["DATABASE_URL"] = postgres_url

    assert "towpath migrate" in towpath.run("tenant", "add", "acme", expect=1).stderr
    towpath.run("migrate")
    towpath.run("tenant", "add", "acme")


def test_a_database_that_cannot_be_used_is_explained_without_its_password(towpath, postgres_url):
    towpath.env["DATABASE_URL"] = postgres_url.replace("tester:", "tester:hunter2")

    message = towpath.run("migrate", expect=1).stderr

    assert "DATABASE_URL" in message
    assert "hunter2" not in message


@embedded_only
@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("DATABASE_URL", "postgresql://etl:hunter2/x@127.0.0.1/portal"),
        ("DATABASE_URL", "hunter2"),
        ("TOWPATH_ENCRYPTION_KEYS", "hunter2"),
        ("TOWPATH_LEASE_SECONDS", "20s"),
        ("TOWPATH_TICK_SECONDS", "0"),
    ],
)
def test_a_wrong_setting_is_named_and_not_quoted(towpath, variable, value):
    towpath.env[variable] = value

    message = towpath.run("migrate", expect=1).stderr

    assert variable in message
    assert "hunter2" not in message
