"""What `towpath provision` makes, changes and removes."""

import socket
from pathlib import Path

import pytest
from django.contrib.auth.models import User
from django.db import connection, transaction
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from yaml import safe_dump

from apps.alerts.models import Channel
from apps.alerts.services import read_url
from apps.connections.models import Connection
from apps.ops.provision import service
from apps.ops.provision.inputs import RequestInputs
from apps.ops.provision.problems import InvalidFile
from apps.ops.tenants.deletion import delete_tenant
from apps.ops.tenants.suspension import suspend_tenant
from apps.permissions.models import AuditEvent, Member
from apps.permissions.provision import create_user
from apps.tenants.models import Tenant
from apps.workflows.models import Agent, Workflow
from tests.provision.conftest import ACME, ASK, SECRET, SHOP, dump_site, read_secrets
from tests.support.cast import apply, connect, join
from tests.support.certificates import make_certificates
from tests.support.races import in_background, on_postgresql, race
from tests.support.running import run_now, start

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nTiller\n-----END OPENSSH PRIVATE KEY-----"
EVERYTHING = f"""
    workflow_types: {{finance: {{description: Books}}}}
    agents: {{eu: {{description: Frankfurt}}}}
    channels:
      on-call: {{medium: slack, url_env: HOOK, rules: [{{kinds: [failed, late], types: lake}}]}}
    users:
      ada: {{email: ada@Example.com, initial_password_env: SHOP_PASSWORD}}
    defaults:
      keep_logs_days: 30
      agents: [eu]
      workflows: flows
      variables: {{number: 1}}
      connections:
        shop: {{url: "postgresql://$(tenant)@127.0.0.1:1/shop", password_env: SHOP_PASSWORD}}
    tenants:
      acme:
        max_running_nodes: 2
        required_sign_in: totp
        keep_runs_days: forever
        roles: {{auditor: {{grants: {{finance: [view, run]}}, own_runs_only: true}}}}
        members: {{ada: admin, bo: auditor}}
        allowances: {{networks: 10.20.0.0/16, folders: [/srv/drop/$(tenant)]}}
        connections:
          shop: {{ca_certificate_file: ca.pem, description: Orders, roles: [auditor]}}
          drop: {{url: "sftp://etl@127.0.0.1:1/in", private_key_file: key, passphrase: "{SECRET} "}}
        channels: {{team: {{recipients: [data@example.com]}}}}
      no:
        members: {{ada: viewer}}
        variables: {{number: 2}}
        connections: {{shop: {{password_file: password}}}}
"""


@pytest.fixture
def everything(provision, tmp_path, monkeypatch):
    monkeypatch.setenv("HOOK", f"https://127.0.0.1:1/{SECRET}")
    make_certificates(tmp_path)
    Path("key").write_text(KEY)
    Path("password").write_bytes(f"\ufeffother {SECRET}\r\n".encode())
    Path("flows").mkdir()
    Path("flows/ask.yaml").write_text("type: finance\nagent: eu\n" + ASK.replace("1", "$(number)"))
    return EVERYTHING


@pytest.fixture
def one_tenant_a_transaction(monkeypatch):
    monkeypatch.setattr(service, "TRANSACTION_SECONDS", 0)
    monkeypatch.setattr(service, "PAUSE_SECONDS", 0)


def test_the_smallest_file_makes_a_tenant_with_a_member_and_a_connection(provision):
    assert provision(ACME).splitlines()[:4] == [
        "tenant acme: created (name: Acme; time_zone: Europe/Paris)",
        "user ada: created",
        "acme: member ada: created (role: admin)",
        f"acme: connection shop: created ({SHOP}; password set)",
    ]

    assert Tenant.objects.values_list("name", "time_zone").get() == ("Acme", "Europe/Paris")
    assert Member.objects.values_list("user__username", "role__name").get() == ("ada", "admin")
    assert read_secrets("acme", "shop") == {"password": SECRET}
    assert list(AuditEvent.objects.order_by("pk").values_list("actor", "action")) == [
        ("Command line", action) for action in ("tenant.add", "user.add", "member.add", "connection.add")
    ]


