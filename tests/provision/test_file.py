"""Provisioning files as people write them, and what is said of their mistakes."""

import json
from pathlib import Path
from textwrap import dedent

import pytest
import yaml
from django.conf import settings

from apps.connections.models import Connection
from apps.permissions.models import Member
from apps.tenants.models import Tenant
from tests.provision.conftest import ACME, ASK, SECRET, SHOP, dump_site, read_secrets

CLEAN = dedent(ACME)


def in_acme(keys):
    return f"tenants:\n  acme:\n    {keys}"


def in_shop(keys):
    return in_acme(f"connections:\n      shop: {{url: '{SHOP}', {keys}}}")


def test_other_ways_to_save_the_file_mean_the_same(provision):
    provision(CLEAN)
    data = yaml.safe_load(CLEAN)

    for text in (
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        f"---{CLEAN}...\n",
        json.dumps(data),
        json.dumps(data, indent="\t"),
    ):
        assert provision(text.encode(), "--check").startswith("No difference.")


def test_names_that_look_like_flags_or_numbers_stay_as_typed(provision):
    provision("tenants: {no: {name: on, members: {007: admin, null: viewer}}, 2024: {name: 1.10}, true: }")
    assert "tenant agents: would be" in provision("tenants: {agents: {name: Agents}}", "--check", expect=1)

    assert dict(Tenant.objects.values_list("slug", "name")) == {"no": "on", "2024": "1.10", "true": "true"}
    assert set(map(str, Member.objects.all())) == {"007", "null"}


def test_anchors_defaults_and_variables_spare_repeating(provision, monkeypatch):
    monkeypatch.setenv("NORTH_1_SHOP", "north's")
    provision(f"""
        x-small: &small {{max_running_nodes: 2, time_zone: Asia/Tokyo}}
        defaults:
          variables: {{database: $(tenant)_shop}}
          members: {{$(tenant)-admin: admin}}
          connections:
            shop: {{url: "postgresql://127.0.0.1:1/$(database)", password_env: $(TENANT)_SHOP}}
        tenants:
          north-1: *small
          south:
            <<: *small
            time_zone: UTC
            variables: {{database: sales}}
            connections: {{shop: {{password: "$(tenant){SECRET}"}}}}
          west: {{connections: {{shop: null}}}}
    """)

    assert list(Tenant.objects.values_list("max_running_nodes", "time_zone")) == [
        (2, "Asia/Tokyo"),
        (2, "UTC"),
        (8, "UTC"),
    ]
    assert set(Connection.objects.values_list("database", flat=True)) == {"north-1_shop", "sales"}
    assert read_secrets("north-1", "shop") == {"password": "north's"}
    assert read_secrets("south", "shop") == {"password": f"$(tenant){SECRET}"}
    assert set(map(str, Member.objects.all())) == {"north-1-admin", "south-admin", "west-admin"}


def test_all_mistakes_are_reported_at_once_and_nothing_is_saved(provision, monkeypatch):
    monkeypatch.setenv("EMPTY", "")
    Path("ask.yaml").write_text(ASK)
    before = dump_site()

    said = provision(
        f"""
        defaults:
          keep_run_days: 3
        tenants:
          acme:
            time_zone: Paris
            members:
              ada: boss
            connections:
              a: {{url: "{SHOP}", password_env: UNSET}}
              b: {{url: "{SHOP}", password_env: EMPTY}}
              c: {{url: "{SHOP}", password_file: missing}}
              d: {{url: "file://{settings.TOWPATH_PRIVATE}"}}
            allowances: {{networks: [10.1]}}
            agents: [eu]
            channels:
              team: {{recipients: ada}}
          globex:
          Big Co:
        """,
        expect=1,
    )

    assert dump_site() == before
    expected = {
        2: "Did you mean `keep_runs_days`? (tenants acme, globex)",
        5: "name of a time zone",
        7: "There is no role named boss",
        9: "variable UNSET is not set",
        10: "variable EMPTY is empty",
        11: "Cannot read missing",
        12: "Towpath's own files",
        13: "Write a range like",
        14: "There is no agent eu",
        16: "not an email address",
        18: "lower-case letters",
    }
    headline, *problems = said.splitlines()
    assert headline == "Error: Nothing was saved."
    for problem, (line, words) in zip(problems, expected.items(), strict=True):
        assert problem.startswith(f"site.yaml:{line}: ")
        assert words in problem


def test_one_wrong_workflow_saves_no_tenant(provision):
    Path("ask.yaml").write_text(ASK)

    said = provision(CLEAN + "    workflows: .\n  globex: {workflows: ask.yaml}", expect=1)

    assert said.splitlines()[1:] == [
        "site.yaml:9: ask.yaml:2: There is no connection `shop` that you may use. Add it first. "
        "(tenant globex)"
    ]
    assert not Tenant.objects.exists()


