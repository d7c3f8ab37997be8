import json
import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.core.errors import Invalid
from apps.engine.endpoints import Access, parse_url
from apps.engine.errors import StepError
from apps.engine.secret_store import TURN_SECONDS, Tokens
from apps.engine.worker import wire
from apps.ops.agent.local_secrets import LocalSecrets, load_secrets
from apps.ops.agent.token_store import FolderTokenStore

URL = "postgresql://etl@db.test/shop"
SHOP = f"[acme.shop]\nurl = '{URL}'\n"
GRANT = "a" * 64


@pytest.fixture
def load(tmp_path):
    def load(text, **environment):
        (file := tmp_path / "secrets.toml").write_text(text)
        return load_secrets(file, environment)

    return load


def test_a_password_comes_from_the_file_another_file_or_a_variable(load, tmp_path):
    (tmp_path / "shop.txt").write_bytes(b"\xef\xbb\xbfhunter #2 \r\n")
    ways = [
        load(f"{SHOP}password = 'hunter #2 '"),
        load(f"{SHOP}password_file = 'shop.txt'"),
        load(f"{SHOP}password_env = 'SHOP'", SHOP="hunter #2 "),
        load_secrets(
            None, {"TOWPATH_AGENT_CONNECTION_1": "acme/shop=postgres://etl:hunter%20%232%20@db.test/shop"}
        ),
    ]

    for secrets in ways:
        assert secrets.apply("acme", parse_url("shop", URL)).secrets == {"password": "hunter #2 "}
    assert tmp_path / "shop.txt" in ways[1].files
    assert ways[2].variables == ["SHOP"]


def test_another_tenant_or_connection_gets_no_secret(load):
    secrets = load(f"{SHOP}password = 'hunter2'")

    assert secrets.apply("globex", parse_url("shop", URL)).secrets == {}
    assert secrets.apply("acme", parse_url("other", URL)).secrets == {}


def test_only_the_access_is_taken_from_the_portal(load):
    secrets = load(f"[acme.shop]\nurl = '{URL}?sslmode=verify-full'\npassword = 'hunter2'")
    given = parse_url("shop", "postgres://etl:old@DB.test:5432/shop")

    used = secrets.apply("acme", replace(given, secrets={"headers": "Host: x"}, access=Access(trusted=True)))

    assert (used.secrets, used.options) == ({"password": "hunter2"}, {"sslmode": "verify-full"})
    assert used.access.trusted


@pytest.mark.parametrize(
    ("url", "options", "part"),
    [
        ("postgresql://etl@elsewhere.test/shop", {}, "host"),
        ("postgresql://etl@db.test:5433/shop", {}, "port"),
        ("postgresql://etl@db.test/payroll", {}, "database or path"),
        ("postgresql://admin@db.test/shop", {}, "user"),
        ("http://etl@db.test:5432/shop", {}, "kind"),
        (URL, {"sslmode": "disable"}, "sslmode"),
        (URL, {"ca_certificate": "theirs"}, "ca_certificate"),
        (URL, {"via": "ssh://me@elsewhere.test"}, "via"),
    ],
)
def test_a_connection_that_was_edited_in_the_portal_gets_no_secret(load, url, options, part):
    secrets = load(f"{SHOP}password = 'hunter2'")

    with pytest.raises(StepError, match=f"What differs: {part}\\."):
        secrets.apply("acme", replace(parse_url("shop", url), options=options))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{SHOP}password = hunter2", "line 3: This is not TOML"),
        (f"{SHOP}password = “hunter2”", "straight quotes"),
        (f"{SHOP}password = 1234", "must be text in quotes"),
        (f"{SHOP}pasword = 'hunter2'", "takes no pasword"),
        (f"{SHOP}password = 'hunter2'\n{SHOP}", "given twice"),
        (f"{SHOP}password = 'hunter2'\npassword_env = 'X'", "only one of"),
        (f"{SHOP}password = '${{SHOP}}'", "Use `password_env`"),
        (f"{SHOP}password_env = 'SHOP'", "SHOP is not set"),
        (f"{SHOP}password_file = 'gone'", "gone: No such file"),
        (SHOP, "holds no password"),
        ("[acme.shop]\npassword = 'hunter2'", "Give the `url`"),
        ("[acme.shop]\nurl = 'db:hunter2@x'", "The URL must look like"),
        ("[shop]\npassword = 'hunter2'", r"such as \[acme.shop\]"),
        ("a = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_mistake_is_named_without_quoting_the_password(load, text, message):
    with pytest.raises(Invalid, match=message) as refused:
        load(text)

    assert "hunter2" not in str(refused.value)


@given(st.text(st.characters(codec="utf-8"), min_size=11).map("§{}".format))
def test_a_long_secret_is_masked_in_data_however_json_spells_it(secret):
    secrets = LocalSecrets({("acme", "shop"): replace(parse_url("shop", URL), secrets={"password": secret})})

    def encode(text):
        return wire.encode(list[str], [text, json.dumps([text]), json.dumps([text], ensure_ascii=False)])

    assert secrets.mask("acme", encode(secret)) == encode("***local-secret***")
    assert secrets.mask("globex", encode(secret)) == encode(secret)


def test_one_turn_at_a_time_renews_a_token_and_the_result_outlasts_the_process(tmp_path):
    store, renewed = FolderTokenStore(tmp_path / "state"), Tokens(1, "second")
    assert store.take_turn("crm", GRANT, "one") == store.take_turn("crm", GRANT, "one") == Tokens()
    assert store.take_turn("crm", GRANT, "two") is None

    store.end_turn("crm", GRANT, "one", renewed)

    assert FolderTokenStore(tmp_path / "state").take_turn("crm", GRANT, "two") == renewed
    assert [path.stat().st_mode & 0o777 for path in (store.folder, *store.folder.iterdir())] == [0o700, 0o600]


def test_a_turn_that_ran_out_never_overwrites_newer_tokens(tmp_path, monkeypatch):
    store, later = FolderTokenStore(tmp_path), time.time() + TURN_SECONDS + 60
    store.take_turn("crm", GRANT, "slow")
    monkeypatch.setattr(time, "time", lambda: later)
    assert store.take_turn("crm", GRANT, "next") == Tokens()
    store.end_turn("crm", GRANT, "next", Tokens(1, "newer"))

    store.end_turn("crm", GRANT, "slow", Tokens(1, "stale"))

    assert store.take_turn("crm", GRANT, "last") == Tokens(1, "newer")


def test_a_state_folder_that_cannot_be_written_fails_before_a_token_is_spent(tmp_path):
    (tmp_path / "file").write_text("")

    with pytest.raises(StepError, match="--state-folder"):
        FolderTokenStore(tmp_path / "file" / "state").take_turn("crm", GRANT, "one")
