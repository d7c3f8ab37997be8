"""The commands of docs/backup.md, run as they are written there."""

import io
import json
import os
import re
import shutil
import stat
import subprocess
from zipfile import ZipFile

import psycopg
import pytest
from cryptography.fernet import Fernet
from django.apps import apps
from django.contrib.auth.management import create_permissions
from django.core.files.base import ContentFile

from apps.connections.services import add_site_database
from apps.connections.uploads import save_upload
from apps.exports.models import Export
from apps.runs.models import Run
from tests.deploy.compose_runner import CHECKOUT
from tests.support.cast import apply, connect
from tests.support.orders import APPEND_ALL, LOAD_ORDERS, list_loaded
from tests.support.processes import PROGRAM, Towpath
from tests.support.programs import find_program
from tests.support.running import run_now, start
from tests.support.stack import embedded_only

pytestmark = [embedded_only, pytest.mark.django_db(transaction=True)]
RUN = ("run", "orders", "--tenant", "acme", "--json")


def follow(heading, towpath, **variables):
    """Run the first block under a heading. What it exports stays set."""
    page = (CHECKOUT / "docs/backup.md").read_text()
    block = re.search(rf"# {heading}\n.*?```sh\n(.*?)```", page, re.DOTALL)[1]
    env = towpath.env | variables | {"PATH": f"{PROGRAM.parent}:{os.environ['PATH']}"}
    script = f"{block}\nenv -0 > exported"
    result = subprocess.run(
        ["bash", "-euc", script], env=env, cwd=towpath.cwd, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    towpath.env = dict(pair.split("=", 1) for pair in (towpath.cwd / "exported").read_text().split("\0")[:-1])
    return result.stdout


def load(towpath):
    return json.loads(towpath.run(*RUN).stdout)


def read_tables(path):
    with ZipFile(path) as backup:
        names = [name for name in backup.namelist() if name.startswith("tables/")]
        return {name[7:]: [json.loads(line) for line in io.BytesIO(backup.read(name))] for name in names}


def test_an_embedded_site_is_restored_and_goes_on_from_its_targets(
    orders, shop, warehouse, tmp_path, settings
):
    run_now(orders)
    with Towpath(cwd=tmp_path) as towpath:
        follow("Back up", towpath)
        assert stat.S_IMODE((tmp_path / "towpath.zip").stat().st_mode) == 0o600
        assert "exists already" in towpath.run("backup", "towpath.zip", expect=1).stderr
        shop.sell(4)
        lost = run_now(orders)
        towpath.env["TOWPATH_HOME"] = str(shutil.copytree(settings.TOWPATH_HOME, tmp_path / "home"))

        follow("An embedded site", towpath)

        shop.sell(5)
        assert load(towpath)["id"] > lost.pk
    assert list_loaded(warehouse) == [1, 2, 3, 4, 5]


def test_a_copied_home_goes_on_once_it_is_called_a_move(orders, tmp_path, settings):
    run_now(orders)
    queued = start(apply(orders.tenant, APPEND_ALL))
    home = shutil.copytree(settings.TOWPATH_HOME, tmp_path / "home")
    with Towpath(cwd=tmp_path, TOWPATH_HOME=home) as towpath:
        follow("Move with other tools", towpath)

        assert f"{queued.pk} " in towpath.run("runs", "--tenant", "acme", "--status", "queued").stdout


def test_a_site_moves_whole_to_postgresql_and_is_restored_there(
    acme, shop, tenant_admin, make_postgres_database, tmp_path
):
    find_program("pg_dump")
    for app in apps.get_app_configs():
        create_permissions(app, verbosity=0)  # A real site has them, and the tests' own database does not.
    target = make_postgres_database()
    connect(acme, "warehouse", target)
    add_site_database(member=tenant_admin)
    upload = save_upload(member=tenant_admin, file=ContentFile(b"a\n1\n", "a.csv"))
    orders = apply(acme, LOAD_ORDERS)
    first = run_now(orders)
    Run.objects.filter(pk=first.pk).update(note="Tab\t, \\N, 'ü' and 🚤\n", parameters={"a": [None, 1.5]})
    shape = {"rights": [], "columns": [], "total": 0, "held_until": first.finished_at}
    Export.objects.create(tenant=acme, owner=tenant_admin.user, packed_ids=b"\0\xff", **shape)
    deleted = run_now(orders).pk
    Run.objects.filter(pk=deleted).delete()

    with Towpath(cwd=tmp_path) as towpath:
        key = Fernet.generate_key().decode()
        follow(
            "Move to PostgreSQL", towpath, NEW_DATABASE_URL=make_postgres_database(), NEW_ENCRYPTION_KEY=key
        )

        follow("Back up", towpath)
        before, after = read_tables(tmp_path / "move.zip"), read_tables(tmp_path / "towpath.zip")
        trail = "permissions.AuditEvent"
        assert after[trail][: len(before[trail])] == before[trail]
        changed = {name for name in before if before[name] != after[name]}
        assert changed == {trail, "connections.Connection", "execution.SiteState"}
        with psycopg.connect(towpath.env["DATABASE_URL"]) as portal:
            times = portal.execute("SELECT finished_at, duration FROM runs_run").fetchall()
            assert times == [(first.finished_at, first.duration)]
            with pytest.raises(psycopg.IntegrityError, match="append-only"):
                portal.execute("DELETE FROM permissions_auditevent")
        shop.sell(4)
        assert load(towpath)["id"] == deleted + 1

        towpath.env["TOWPATH_HOME"] = str(tmp_path / "elsewhere")
        follow("A site on PostgreSQL", towpath, NEW_DATABASE_URL=make_postgres_database())
        assert (tmp_path / "elsewhere/private/files" / upload.stored_as).read_bytes() == b"a\n1\n"
        follow("With other tools", towpath, NEW_DATABASE_URL=make_postgres_database())
        shop.sell(5)
        assert load(towpath)["id"] > deleted + 1
    with psycopg.connect(target) as warehouse:
        assert warehouse.execute("SELECT array_agg(id ORDER BY id) FROM orders").fetchone() == (
            [1, 2, 3, 4, 5],
        )