ALIASES = "x-0: &a0 [a]\n" + "".join(f"x-{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))
MISTAKES = {
    "empty": ("# nothing\n", ":1: The file is empty."),
    "a list": ("- acme", ":1: A provisioning file has `tenants:`"),
    "a list of tenants": ("tenants: [acme]", ":1: A provisioning file has `tenants:`"),
    "no tenants key": ("acme: {name: Acme}", ":1: `acme` is not a key"),
    "twice": ("tenants:\n  acme:\n  acme:", ":3: `acme` is given twice"),
    "tabs": ("tenants:\n\tacme:", ":2: YAML does not allow tabs"),
    "no-break spaces": ("tenants:\n\u00a0\u00a0acme:", ":2: This line holds a no-break space"),
    "UTF-16": (CLEAN.encode("utf-16"), "Save it as UTF-8"),
    "huge": ("#" * 1_000_001, "1,000,000 characters at most"),
    "aliases": (ALIASES, "a provisioning file may have 300,000 values"),
    "deep": ("tenants: " + "[" * 200, "80 levels deep"),
    "many tenants": ("tenants: {" + "".join(f"t{n}," for n in range(5001)) + "}", "5,000 tenants at most"),
    "long variables": (
        f"defaults: {{variables: {{a: {'a' * 100_000}}}, name: {'$(a)' * 200}}}\ntenants: {{acme: }}",
        "With defaults and variables filled in",
    ),
    "flag": (in_acme("max_running_nodes: true"), ":3: Give a number here"),
    "zero days": (in_acme("keep_logs_days: 0"), ":3: `keep_logs_days`"),
    "no role": (in_acme("members: {ada: }"), ":3: Give each member one role"),
    "list of members": (in_acme("members: [ada]"), ":3: Give each member one role"),
    "capitals": (in_acme("members: {ada: admin, Ada: viewer}"), "but for its capitals"),
    "one address": ("users: {a: {email: a@example.com}, b: {email: A@example.com}}", "same email address"),
    "weak password": ("users: {a: {initial_password: Tiller}}", "too short"),
    "no provider": (in_acme("required_sign_in: oidc"), ":3: This site has no OpenID Connect provider"),
    "variable": (in_acme("name: $(title)"), ":3: The variable `title` has no value"),
    "curly variable": (in_acme("name: ${tenant}"), ":3: Write the variable as $(tenant)"),
    "no url": (in_acme("connections: {shop: {password: Tiller}}"), "needs a `url`"),
    "misspelt": (
        in_shop("pasword_env: A"),
        ":4: `pasword_env` is not a key that can stand here. Did you mean",
    ),
    "two sources": (in_shop("password: Tiller, password_env: SHOP_PASSWORD"), "Give only one of"),
    "foreign part": (in_shop("passphrase: Tiller"), "takes no passphrase"),
    "secret with a comma": (in_shop("password: ab,Tiller"), "quotes around a value that holds a comma"),
    "secret without a space": (in_shop("password:Tiller"), "space after each colon"),
    "secret as an alias": (in_shop("password: *Tiller"), "Put quotes around"),
    "secret as a tag": (in_shop("password: !Tiller "), "`password` is empty"),
    "secret as a variable": (in_shop("password_env: Tiller!"), "takes the name of a variable"),
    "secret as a path": (in_shop('password_file: "a\\nTiller"'), "takes the path of a file"),
    "secret from the shell": (in_shop("password: '${Tiller}'"), "not filled in. Use `password_env`"),
    "secret without _env": (in_shop("password: $(TENANT)_Tiller"), "not filled in. Use `password_env`"),
    "key beside its tenant": (in_acme("name: Acme\n  connections:"), ":4: `connections` stands where"),
    "url as a name": (in_acme("connections: {'mysql://a:Tiller@h/d'}"), "This cannot be a name"),
    "url as a recipient": ("channels: {a: {recipients: 'https://h/Tiller'}}", "A URL goes in `url`"),
    "url alone": (in_acme("connections: {shop: 'mysql://a:Tiller@h/d'}"), "such as `{url: value}`"),
    "bad url": (in_acme("connections: {shop: {url: 'mysql://a:Tiller/@h/d'}}"), "cannot be read"),
    "shell variable": (in_acme("connections: {shop: {url: 'mysql://a:${Tiller}@h/d'}}"), "`password_env`"),
}


@pytest.mark.parametrize(("text", "words"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_named_without_quoting_a_secret(provision, text, words):
    assert words in provision(text, expect=1)
    assert not Tenant.objects.exists()