def test_every_key_is_stored(provision, everything):
    provision(everything)

    acme = Tenant.objects.get(slug="acme")
    assert (acme.max_running_nodes, acme.required_sign_in) == (2, "totp")
    assert (acme.keep_runs_days, acme.keep_logs_days, acme.keep_rejects_days) == (None, 30, 400)
    role = acme.members.get(user__username="bo").role
    assert (role.matrix, role.own_runs_only) == ({"finance": ["view", "run"]}, True)
    assert set(acme.allowances.values_list("value", flat=True)) == {"10.20.0.0/16", "/srv/drop/acme"}
    shop = acme.connections.get(name="shop")
    assert (shop.username, shop.description, list(shop.roles.all())) == ("acme", "Orders", [role])
    assert shop.options["ca_certificate"] == Path("ca.pem").read_text().strip()
    assert read_secrets("acme", "drop") == {"private_key": KEY, "passphrase": f"{SECRET} "}
    assert read_secrets("no", "shop") == {"password": f"other {SECRET}"}
    assert Agent.objects.get(name="eu", description="Frankfurt").tenants.count() == 2
    site, team = Channel.objects.get(tenant=None), Channel.objects.get(tenant=acme)
    assert read_url(site).endswith(SECRET)
    assert list(site.rules.values_list("kinds", "types")) == [(["failed", "late"], ["lake"])]
    assert (team.recipients, team.rules.get().kinds) == (["data@example.com"], [])
    assert "SELECT 2" in Workflow.objects.get(tenant__slug="no").version.source
    assert User.objects.get(email="ada@example.com").check_password(SECRET)
    assert "Tiller" not in str(dump_site())


@pytest.mark.usefixtures("one_tenant_a_transaction")
def test_a_check_foretells_the_changes_and_a_second_run_makes_none(provision, everything):
    empty = dump_site()
    checked = provision(everything, "--check", expect=1)
    assert dump_site() == empty
    assert "+agent: eu" in checked

    saved = provision(everything)
    foretold = [line.replace("would be ", "") for line in checked.splitlines() if line[0] not in "+-@"]
    assert saved.splitlines() == foretold

    full = dump_site()
    for options in (), ("--check",), ("--prune",):
        assert provision(everything, *options).startswith("No difference.\n")
    assert dump_site() == full


def test_changed_secrets_are_updated_and_only_named(provision, everything, monkeypatch):
    provision(everything)
    monkeypatch.setenv("SHOP_PASSWORD", "new Tiller")
    monkeypatch.setenv("HOOK", "https://127.0.0.1:1/new-Tiller")
    Path("key").write_text(KEY.replace("Tiller", "Tiller2"))

    assert provision(everything).splitlines()[:3] == [
        "channel on-call: updated (url changed)",
        "acme: connection shop: updated (password changed)",
        "acme: connection drop: updated (private_key changed)",
    ]

    assert read_secrets("acme", "shop") == {"password": "new Tiller"}
    assert "Tiller2" in read_secrets("acme", "drop")["private_key"]
    assert read_url(Channel.objects.get(tenant=None)).endswith("new-Tiller")
    assert User.objects.get(username="ada").check_password(SECRET)
    assert "Tiller" not in str(dump_site())


def test_a_secret_goes_only_to_an_address_that_the_file_gives(provision, everything):
    provision(everything)

    output = provision("tenants: {acme: {connections: {shop: {password: new Tiller}}}}", expect=1)

    assert "Give the `url` of the connection shop" in output
    assert read_secrets("acme", "shop") == {"password": SECRET}


def test_a_key_that_is_left_out_keeps_its_value_and_prunes_nothing(provision, everything):
    provision(everything)
    before = dump_site()
    bare = "tenants: {acme: {connections: {shop: , drop: {}}, channels: {team: }, roles: {auditor: }}}"

    said = provision(bare, "--prune")

    assert dump_site() == before
    assert "member bo (the file has no list of these)" in said
    assert "Tenants that the file does not name are left alone: no." in said


