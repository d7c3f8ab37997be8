"""`towpath run`, as a process of its own."""

import json
import os
import pty
import subprocess
from contextlib import suppress

import psycopg
import pytest

from apps.connections.services import add_connection
from apps.permissions.members import command_line_member
from apps.permissions.provision import create_tenant
from apps.runs.models import Run
from apps.workflows.services import apply_workflow
from tests.ops.journey import PRICES, WORKFLOW, read_prices
from tests.support.waiting import wait_for

RUN = ("run", "prices", "--tenant", "shop")


@pytest.fixture
def member(transactional_db, tmp_path):
    member = command_line_member(create_tenant(slug="shop"))
    (tmp_path / "prices.csv").write_text("sku,cents\n01569,3\nA-2,40\n")
    add_connection(member=member, name="inbox", url=f"file://{tmp_path}")
    add_connection(member=member, name="warehouse", url=f"sqlite:///{tmp_path}/warehouse.db")
    apply_workflow(member=member, source=WORKFLOW)
    return member


@pytest.fixture
def sleeping(member, postgres_url):
    """Make the workflow sleep in PostgreSQL, and return a function that counts the sleeping statements."""
    add_connection(member=member, name="slow", url=postgres_url)
    step = "{id: nap, sql: {connection: slow, run: SELECT pg_sleep(100)}}"
    apply_workflow(member=member, source=f"name: prices\nsteps: [{step}]")
    query = (
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
    )
    with psycopg.connect(postgres_url, autocommit=True) as observer:
        yield lambda: observer.execute(query).fetchone()[0]


def test_json_is_all_that_standard_output_holds(member, portal_command, tmp_path):
    result = portal_command.run(*RUN, "--json")

    run = json.loads(result.stdout)
    assert (run["workflow"], run["status"], run["rows"]["loaded"]) == ("prices", "success", 2)
    assert "load: Success (2 received, 2 loaded" in result.stderr
    assert read_prices(tmp_path) == PRICES


def test_a_failed_run_names_the_cause_in_plain_lines_and_exits_with_1(member, portal_command, tmp_path):
    (tmp_path / "prices.csv").unlink()

    output = portal_command.run(*RUN, expect=1).stdout

    assert "load: Failed" in output
    assert "prices.csv" in output
    assert "\x1b" not in output


def test_a_terminal_gets_a_live_display(member, portal_command):
    screen, terminal = pty.openpty()
    env = portal_command.env | {"TERM": "xterm"}
    with subprocess.Popen([portal_command.program, *RUN], stdout=terminal, env=env) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # This is how Linux says that the terminal has closed.
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)

    assert process.returncode == 0
    assert b"\x1b[2K" in shown  # a line was redrawn
    assert b"2 loaded" in shown


def test_ctrl_c_ends_the_statement_and_cancels_the_run(sleeping, portal_command):
    command = portal_command.start(*RUN)
    wait_for(sleeping)

    assert command.stop() == 1

    assert Run.objects.get().status == "cancelled"
    assert not sleeping()
    assert "Traceback" not in command.output
