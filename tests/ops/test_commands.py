"""The commands that set a tenant up, called in this process."""

import pytest
from click.testing import CliRunner

from apps.connections.endpoints import load_endpoints
from apps.ops.cli import main
from apps.permissions import tokens
from apps.permissions.models import Member
from apps.tenants.models import Tenant
from apps.workflows.models import Workflow
from tests.ops.journey import WORKFLOW
from tests.support.cast import apply, find_by_password
from tests.support.running import start


@pytest.fixture
def cli(db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(line, input=None, expect=0):
        result = CliRunner().invoke(main, line, input=input, catch_exceptions=False)
        assert result.exit_code == expect, result.output
        return result.stderr if expect else result.stdout

    call("tenant add shop")
    call(f"connection add inbox file://{tmp_path} --tenant shop")
    call(f"connection add warehouse sqlite:///{tmp_path}/warehouse.db --tenant shop")
    return call


def test_version_is_printed(cli):
    assert cli("--version").startswith("towpath 0.")


def test_a_folder_is_added_by_its_path_and_removed(cli, tmp_path):
    (tmp_path / "drop #1").mkdir()

    cli("connection add drop './drop #1' --tenant shop")
    shop = Tenant.objects.get().pk
    assert load_endpoints(shop, ["drop"])["drop"].path == str(tmp_path / "drop #1")

    cli("connection remove drop --tenant shop")
    assert "drop" not in cli("connection list --tenant shop").split()


def test_a_file_of_variables_can_choose_the_tenants(cli, tmp_path):
    cli("tenant add mill")
    (tmp_path / "ask.yaml").write_text("name: ask\nsteps: [{id: a, sql: {connection: $(db), run: SELECT 1}}]")
    (tmp_path / "vars.yaml").write_text("tenants: {shop: {db: warehouse}}")

    assert "Give --tenant" in cli("apply ask.yaml", expect=2)
    assert cli("apply ask.yaml --vars vars.yaml") == "shop/ask: created (v1)\n"


def test_runs_are_listed_by_status_for_one_tenant(cli):
    cli("tenant add mill")
    workflow = apply(
        Tenant.objects.get(slug="shop"),
        "name: ask\nsteps: [{id: a, task: {name: wait, arguments: {seconds: 0}}}]",
    )
    stopped, _ = start(workflow), start(workflow)
    cli(f"stop {stopped.pk} --tenant shop")

    _, line = cli("runs --workflow ask --status Cancelled --tenant shop").splitlines()

    assert line.split()[:4] == [str(stopped.pk), "ask", "workflow", "cancelled"]
    assert cli("runs --tenant mill") == ""
    assert "queued, waiting" in cli("runs --status broken --tenant shop", expect=2)


def test_a_generated_password_signs_in(cli):
    password = cli("user add ada --tenant shop --role operator").split()[-1]

    assert find_by_password("ada", password)
    assert cli("user list --tenant shop").split()[2:] == ["ada", "operator"]


def test_a_piped_password_is_kept_exactly_and_not_echoed(cli):
    output = cli("user add ada --tenant shop --role viewer --password-stdin", input=" $ecret word \r\n")

    assert find_by_password("ada", " $ecret word ")
    assert "ecret" not in output


def test_joining_a_second_tenant_never_changes_a_password(cli):
    cli("user add ada --tenant shop --role viewer --password-stdin", input="first")
    cli("tenant add mill")

    refusal = cli("user add ada --tenant mill --role admin --password-stdin", input="second", expect=1)
    assert "already exists" in refusal
    assert "Password" not in cli("user add ada --tenant mill --role admin")
    assert Member.objects.filter(user=find_by_password("ada", "first")).count() == 2


def test_a_wrong_role_leaves_no_user_behind(cli, django_user_model):
    assert "viewer, operator" in cli("user add ada --tenant shop --role boss", expect=1)
    assert not django_user_model.objects.filter(username="ada").exists()


def test_token_add_prints_only_the_token(cli):
    cli("user add ada --tenant shop --role viewer")

    (token,) = cli("token add ada --tenant shop").splitlines()

    assert tokens.authenticate(token).user.username == "ada"
    assert token not in cli("token list --tenant shop")


def test_a_connections_password_is_stored_and_never_printed(cli):
    output = cli("connection add db postgresql://etl:hunter2@127.0.0.1:1/db --tenant shop")
    output += cli(
        "connection change db postgresql://etl@127.0.0.1:2/db --tenant shop --password-stdin", "p@ss/w"
    )
    output += cli("connection list --tenant shop")

    assert "postgresql://etl@127.0.0.1:2/db" in output
    assert "hunter2" not in output and "p@ss" not in output
    assert load_endpoints(Tenant.objects.get(slug="shop").pk, ["db"])["db"].secrets == {"password": "p@ss/w"}


def test_connection_test_says_what_answered_or_why_not(cli, postgres_url):
    cli(f"connection add good {postgres_url} --tenant shop")
    cli(f"connection add bad {postgres_url}_missing --tenant shop")

    assert "PostgreSQL" in cli("connection test good --tenant shop")
    assert "does not exist" in cli("connection test bad --tenant shop", expect=1)


def test_apply_makes_a_version_only_when_the_file_has_changed(cli, tmp_path):
    file = tmp_path / "prices.yaml"
    file.write_text(WORKFLOW)
    assert cli("apply prices.yaml --tenant shop") == "prices: created (v1)\n"
    file.write_text(WORKFLOW, encoding="utf-8-sig", newline="\r\n")
    assert cli("apply prices.yaml --tenant shop") == "prices: unchanged (v1)\n"
    file.write_text(WORKFLOW.replace("replace", "append"))
    assert cli("apply prices.yaml --tenant shop") == "prices: updated (v2)\n"
    assert "never run" in cli("workflow list --tenant shop")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (WORKFLOW.replace("inbox", "inbx").encode(), "b.yaml:5: There is no connection `inbx`"),
        (WORKFLOW.encode("utf-16"), "b.yaml: This is not UTF-8"),
        (WORKFLOW.encode(), "b.yaml: a.yaml also defines the workflow prices"),
    ],
)
def test_apply_saves_nothing_if_one_file_is_wrong(cli, tmp_path, second, message):
    (tmp_path / "a.yaml").write_text(WORKFLOW)
    (tmp_path / "b.yaml").write_bytes(second)

    assert message in cli("apply a.yaml b.yaml --tenant shop", expect=1)
    assert not Workflow.objects.filter(name="prices").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tenant add shop", "already exists"),
        ("tenant add 'Big Shop'", "lower-case letters"),
        ("user list --tenant nowhere", "no tenant named nowhere"),
        ("user add ada --tenant shop --role viewer --password-stdin", "holds no password"),
        ("token add nobody --tenant shop", "no user named nobody"),
        ("connection add db ftp://host/x --tenant shop", "postgresql://"),
        ("connection test nothing --tenant shop", "no connection named nothing"),
        ("run nothing --tenant shop", "no workflow named nothing"),
    ],
)
def test_a_mistake_is_named(cli, line, message):
    assert message in cli(line, expect=1)