def test_nothing_is_removed_without_prune_and_nothing_needed_with_it(provision, everything):
    provision(everything)
    acme = Tenant.objects.get(slug="acme")
    apply(acme, "agent: eu\n" + ASK.replace("ask", "by-hand"))
    emptied = """
        channels: {on-call: {rules: []}}
        tenants:
          acme: {members: {}, roles: {}, connections: {}, channels: {}, agents: [], workflows: [],
                 allowances: {networks: [], folders: []}}
    """
    before = dump_site()
    assert "member ada, member bo, network 10.20.0.0/16" in provision(emptied)
    assert "acme: member bo: would be removed" in provision(emptied, "--prune", "--check", expect=1)
    assert dump_site() == before

    *changes, left, _ = provision(emptied, "--prune").splitlines()

    assert changes == [
        "rule for [failed, late] of [lake] workflows to on-call: removed",
        "acme: member bo: removed",
        "acme: network 10.20.0.0/16: removed",
        "acme: folder /srv/drop/acme: removed",
        "acme: channel team: removed",
        "acme: workflow ask: archived",
        "acme: connection drop: removed",
        "acme: role auditor: removed",
    ]
    assert "member ada (the last admin" in left
    assert "connection shop (the workflow by-hand uses it)" in left
    assert "agent eu (the workflow by-hand uses it)" in left
    assert [str(one) for one in (*acme.members.all(), *acme.connections.all())] == ["ada", "shop"]
    assert (acme.roles.count(), acme.allowances.count(), Tenant.objects.count()) == (4, 0, 2)
    assert provision(emptied, "--prune", "--check").startswith("No difference.")


def test_an_admin_is_pruned_only_once_the_next_can_sign_in(provision, acme):
    join(acme, "ada", "admin")
    text = "tenants: {acme: {members: {bo: admin}}}\n"

    assert "member ada (the last admin who can sign in)" in provision(text, "--prune")
    provision(text + "users: {bo: {initial_password_env: SHOP_PASSWORD}}", "--prune")

    assert str(acme.members.get()) == "bo"
    assert "left with no admin" in provision(text.replace("admin", "viewer"))


def test_a_suspended_tenant_is_changed_and_a_deleted_one_does_not_start_again(provision):
    Path("ask.yaml").write_text(ASK)
    text = ACME + "        workflows: ask.yaml\n"
    provision(ACME)
    acme = Tenant.objects.get()

    suspend_tenant(tenant=acme)
    assert "workflow ask: created\nacme: The tenant acme is suspended." in provision(text)
    assert Tenant.objects.get().suspended_at

    assert not delete_tenant(tenant=acme, slug="acme", seconds=0)
    assert "is being deleted. Take it out of the file." in provision(text, expect=1)

    assert delete_tenant(tenant=acme, slug="acme", seconds=60)
    assert "run `towpath tenant add acme` first" in provision(text, expect=1)
    assert not Tenant.objects.exists()
    assert "An earlier tenant acme was deleted. This one starts empty." in provision(ACME)


def test_a_connection_of_an_unfinished_run_is_not_pruned(provision, acme):
    connect(acme, "shop", SHOP)
    start(apply(acme, ASK))
    apply(acme, "name: ask\nsteps: [{id: a, task: {name: wait, arguments: {seconds: 0}}}]")

    assert "(the workflow ask uses it)" in provision("tenants: {acme: {connections: {}}}", "--prune")


def test_moving_a_target_asks_about_its_watermarks_and_keeps_the_former_address(
    transactional_db, provision, acme, inbox, warehouse, tmp_path
):
    (inbox / "a.csv").write_text("id\n1\n")
    source = """
        name: load
        steps:
          - id: load
            copy:
              from: {connection: inbox, path: "*.csv"}
              to: {connection: warehouse, table: t, mode: append}
              incremental: {files: true}
    """
    assert run_now(apply(acme, source)).status == "success"
    text = f"tenants: {{acme: {{connections: {{inbox: , warehouse: {{url: 'sqlite:///{tmp_path}/b.db'}}}}}}}}"

    assert "Add --watermarks keep or reset." in provision(text, expect=1)
    provision(text, "--watermarks", "keep", "--prune")

    assert "warehouse-former (the workflow load uses it)" in provision(text, "--prune")
    assert Connection.objects.get(name="warehouse").path == f"{tmp_path}/b.db"


def test_hosts_are_looked_up_once_and_outside_transactions(provision, monkeypatch):
    asked = []

    def look_up(host, *arguments, **options):
        asked.append((host, connection.in_atomic_block))
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", 0))]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    provision("defaults: {connections: {shop: {url: 'postgresql://db.test:1/shop'}}}\ntenants: {a: , b: }")

    assert asked == [("db.test", False)]
    assert Connection.objects.count() == 2


def test_a_file_that_matches_takes_no_lock_and_few_statements(provision, django_assert_max_num_queries):
    text = ACME.replace("tenants:\n      acme:", "defaults:") + "    tenants: {a: , b: , c: , d: }"
    provision(text)

    with django_assert_max_num_queries(11) as statements:
        service.provision(text=text, inputs=RequestInputs({"SHOP_PASSWORD": SECRET}))

    assert all(one["sql"].startswith("SELECT") and " FOR " not in one["sql"] for one in statements)


@pytest.mark.usefixtures("one_tenant_a_transaction")
def test_others_can_write_between_tenants_and_a_late_refusal_leaves_tenants_whole(
    transactional_db, monkeypatch, mails
):
    def write_meanwhile(*arguments):
        if Tenant.objects.filter(slug="a").exists():
            assert [mail.to for mail in mails] == [["al@example.com"]]  # A kill here must not lose it.
            in_background(lambda: create_user(username="Bo", password="-")).result(30)
        return lock(*arguments)

    text = "tenants: {a: {members: {al: admin}}, b: {members: {bo: admin}}}\n"
    text += "users: {al: {email: al@example.com}}"
    lock = service.lock
    monkeypatch.setattr(service, "lock", write_meanwhile)

    with pytest.raises(
        InvalidFile, match=r"Only these tenants were saved: a\.\nLine 1: There is already a user named Bo"
    ):
        service.provision(text=text, inputs=RequestInputs())

    assert [tenant.slug for tenant in Tenant.objects.all()] == ["a"]


@on_postgresql
def test_two_runs_at_once_make_everything_once(transactional_db, unhurried):
    def run():
        return service.provision(text=ACME, inputs=RequestInputs({"SHOP_PASSWORD": SECRET}))

    assert sorted(len(result.changes) for result in race(run, run)) == [0, 4]
    assert AuditEvent.objects.count() == 4


NAMES = st.sampled_from(["no", "1", "b"])
TENANTS = st.dictionaries(
    NAMES,
    st.fixed_dictionaries(
        {
            "members": st.dictionaries(NAMES, st.sampled_from(["viewer", "editor"])),
            "connections": st.dictionaries(
                NAMES,
                st.fixed_dictionaries(
                    {"url": st.sampled_from([SHOP, SHOP + "2"]), "password": st.text("1a $(')#", min_size=1)}
                ),
            ),
        }
    ),
    max_size=2,
)


@settings(max_examples=10, suppress_health_check=list(HealthCheck))
@given(TENANTS, TENANTS)
def test_whatever_was_there_a_pruning_run_leaves_what_the_file_says(db, before, after):
    def run(tenants, **options):
        text = safe_dump({"tenants": tenants})
        return service.provision(text=text, inputs=RequestInputs(), prune=True, **options).changes

    with transaction.atomic():
        run(before)
        assert run(after, check=True) == run(after)
        assert run(after) == []
        assert before | after == {
            tenant.slug: {
                "members": {str(one): one.role.name for one in tenant.members.all()},
                "connections": {
                    one.name: {"url": one.display_url, **read_secrets(tenant.slug, one.name)}
                    for one in tenant.connections.all()
                },
            }
            for tenant in Tenant.objects.all()
        }
        transaction.set_rollback(True)
